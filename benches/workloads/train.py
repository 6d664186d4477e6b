"""Training steps on random data.

Each line on stdin is a number of steps. The reply is their mean seconds, the process's resident
megabytes, and then the seconds of each step. A line of 0 empties the allocator's cache.
"""

import argparse
import contextlib
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch

Job = tuple[torch.nn.Module, Callable[[], torch.Tensor]]


def gpt2() -> Job:
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config()).cuda()

    def loss() -> torch.Tensor:
        tokens = torch.randint(model.config.vocab_size, (8, 1024), device="cuda")
        return model(tokens, labels=tokens).loss

    return model, loss


def resnet() -> Job:
    from torchvision.models import resnet50

    model = resnet50().cuda()
    images = torch.randn(128, 3, 224, 224, device="cuda")
    labels = torch.randint(1000, (128,), device="cuda")
    return model, lambda: torch.nn.functional.cross_entropy(model(images), labels)


def launch_bound() -> Job:
    """A hundred layers so small that the GPU always waits for Python."""
    layers = [torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU()) for _ in range(100)]
    model = torch.nn.Sequential(*(part for layer in layers for part in layer)).cuda()
    return model, lambda: model(torch.randn(32, 64, device="cuda")).float().square().mean()


def main() -> None:
    jobs = {job.__name__: job for job in (gpt2, resnet, launch_bound)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("--profiler", action="store_true", help="run under torch.profiler")
    parser.add_argument("--host-time", action="store_true", help="do not time the final wait")
    args = parser.parse_args()
    torch.manual_seed(0)
    model, loss = jobs[args.job]()
    optimizer = torch.optim.AdamW(model.parameters())

    def step() -> float:
        start = time.perf_counter()
        with torch.autocast("cuda", torch.bfloat16):
            value = loss()
        value.backward()
        optimizer.step()
        optimizer.zero_grad()
        launched = time.perf_counter()
        torch.cuda.synchronize()
        return (launched if args.host_time else time.perf_counter()) - start

    with torch.profiler.profile() if args.profiler else contextlib.nullcontext():
        for line in sys.stdin:
            seconds = [step() for _ in range(int(line))]
            if not seconds:
                torch.cuda.empty_cache()
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            resident_mb = pages * os.sysconf("SC_PAGESIZE") / 1e6
            print(sum(seconds) / max(len(seconds), 1), resident_mb, *seconds, flush=True)
        if args.profiler:
            # Its cost is in the steps. Digesting its events at the end would take minutes.
            os._exit(0)


if __name__ == "__main__":
    main()
