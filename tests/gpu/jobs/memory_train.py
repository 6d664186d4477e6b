"""Trains on ragged batches that a side stream prepares. Prints PyTorch's own statistics.

memory_train.py  [--cap BYTES] [--leave BYTES] [--graph]
"""

import argparse
import ctypes
import json
import random

import torch
from torch import nn

WORDS, WIDTH = 32_000, 512


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(WORDS, WIDTH)
        self.layers = nn.ModuleList(
            nn.Sequential(
                nn.LayerNorm(WIDTH),
                nn.Linear(WIDTH, 4 * WIDTH),
                nn.GELU(),
                nn.Linear(4 * WIDTH, WIDTH),
            )
            for _ in range(6)
        )
        self.head = nn.Linear(WIDTH, WORDS)

    def batch(self, sizes):
        words = torch.randint(WORDS, (sizes.randrange(2000, 9000),), device="cuda")
        return words, torch.randn(len(words), WIDTH, device="cuda")

    def forward(self, words, noise):
        state = self.embed(words) + noise
        for layer in self.layers:
            state = state + layer(state).roll(1, 0)
        return nn.functional.cross_entropy(self.head(state), words)


def take_all_but(spare_bytes):
    """Fills the device from outside PyTorch, as another library or process would."""
    address, size = ctypes.c_uint64(), torch.cuda.mem_get_info()[0] - spare_bytes
    allocate = ctypes.CDLL("libcuda.so.1").cuMemAlloc_v2
    assert allocate(ctypes.byref(address), ctypes.c_size_t(size)) == 0


def train(args):
    model = Mixer().cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    sizes, side = random.Random(3), torch.cuda.Stream()
    if args.leave:
        take_all_but(args.leave)
    for _ in range(12):
        with torch.cuda.stream(side):
            batch = model.batch(sizes)
        torch.cuda.current_stream().wait_stream(side)
        for tensor in batch:
            tensor.record_stream(torch.cuda.current_stream())
        model(*batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    if args.graph:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph), torch.no_grad():
            loss = model(*batch)
        graph.replay()
        torch.cuda.synchronize()
        del graph, loss
        torch.cuda.empty_cache()
        model(*batch).backward()


parser = argparse.ArgumentParser()

parser.add_argument("--cap", type=int)
parser.add_argument("--leave", type=int)
parser.add_argument("--graph", action="store_true")
arguments = parser.parse_args()
if arguments.cap:
    torch.cuda.set_per_process_memory_fraction(arguments.cap / torch.cuda.mem_get_info()[1])
try:
    train(arguments)
finally:
    found = torch.cuda.memory_stats()
    kinds = ("requested", "allocated", "reserved")
    peaks = {f"peak_{kind}_bytes": found[f"{kind}_bytes.all.peak"] for kind in kinds}
    print(json.dumps({**peaks, "failures": found["num_ooms"]}))
