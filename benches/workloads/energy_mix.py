"""Operations of different power: in a steady loop, in a changing mix, and alone for the truth.

    gpuscope record --separate-energy 10 -o mix.bin -- python benches/workloads/energy_mix.py
    python benches/energy_accuracy.py mix.bin

Launches are paced in the first loop, and no longer in the phases after it.
"""

import itertools
import random
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

Operations = dict[str, Callable[[], object]]


def operations() -> Operations:
    """Inputs come from memory and not the L2 cache, so that a call alone is like one in a mix."""
    with torch.device("cuda"):
        large, unit = torch.randn(64 << 20), torch.rand(24 << 20)
        narrow = itertools.cycle(torch.randn(2048, 512, 64).unbind())
        rows, square = torch.randn(40, 500_000), torch.randn(5000, 5000)
        left, right = torch.randn(512, 2048).double(), torch.randn(2048, 512).double()
        target = torch.empty(64 << 20)
    return {
        "sum": large.sum,
        "erfinv": unit.erfinv,
        "scan": lambda: next(narrow).cumsum(0),
        "transpose": lambda: square.t().contiguous(),
        "gemm_fp64": lambda: left @ right,
        "fill": lambda: target.fill_(1.5),
        "softmax": lambda: rows.softmax(1),
    }


@contextmanager
def phase(name: str, rest_s: float) -> Iterator[None]:
    with torch.cuda.nvtx.range("idle"):
        time.sleep(rest_s)
    with torch.cuda.nvtx.range(name):
        yield
        torch.cuda.synchronize()


def seconds_each(run: Callable[[], object]) -> float:
    run()
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(30):
        run()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / 30


def loop(runs: Operations, seconds: float) -> None:
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        for run in runs.values():
            run()


def changing_mix(runs: Operations, durations: list[float], seconds: float) -> None:
    rng = random.Random(0)
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        shares = [rng.gammavariate(0.6, 1) + 1e-6 for _ in runs]
        odds = [share / duration for share, duration in zip(shares, durations, strict=True)]
        count = int(rng.uniform(0.03, 0.3) * sum(odds) / sum(shares))
        for run in rng.choices(list(runs.values()), odds, k=count):
            run()
        torch.cuda.synchronize()
        if rng.random() < 0.2:
            time.sleep(rng.uniform(0.01, 0.15))


def main() -> None:
    runs = operations()
    durations = [seconds_each(run) for run in runs.values()]
    with phase("paced", 1.5):
        loop(runs, 14)
    with phase("varied", 1.5):
        changing_mix(runs, durations, 18)
    with phase("fixed", 1):
        loop(runs, 4)
    for (name, run), duration in zip(runs.items(), durations, strict=True):
        with phase(f"solo:{name}", 0.5):
            for _ in range(int(1.5 / duration)):
                run()
    time.sleep(0.5)


if __name__ == "__main__":
    main()
