"""Reads a GPU's power and memory beside a case, from outside the process that runs it."""

import threading
import time
from itertools import pairwise

from gpuscope._common.nvml import Gpu

_POLL_S = 0.05
_FEWEST_READINGS = 3
# `nvmlDeviceGetPowerUsage` is the mean of the last second on recent GPUs.
_AVERAGED_S = 1.0

Readings = list[tuple[float, float]]


class Meter:
    """Polls while it is entered. Readings are pairs of a Unix time and a value."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._sampled = bool(gpu.new_samples())
        self._samples: Readings = []
        self._counts: Readings = []
        self._averages: Readings = []
        self._used_bytes: list[int] = []
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)

    def __enter__(self) -> "Meter":
        self._poll()
        self._thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._stop.set()
        self._thread.join()
        self._poll()

    def _watch(self) -> None:
        while not self._stop.wait(_POLL_S):
            self._poll()

    def _poll(self) -> None:
        self._samples += self._gpu.new_samples()
        # The counter takes 3 ms to read, so it is left alone where there are samples.
        joules = None if self._sampled else self._gpu.joules()
        if joules is not None and (not self._counts or joules != self._counts[-1][1]):
            self._counts.append((time.time(), joules))
        if (watts := self._gpu.watts()) is not None:
            self._averages.append((time.time(), watts))
        if memory := self._gpu.memory_bytes():
            self._used_bytes.append(memory[0])

    def added_bytes(self) -> int | None:
        """The most memory that was in use, beyond what was at the start."""
        return max(self._used_bytes) - self._used_bytes[0] if self._used_bytes else None

    def watts(self, start_s: float, end_s: float) -> float | None:
        """The mean power, by the best sensor that has enough readings in this span."""

        def within(readings: Readings, lag_s: float = 0) -> Readings:
            found = [reading for reading in readings if start_s + lag_s <= reading[0] <= end_s]
            return found if len(found) >= _FEWEST_READINGS else []

        # The first count may be up to a whole period of the counter old.
        if (counts := within(self._counts[1:])) and counts[-1][1] > counts[0][1]:
            return (counts[-1][1] - counts[0][1]) / (counts[-1][0] - counts[0][0])
        if powers := within(self._samples) or within(self._averages, _AVERAGED_S):
            joules = sum(watts * (now - last) for (last, _), (now, watts) in pairwise(powers))
            return joules / (powers[-1][0] - powers[0][0]) or None
        return None
