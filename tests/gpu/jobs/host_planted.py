"""A training loop with each kind of stall, alone and then together.

Events on both sides of a stall measure how long the GPU idled in it. A comment marks each line
that should be blamed. It prints each phase's span, and the idle time of each stall in each step.
"""

import gc
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time

import cupy
import torch

STEPS = 24
torch.manual_seed(0)
layers = [part for _ in range(8) for part in (torch.nn.Linear(2048, 2048), torch.nn.GELU())]
model = torch.nn.Sequential(*layers).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
inputs = torch.randn(4096, 2048, device="cuda")
small = torch.zeros(1, device="cuda")


class Slow(torch.utils.data.Dataset):
    def __len__(self):
        return 10_000

    def __getitem__(self, index):
        # The worker starts on a batch only when it is asked for, however long a step takes.
        asked.acquire()
        time.sleep(0.04)
        return index


asked = torch.multiprocessing.Semaphore(0)
batches = iter(torch.utils.data.DataLoader(Slow(), num_workers=1))
state = {"weights": torch.randn(12 << 20)}
folder = tempfile.TemporaryDirectory()
wanted = threading.Semaphore(0)
cores = os.sched_getaffinity(0)
rivals = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(3)]
for rival in rivals:
    os.sched_setaffinity(rival.pid, {max(cores)})


def hold_gil():
    while wanted.acquire():
        sum(range(4_000_000))  # gil


def data_loader():
    asked.release()
    next(batches)  # data_loader


def collect():
    gc.collect()  # gc


def gil():
    wanted.release()
    time.sleep(0.0005)


def io():
    torch.save(state, os.path.join(folder.name, "state.pt"))  # io


def sleep():
    time.sleep(0.05)  # sleep


def gpu_wait():
    return [small.item() for _ in range(1000)]  # gpu_wait


def allocator():
    for _ in range(40):
        _ = torch.empty(1 << 28, device="cuda").numel(), torch.cuda.empty_cache()  # allocator


def compile_():
    source = f'extern "C" __global__ void fill(long *x) {{ *x = {time.time_ns()}; }}'
    cupy.RawKernel(source, "fill").compile()  # compile


def too_few_cores():
    os.sched_setaffinity(0, {max(cores)})
    sum(range(2_000_000))  # cores
    os.sched_setaffinity(0, cores)


def compute():
    return len([hash(word) for word in ("some words to split " * 200_000).split()])  # compute


def hidden():
    sum(range(300_000))  # hidden


STALLS = {
    "data_loader": data_loader,
    "gc": collect,
    "gil": gil,
    "io": io,
    "sleep": sleep,
    "gpu_wait": gpu_wait,
    "allocator": allocator,
    "compile": compile_,
    "cores": too_few_cores,
    "compute": compute,
}


def phase(names, every=1, steps=STEPS):
    events, start_ns = {name: [] for name in names}, time.time_ns()
    for step in range(steps):
        with torch.cuda.nvtx.range("step"):
            model(inputs).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            hidden()
            for name in names if step % every == every // 2 else ():
                pair = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
                pair[0].record()
                STALLS[name]()
                pair[1].record()
                small.add_(1)
                events[name].append(pair)
            torch.cuda.synchronize()
    idle_ns = {name: [a.elapsed_time(b) * 1e6 for a, b in events[name]] for name in names}
    return {"start_ns": start_ns, "end_ns": time.time_ns(), "idle_ns": idle_ns}


try:
    threading.Thread(target=hold_gil, daemon=True).start()
    phase(STALLS, steps=2)
    phase([])
    phases = {name: phase([name]) for name in STALLS}
    phases["together"] = phase(STALLS, steps=12)
    phases["healthy"] = phase([])
    phases["checkpoints"] = phase(["io"], every=10, steps=40)
    print(json.dumps(phases), flush=True)
finally:
    for rival in rivals:
        rival.send_signal(signal.SIGKILL)
    for _ in range(10):
        asked.release()
