"""What the repeats of a case took."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean, median, stdev


class Failure(Exception):
    """A case could not be measured. The rest of the suite goes on."""


@dataclass(frozen=True)
class Workload:
    """A built-in case that is ready to run."""

    run: Callable[[], object]
    """Does the work once, and returns when the GPU has finished it."""
    peak_bytes: Callable[[], int]
    """Called once, after the last run."""
    moved_bytes: int | None = None
    flops: int | None = None


@dataclass(frozen=True)
class Timing:
    start_s: float
    """In Unix time, as the power readings are."""
    end_s: float
    figures: dict[str, float]
    """Fields of a `Measurement`."""


def repeat(run: Callable[[], object], times: int, seconds: float = 0) -> Timing:
    """Run at least this many times, and for at least this long."""
    spent: list[int] = []
    start_s, until = time.time(), time.monotonic() + seconds
    while len(spent) < times or time.monotonic() < until:
        began = time.perf_counter_ns()
        run()
        spent.append(time.perf_counter_ns() - began)
    end_s = time.time()
    figures = {"repeats": len(spent), "median_ns": float(median(spent)), "mean_ns": fmean(spent)}
    figures |= {"min_ns": min(spent), "max_ns": max(spent)}
    if len(spent) > 1:
        figures["stddev_ns"] = stdev(spent)
    return Timing(start_s, end_s, figures)
