"""One quantity of one run, with what is known of its noise."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import median

Key = tuple[str, str, str]
"""A kind, a name and a metric."""
TOTAL = "total"
"""The name of the rows whose kind is `run`."""

# A stall is this part, and this many median deviations, above the median batch.
_STALL, _STALL_DEVIATIONS, _MOST_STALLED = 0.01, 8, 0.25


@dataclass(frozen=True)
class Noise:
    """How far two runs of one job may differ, as parts of a figure. `docs/diff.md` has the data."""

    gpu: float
    """For the time of a kernel, on any number of launches. The other floors follow from it."""

    # For each launch, and for each run of a range, however short.
    launch_ns, call_ns = 200.0, 5000.0
    # For a figure that rests on one sample. It shrinks with their number.
    once = 0.03
    memory = 0.01
    # Of the run's own total: less than this is never a change.
    trifle = 1e-4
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

    def of_few(self, time_ns: float, launches: float) -> float:
        """The error of a sum of launches that may be too few to show their own spread."""
        return self.once * time_ns / (launches or 1)

    def of_gpu(self, time_ns: float, launches: float) -> float:
        return self.gpu * time_ns + self.launch_ns * launches


@dataclass(frozen=True)
class Figure:
    value: float
    floor: float = 0.0
    """The part of its noise that no number of samples would remove."""
    error: float = 0.0
    """The part that is independent of the other run's, unless `batches` give it."""
    count: float | None = None
    batches: Sequence[tuple[float, float]] = field(default=(), repr=False)
    """Consecutive stretches of the run: the size of each, and its part of `value`."""

    def times(self, factor: float) -> "Figure":
        return replace(
            self,
            value=self.value * factor,
            floor=self.floor * factor,
            error=self.error * factor,
            count=self.count and self.count * factor,
            batches=[(size, part * factor) for size, part in self.batches],
        )

    def without_stalls(self, launches: Sequence[int]) -> "Figure":
        """With the usual time in place of a batch or two whose `launches` took far longer.

        One launch that was preempted would otherwise hide a real change in the noise.
        """
        rates = [part / size for size, part in self.batches]
        means = [
            part / n if n else 0.0 for n, (_, part) in zip(launches, self.batches, strict=True)
        ]
        stalled = {*_far_above(rates)} & {*_far_above(means)}
        if not (usual := median(means)) or len(stalled) > _MOST_STALLED * len(rates):
            return self
        batches = [
            (size, usual * launches[at] if at in stalled else part)
            for at, (size, part) in enumerate(self.batches)
        ]
        return replace(self, value=sum(part for _, part in batches), batches=batches)

    def standard_error(self) -> float:
        sizes, parts = [size for size, _ in self.batches], [part for _, part in self.batches]
        return _misfit(sizes, parts)


@dataclass(frozen=True)
class Measure:
    """A quantity over the whole run, and over one iteration where that has a meaning."""

    run: Figure
    iteration: Figure | None = None
    looped: bool = False
    """Whether it belongs to the loop, and not to what comes before or after."""


def _far_above(values: Sequence[float]) -> list[int]:
    usual = median(values)
    limit = usual * (1 + _STALL) + _STALL_DEVIATIONS * median(abs(one - usual) for one in values)
    return [at for at, one in enumerate(values) if one > limit]


def _misfit(bases: Sequence[float], parts: Sequence[float]) -> float:
    """The standard error of the sum of `parts`, if each should be in proportion to its base."""
    if len(parts) < 2 or not sum(bases):
        return 0.0
    rate = sum(parts) / sum(bases)
    squares = sum((part - rate * base) ** 2 for base, part in zip(bases, parts, strict=True))
    return math.sqrt(squares * len(parts) / (len(parts) - 1))


def chance_of_change(before: Figure, after: Figure) -> float:
    """The largest difference between them, beyond their floor, that is put down to chance."""
    error = math.hypot(before.standard_error(), after.standard_error())
    sizes, parts = ([[each[n] for each in f.batches] for f in (before, after)] for n in (0, 1))
    if sizes[0] == sizes[1] and before.value and after.value:
        # What varies alike in both runs, such as the shapes of a seeded job's inputs, is no noise.
        error = min(error, _misfit(*parts))
    return Noise.standard_errors * error + math.hypot(before.error, after.error)
