"""Watches GPUs for a while, and says how fast the job went and what it drew."""

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean

from gpuscope._common.nvml import Gpu, NvmlError
from gpuscope._core import period

POLL_S = 0.05
# Below this the memory's utilisation, a whole number, is too coarse to measure progress by.
_LEAST_TRAFFIC_PCT = 10
_BUSY_PCT = 10


class Timer:
    def __init__(self) -> None:
        self.stop = threading.Event()

    def now(self) -> float:
        return time.monotonic()

    def wait(self, seconds: float) -> bool:
        """Whether to go on."""
        return not self.stop.wait(seconds)


@dataclass(frozen=True)
class Observation:
    seconds: float
    watts: float
    least_watts: float
    sm_utilization_pct: float | None
    memory_utilization_pct: float | None
    sm_clock_mhz: float | None
    paces: dict[str, float]
    """Seconds for a unit of work, by each measure of progress that there was, the best first."""
    complete: bool

    @property
    def busy(self) -> bool:
        return self.sm_utilization_pct is None or self.sm_utilization_pct >= _BUSY_PCT


def _mean(values: Sequence[float]) -> float | None:
    return fmean(values) if values else None


def _rate(counts: Sequence[tuple[float, float]]) -> float | None:
    """How fast a count rises, from the times at which it was seen to change."""
    changes = [now for last, now in pairwise(counts) if now[0] != last[0]]
    if len(changes) < 2 or changes[-1][0] <= changes[0][0] or changes[-1][1] <= changes[0][1]:
        return None
    return (changes[-1][0] - changes[0][0]) / (changes[-1][1] - changes[0][1])


def observe(
    gpus: Sequence[Gpu],
    timer: Timer,
    seconds: float,
    latest_step: Callable[[], tuple[float, float] | None],
) -> Observation:
    """Power is that of all the GPUs. Everything else is the first one's."""
    first, start = gpus[0], timer.now()
    first.new_samples()
    samples: list[tuple[float, float]] = []
    polled: list[tuple[float, float]] = []
    counters: list[list[tuple[float, float]]] = [[] for _ in gpus]
    steps, rates, sm_clocks, traffic = [], [], [], []
    complete = True
    while not polled or (complete and timer.now() - start < seconds):
        complete = timer.wait(min(POLL_S, seconds / 8))
        watts = [w for gpu in gpus if (w := gpu.watts()) is not None]
        if len(watts) < len(gpus):
            raise NvmlError("the GPU does not report its power")
        polled.append((timer.now(), sum(watts)))
        samples += first.new_samples()
        for gpu, counts in zip(gpus, counters, strict=True):
            if (joules := gpu.joules()) is not None:
                counts.append((joules, timer.now()))
        if step := latest_step():
            steps.append(step)
        sm_mhz, memory_mhz = first.clocks()
        if sm_mhz:
            sm_clocks.append(sm_mhz)
        if rate := first.utilization():
            rates.append(rate)
            traffic.append(rate[1] * (memory_mhz or 1))

    # The counter is better than the polled power, which still holds some of the previous second.
    counted = [power for counts in counters if (power := _rate(counts))]
    mean_watts = sum(counted) if len(counted) == len(gpus) else fmean(w for _, w in polled)
    memory_pct = _mean([rate[1] for rate in rates])
    paces = {}
    if steps_per_s := _rate(steps):
        paces["steps"] = 1 / steps_per_s
    readings = samples or polled
    found = period(readings)
    # A period of a few readings may be the alias of a shorter one, which moves the wrong way.
    if found and found > 2.5 * (timer.now() - start) / len(readings):
        paces["period"] = found
    if memory_pct and memory_pct >= _LEAST_TRAFFIC_PCT:
        paces["memory traffic"] = 1 / fmean(traffic)
    return Observation(
        seconds=timer.now() - start,
        watts=max(mean_watts, 1e-3),
        least_watts=min(watts for _, watts in polled),
        sm_utilization_pct=_mean([rate[0] for rate in rates]),
        memory_utilization_pct=memory_pct,
        sm_clock_mhz=_mean(sm_clocks),
        paces=paces,
        complete=complete,
    )
