"""A few steps of training, whose result is printed, or products of known size.

    counters_train.py [TRACE]

With TRACE, it records the products itself, after they have run once.
"""

import json
import sys
import time

import torch

import gpuscope

SIZE = 2048
TYPES = [torch.bfloat16, torch.float16, torch.float32, torch.float64]


def products():
    for dtype in TYPES:
        matrix = torch.ones(SIZE, SIZE, dtype=dtype, device="cuda")
        for _ in range(12):
            matrix @ matrix


def train():
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(512, 8, dropout=0, batch_first=True, device="cuda")
    optimizer = torch.optim.AdamW(layer.parameters())
    batch = torch.randn(32, 128, 512, device="cuda")
    for _ in range(20):
        with torch.autocast("cuda", torch.bfloat16):
            loss = layer(batch).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return [weights.double().sum().item() for weights in layer.parameters()]


if sys.argv[1:]:
    products()
    with gpuscope.record(sys.argv[1], force=True, counters=True):
        products()
else:
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False
    started = time.monotonic()
    print(json.dumps({"weights": train(), "seconds": time.monotonic() - started}))
