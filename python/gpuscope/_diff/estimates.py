"""One quantity of one run, with what is known of its noise."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import truediv
from statistics import median

Key = tuple[str, str, str]
"""A kind, a name and a metric."""
TOTAL = "total"
"""The name of the rows whose kind is `run`."""

# A stall is this part, and this many median deviations, above the median batch.
_STALL, _STALL_DEVIATIONS, _MOST_STALLED = 0.01, 8, 0.25
# With this many batches, the earlier run shows the job's spread. The later one's may be twice that.
_FEWEST_FOR_SPREAD, _MOST_SPREAD_GROWTH = 4, 2


@dataclass(frozen=True)
class Noise:
    """How far two runs of one job may differ, as parts of an estimate."""

    gpu: float
    """For the time of a kernel, on any number of launches. The other floors follow from it."""

    # For each launch, and for each run of a range, however short.
    launch_ns, call_ns = 200.0, 5000.0
    # A shared host can hold up any run by about this much, once.
    pause_ns = 5e7
    # For an estimate that rests on one sample. It shrinks with their number.
    single_sample = 0.03
    memory = 0.01
    # Of the run's own total: less than this is never a change.
    negligible = 1e-4
    standard_errors = 4.0

    @property
    def host(self) -> float:
        """For whatever waits on the host, which other processes share."""
        return 4 * self.gpu

    @property
    def start_up(self) -> float:
        """For the host over a whole run, whose start reads files and compiles code."""
        return 10 * self.gpu

    @property
    def power(self) -> float:
        """For power, which drifts with the board's temperature."""
        return self.gpu

    def gpu_floor(self, time_ns: float, launches: float) -> float:
        return self.gpu * time_ns + self.launch_ns * launches


# There may be a million of these, and frozen dataclasses are slow to make. None is ever changed.
@dataclass(slots=True)
class Estimate:
    value: float
    floor: float = 0.0
    """The part of its noise that no number of samples would remove."""
    error: float = 0.0
    """The part that is independent of the other run's, unless its batches give it."""
    count: float | None = None
    sizes: Sequence[float] = ()
    parts: Sequence[float] = ()
    """Of consecutive batches of the run: the size of each, and its part of `value`."""
    jitter: float = 0.0
    """A spread between batches that any run may show, even if the other does not."""
    with_stalls: "Estimate | None" = None
    """What it was before `without_stalls`, if that changed it."""

    def times(self, factor: float) -> "Estimate":
        if factor == 1:
            return self
        parts = [part * factor for part in self.parts]
        count = self.count and self.count * factor
        value, floor, error = self.value * factor, self.floor * factor, self.error * factor
        jitter, raw = self.jitter * factor, self.with_stalls and self.with_stalls.times(factor)
        return Estimate(value, floor, error, count, self.sizes, parts, jitter, raw)

    def without_stalls(self, launches: Sequence[int]) -> "Estimate":
        """With the usual time in place of a batch or two whose `launches` took far longer.

        One launch that was preempted would otherwise hide a real change in the noise.
        """
        # With fewer batches, even one is too large a part.
        if len(launches) * _MOST_STALLED < 1:
            return self
        means = [part / n if n else 0.0 for n, part in zip(launches, self.parts, strict=True)]
        if not (usual := median(means)) or max(means) <= usual * (1 + _STALL):
            return self
        stalled = _outliers(means) & _outliers([*map(truediv, self.parts, self.sizes)])
        if not stalled or len(stalled) > _MOST_STALLED * len(means):
            return self
        parts = [usual * launches[at] if at in stalled else it for at, it in enumerate(self.parts)]
        return replace(self, value=sum(parts), parts=parts, with_stalls=self)


@dataclass(slots=True)
class Measure:
    """A quantity over the whole run, and over one iteration where that has a meaning."""

    run: Estimate
    iteration: Estimate | None = None
    looped: bool = False
    """Whether it belongs to the loop, and not to what comes before or after."""


def _outliers(values: Sequence[float]) -> set[int]:
    usual = median(values)
    limit = usual * (1 + _STALL) + _STALL_DEVIATIONS * median(abs(one - usual) for one in values)
    return {at for at, one in enumerate(values) if one > limit}


def _standard_error(bases: Sequence[float], parts: Sequence[float]) -> float:
    """Of the sum of `parts`, if each should be in proportion to its base."""
    if len(parts) < 2 or not (total := sum(bases)):
        return 0.0
    rate = sum(parts) / total
    return math.dist(parts, [rate * base for base in bases]) / math.sqrt(1 - 1 / len(parts))


def comparable(before: Estimate, after: Estimate) -> tuple[Estimate, Estimate]:
    """Batches that are slow in both runs are the job's own, and no stalls."""
    old, new = before.with_stalls or before, after.with_stalls or after
    if (old is before and new is after) or old.sizes != new.sizes:
        return before, after
    agree = _standard_error(old.parts, new.parts) < _standard_error(before.parts, after.parts)
    return (old, new) if agree else (before, after)


def sampling_margin(before: Estimate, after: Estimate) -> float:
    """The largest difference between them, beyond their floor, that sampling error explains."""
    independent = math.hypot(before.error, after.error)
    old_sizes, old, new_sizes, new = before.sizes, before.parts, after.sizes, after.parts
    if len(old) < 2 and len(new) < 2:
        return independent
    old_error, new_error = _standard_error(old_sizes, old), _standard_error(new_sizes, new)
    if after.value > before.value and len(old) >= _FEWEST_FOR_SPREAD:
        # Stalls that make a run slower also make it uneven, and must not pass for its own noise.
        shorter = max(sum(old_sizes) / (sum(new_sizes) or 1), 1)
        usual = _MOST_SPREAD_GROWTH * old_error * math.sqrt(shorter)
        new_error = min(new_error, max(usual, after.jitter))
    error = math.hypot(old_error, new_error)
    if old_sizes == new_sizes and before.value and after.value:
        # What varies alike in both runs, such as the shapes of a seeded job's inputs, is no noise.
        error = min(error, _standard_error(old, new))
    return Noise.standard_errors * error + independent
