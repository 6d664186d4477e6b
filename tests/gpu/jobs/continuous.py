"""Trains a small network and prints a digest of every loss: continuous.py eager|graph STEPS.

With 0 steps it runs until its input ends. It waits for the GPU only once, so windows close
while their kernels are still queued. GPUSCOPE_TEST_DEVICE=cpu tries the eager loop without a GPU.
"""

import hashlib
import itertools
import json
import os
import select
import sys
import time

os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
import torch

mode, steps = sys.argv[1], int(sys.argv[2])
device = os.environ.get("GPUSCOPE_TEST_DEVICE", "cuda")
torch.manual_seed(0)
torch.use_deterministic_algorithms(True)
width = 2048 if device == "cuda" else 32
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


run, losses = captured() if mode == "graph" else step, []
for number in range(steps) if steps else itertools.count():
    losses.append(run())
    if steps and number == 21 and device == "cuda":
        # A window opens and closes by the clock, while this thread is inside CUDA.
        torch.cuda._sleep(8_000_000_000)
        torch.cuda.synchronize()
    if not steps and number == 100:
        print("ready", flush=True)
    if not steps and select.select([0], [], [], 0)[0]:
        break
values = torch.stack(losses).tolist()
digest = hashlib.sha256(repr(values).encode()).hexdigest()
print(json.dumps({"steps": len(values), "loss": values[-1], "digest": digest}))
