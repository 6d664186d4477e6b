"""What following tensors adds to a recording, beside PyTorch's own history. It needs a GPU.

One process takes the variants in a shuffled order, round after round. Each is compared with the
same round's recording of kernels alone, and the interval is Student's over the rounds.
"""

import contextlib
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator

import torch
from workloads.train import launch_bound

import gpuscope

ROUNDS = 20
STUDENT = 2.09
DEPTH = 30
VARIANTS = ["kernels alone", "tensors", "tensors and operators", "PyTorch's history"]


@contextlib.contextmanager
def recording(variant: str) -> Iterator[None]:
    tensors, operators = "tensors" in variant, "operators" in variant
    with (
        tempfile.TemporaryDirectory() as folder,
        gpuscope.record(
            f"{folder}/trace.bin", tensors=tensors, operators=operators, sample_operators=False
        ),
    ):
        if "history" in variant:
            torch.cuda.memory._record_memory_history(stacks="python", max_entries=100_000)
        yield
        if "history" in variant:
            torch.cuda.memory._record_memory_history(None)


def allocate(depth: int = DEPTH) -> None:
    if depth:
        allocate(depth - 1)
        return
    for _ in range(1000):
        torch.empty(100, device="cuda")


def median_ms(work: Callable[[], None]) -> float:
    seconds = []
    for _ in range(5):
        start = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds) * 1e3


def main() -> None:
    model, loss = launch_bound()
    optimizer = torch.optim.AdamW(model.parameters())

    def step() -> None:
        with torch.autocast("cuda", torch.bfloat16):
            value = loss()
        value.backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda.synchronize()

    works = {"a launch-bound step": step, f"1,000 tensors, {DEPTH} frames deep": allocate}
    times: dict[tuple[str, str], list[float]] = {(a, b): [] for a in works for b in VARIANTS}
    median_ms(step)
    for _ in range(ROUNDS):
        for variant in random.sample(VARIANTS, len(VARIANTS)):
            with recording(variant):
                for name, work in works.items():
                    times[name, variant].append(median_ms(work))
    print(torch.cuda.get_device_name(), "PyTorch", torch.__version__)
    for (name, variant), own in times.items():
        pairs = zip(own, times[name, VARIANTS[0]], strict=True)
        extra = [
            100 * (one - base) / statistics.mean(times[name, VARIANTS[0]]) for one, base in pairs
        ]
        mean, error = statistics.mean(extra), STUDENT * statistics.stdev(extra) / ROUNDS**0.5
        print(f"{name:<32}{variant:<24}{statistics.mean(own):8.2f} ms {mean:+7.1f}% ± {error:.1f}")


if __name__ == "__main__":
    main()
