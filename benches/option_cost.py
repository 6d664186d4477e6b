"""What an option adds to a recording of the launch-bound loop. It needs a GPU and PyTorch.

    python benches/option_cost.py host|sample_operators SECONDS

Processes differ by more than the cost. So one process records short blocks with and without the
option, in a shuffled order, and each pair gives a ratio of median step times. The median leaves out
the few steps whose operators are described: `window_cost.py` measures those.
"""

import math
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
from workloads.train import launch_bound

import gpuscope

WARMUP_STEPS, STEPS = 15, 25


def main(option: str, seconds: float) -> None:
    model, loss = launch_bound()
    optimizer = torch.optim.AdamW(model.parameters())

    def step() -> float:
        start = time.perf_counter()
        loss().backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda.synchronize()
        return time.perf_counter() - start

    def block(on: bool) -> float:
        with (
            tempfile.TemporaryDirectory() as folder,
            gpuscope.record(Path(folder, "trace.bin"), **{option: on}),
        ):
            return statistics.median([step() for _ in range(WARMUP_STEPS + STEPS)][WARMUP_STEPS:])

    block(True)
    logs, deadline = [], time.monotonic() + seconds
    while time.monotonic() < deadline or len(logs) < 2:
        times = {on: block(on) for on in random.sample([False, True], 2)}
        logs.append(math.log(times[True] / times[False]))
    mean, margin = statistics.mean(logs), 2 * statistics.stdev(logs) / math.sqrt(len(logs))
    print(f"{mean:+.2%} ({mean - margin:+.2%} to {mean + margin:+.2%}) over {len(logs)} pairs")
    print(f"the median pair has {statistics.median(logs):+.2%}")


if __name__ == "__main__":
    main(sys.argv[1], float(sys.argv[2]))
