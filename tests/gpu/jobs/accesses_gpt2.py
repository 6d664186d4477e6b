"""Trains the plain PyTorch GPT-2 of `examples/` in bf16, beside a large tensor that lies idle.

It prints its losses, and the time and operands of every matrix product, as JSON. With a path,
it records its own last step there.
"""

import contextlib
import json
import os
import sys
import time
from pathlib import Path

os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
sys.path.insert(0, str(Path(__file__).parents[3] / "examples"))

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from train_gpt2 import CONTEXT, GPT2, VOCABULARY

import gpuscope

STEPS = 3
products = []


class Products(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        start_ns = time.time_ns()
        result = function(*args, **(kwargs or {}))
        if function.overloadpacket.__name__ in ("mm", "addmm", "bmm"):
            operands = [each.data_ptr() for each in (*args, result)]
            products.append([start_ns, time.time_ns(), operands])
        return result


def step():
    tokens = torch.randint(VOCABULARY, (1, CONTEXT), device="cuda")
    with Products():
        with torch.autocast("cuda", torch.bfloat16):
            logits = model(tokens)
            loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens.flatten())
        loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


torch.use_deterministic_algorithms(True)
torch.utils.deterministic.fill_uninitialized_memory = False
torch.manual_seed(0)
with torch.device("cuda"):
    model = GPT2()
optimizer = torch.optim.AdamW(model.parameters())
idle = torch.ones(1 << 30, device="cuda")  # planted: temporary-idleness
losses = [step() for _ in range(STEPS - 1)]
with gpuscope.record(sys.argv[1], accesses="args") if sys.argv[1:] else contextlib.nullcontext():
    losses.append(step())
print(json.dumps({"losses": losses, "idle": idle.sum().item(), "products": products}))
