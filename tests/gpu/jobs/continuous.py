"""Trains a small network and prints a digest of every loss: continuous.py MODE STEPS.

With 0 steps it runs until its input ends. Most modes wait for the GPU only once, so windows close
while their kernels are still queued. GPUSCOPE_TEST_DEVICE=cpu tries the eager loop without a GPU.

- `eager`, `graph`, and `late_graph`, which captures after half of the steps.
- `threads` has a second thread that launches and allocates.
- `ranks` is two ranks that share the GPU through NCCL, each with a loader that pins its batches.
"""

import hashlib
import itertools
import json
import os
import select
import sys
import tempfile
import threading
import time
from pathlib import Path

os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
import torch

mode, steps = sys.argv[1], int(sys.argv[2])
device = os.environ.get("GPUSCOPE_TEST_DEVICE", "cuda")
torch.manual_seed(0)
torch.use_deterministic_algorithms(True)
if mode == "ranks":
    store, child = tempfile.mktemp(), os.fork()
    rank = int(child == 0)
    os.environ |= {"RANK": str(rank), "WORLD_SIZE": "2", "NCCL_HOSTID": f"host{rank}"}
    os.environ |= {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "NCCL_NVLS_ENABLE": "0"}
    torch.distributed.init_process_group("nccl", f"file://{store}", rank=rank, world_size=2)
width = 1024 if device == "cuda" and mode != "ranks" else 32
layers = [torch.nn.Linear(width, width), torch.nn.ReLU(), torch.nn.Linear(width, width)]
model = torch.nn.Sequential(*layers).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
inputs, targets = torch.randn(2, width // 2, width, device=device)


def step():
    optimizer.zero_grad()
    loss = (model(inputs) - targets).square().mean()
    loss.backward()
    optimizer.step()
    return loss.detach()


def loaded():
    samples = torch.randn(steps + 40, *inputs.shape) + rank
    batches = iter(torch.utils.data.DataLoader(samples, None, num_workers=1, pin_memory=True))
    # The loader's thread allocates all the pinned memory that it will need.
    list(itertools.islice(batches, 20))

    def load_and_step():
        inputs.copy_(next(batches), non_blocking=True)
        return step().cpu()

    return load_and_step


def meddle():
    with torch.cuda.stream(torch.cuda.Stream()):
        while len(losses) < steps:
            torch.ones(1000).pin_memory().to(device, non_blocking=True).sum().item()
            time.sleep(0.001)


def resident_mb():
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096 / 1e6


def captured():
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            step()
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph):
        loss = step()

    # After such a silence, the recording follows the other kind of mark.
    time.sleep(3)

    def replay():
        with torch.profiler.record_function("step"):
            graph.replay()
            return loss.clone()

    return replay


run, losses, sizes_mb = captured() if mode == "graph" else step, [], []
if mode == "ranks":
    model, run = torch.nn.parallel.DistributedDataParallel(model), loaded()
if mode == "threads":
    threading.Thread(target=meddle).start()
for number in range(steps) if steps else itertools.count():
    if mode == "late_graph" and number == steps // 2:
        run = captured()
    if number % 1000 == 0:
        sizes_mb.append(resident_mb())
    losses.append(run())
    if steps and number == 21 and mode in ("eager", "graph") and device == "cuda":
        # A window opens and closes by the clock, while this thread is inside CUDA.
        torch.cuda._sleep(8_000_000_000)
        torch.cuda.synchronize()
    if not steps and number == 100:
        print("ready", flush=True)
    if not steps and select.select([0], [], [], 0)[0]:
        break
values = torch.stack(losses).tolist()
digest = hashlib.sha256(repr(values).encode()).hexdigest()
if mode == "ranks":
    torch.distributed.destroy_process_group()
    if rank or os.waitpid(child, 0)[1]:
        sys.exit(1 - rank)
print(json.dumps({"steps": len(values), "digest": digest, "resident_mb": sizes_mb}))
