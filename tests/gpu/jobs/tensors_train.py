"""Trains a small model with ragged batches, and prints PyTorch's own account of its memory.

Arguments turn on more: history, side-stream, graph, compile, graph-break, graph-trees, retune,
oom, kill.
"""

import json
import os
import random
import signal
import sys
import time

import torch

options = set(sys.argv[1:])
rng = random.Random(0)
if "history" in options:
    torch.cuda.memory._record_memory_history(stacks="python")
if "oom" in options:
    torch.cuda.set_per_process_memory_fraction(0.02)

model = torch.nn.Sequential(
    torch.nn.Linear(512, 3000), torch.nn.GELU(), torch.nn.Linear(3000, 700)
).cuda()
optimizer = torch.optim.AdamW(model.parameters())
forward = model
if "compile" in options:
    forward = torch.compile(model, backend="aot_eager", fullgraph=True)
if "graph-break" in options:
    model[1].register_forward_hook(lambda *_: torch._dynamo.graph_break())
    forward = torch.compile(model, backend="aot_eager")
if "graph-trees" in options:
    forward = torch.compile(model, mode="reduce-overhead")
side = torch.cuda.Stream()


def step(rows):
    batch = torch.randn(rows, 512, device="cuda")  # batch
    if "side-stream" in options:
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            batch.sin()
        batch.record_stream(side)
    with torch.profiler.record_function("forward"):
        loss = forward(batch).square().mean()
    loss.backward()  # backward
    optimizer.step()
    optimizer.zero_grad()


def report():
    stats = torch.cuda.memory_stats()
    result = {
        f"{when}_{kind}_bytes": stats[f"{kind}_bytes.all.{key}"]
        for when, key in [("peak", "peak"), ("total", "allocated")]
        for kind in ["requested", "allocated", "reserved"]
    }
    result["allocations"] = stats["allocation.all.allocated"]
    result["device_bytes"] = torch.cuda.get_device_properties(0).total_memory
    result["time_ns"] = time.time_ns()
    result["history"] = [
        [entry["action"], entry["size"], [[f["name"], f["line"]] for f in entry.get("frames", [])]]
        for entry in torch.cuda.memory._snapshot()["device_traces"][0]
    ]
    print(json.dumps(result), flush=True)


for index in range(40):
    step(rng.choice([300, 1701, 5000]) if "graph-trees" in options else rng.randrange(1, 6000))
    if index == 20:
        torch.cuda.empty_cache()
    if index == 10 and "retune" in options:
        torch.cuda.memory._set_allocator_settings("roundup_power2_divisions:[1:2,8:8,>:4]")
if "graph" in options:
    static = torch.ones(1000, 512, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad(), torch.cuda.graph(graph):
        output = model(static)
    graph.replay()
if "kill" in options:
    deadline = time.monotonic() + 4
    while time.monotonic() < deadline:
        step(100)
    report()
    os.kill(os.getpid(), signal.SIGKILL)
try:
    kept = []
    while "oom" in options:
        kept.append(torch.empty(100_000_001, dtype=torch.uint8, device="cuda"))  # fatal
finally:
    report()
