"""Finds the best clock in a few noisy measurements."""

import math
from collections.abc import Callable, Iterable
from itertools import pairwise
from statistics import NormalDist

from gpuscope._engine.arguments import check_name
from gpuscope.errors import UsageError
from gpuscope.tuning._gaussian_process import GaussianProcess, shortfall
from gpuscope.tuning._goal import Goal

MOST_PROBES = 8
_NOISE = 0.01
# A pick must be this likely to keep to the limit: if it was measured to, and if it was not tried.
_SAFE, _SAFE_UNTRIED = 0.3, 0.85
# Noise can hide an excess, so the pick may move away from the limit by this part of its clock. A
# part of expected excess then weighs this many of cost.
_RETREAT, _EXCESS_WEIGHT = 0.03, 12
# A pick's cost is taken to be this many deviations above what is expected.
_CAUTION = 0.5
# One probe goes no further than this below the lowest clock tried, as a logarithm.
_STRIDE = 0.3
_SMOOTH_OVER = 0.35

Measure = Callable[[int], tuple[float, float]]


class Probes:
    """The measurements so far. The highest clock is measured first, as the baseline."""

    def __init__(self, clocks_mhz: Iterable[int], measure: Measure, goal: Goal) -> None:
        self.clocks = sorted(set(clocks_mhz))
        if not self.clocks or not all(0 < clock < math.inf for clock in self.clocks):
            raise UsageError("clocks_mhz must hold at least one clock, and only positive ones")
        self.top, self.goal, self._measure = self.clocks[-1], goal, measure
        self.taken: list[tuple[int, float, float]] = []
        self.take(self.top)

    @property
    def left(self) -> int:
        return MOST_PROBES - len(self.taken)

    def take(self, clock: int) -> tuple[float, float]:
        """Measure a clock, and give its time and energy as ratios to the baseline."""
        seconds, joules = self._measure(clock)
        if not (0 < seconds < math.inf and 0 < joules < math.inf):
            raise UsageError(
                f"measure({clock}) gave {seconds} s and {joules} J: both must be above zero"
            )
        self.taken.append((clock, seconds, joules))
        return self.ratios()[-1][1:]

    def ratios(self) -> list[tuple[int, float, float]]:
        _, first_s, first_j = self.taken[0]
        return [(clock, s / first_s, j / first_j) for clock, s, j in self.taken]

    def refused(self) -> set[int]:
        """The clocks that were ever measured beyond the limit."""
        return {c for c, *both in self.ratios() if c != self.top and not self.goal.allows(*both)}


def _covariance(slope: float, bend: float, bumps: float) -> Callable[[float, float], float]:
    """Of a logarithm of time or power, at two depths below the highest clock."""

    def smooth(a: float, b: float) -> float:
        distance = math.sqrt(3) * abs(a - b) / _SMOOTH_OVER
        return (1 + distance) * math.exp(-distance)

    def covariance(a: float, b: float) -> float:
        # The first term is the baseline's own noise, which is in every ratio.
        pinned = smooth(a, b) - smooth(a, 0) - smooth(0, b) + 1
        return 1 + slope**2 * a * b + bend**2 * pinned + bumps**2 * (a == b)

    return covariance


class _Posterior:
    """What the probes imply of each clock's cost and of its limited quantity, as logarithms."""

    def __init__(self, probes: Probes) -> None:
        depths = {clock: math.log(probes.top / clock) for clock in probes.clocks}
        taken = [(depths[clock], time, energy) for clock, time, energy in probes.ratios()]
        time = GaussianProcess(
            lambda depth: 0.5 * depth,
            _covariance(0.4, 0.05, 0.003),
            _NOISE,
            [(depth, math.log(time)) for depth, time, _ in taken],
        )
        energy = GaussianProcess(
            lambda depth: depth * (1.2 * min(depth, 0.6) - 0.6),
            _covariance(0.4, 0.12, 0.007),
            _NOISE,
            [(depth, math.log(energy)) for depth, _, energy in taken],
        )
        goal, (of_energy, of_time) = probes.goal, probes.goal.exponents
        self.costs: dict[int, NormalDist] = {}
        self.chances: dict[int, float] = {}
        self._limited: dict[int, NormalDist] = {}
        refused = probes.refused()
        for clock, depth in depths.items():
            t, e = time.difference(0, depth), energy.difference(0, depth)
            self.costs[clock] = NormalDist(
                of_energy * e.mean + of_time * t.mean,
                math.hypot(of_energy * e.stdev, of_time * t.stdev),
            )
            limited = self._limited[clock] = e if goal.objective == "time" else t
            self.chances[clock] = (clock not in refused) * limited.cdf(math.log(goal.limit))
        self._goal = goal

    def _cautious_cost(self, clock: int) -> float:
        return self.costs[clock].mean + _CAUTION * self.costs[clock].stdev

    def best(self, clocks: Iterable[int], otherwise: int) -> int:
        safe = [clock for clock in clocks if self.chances[clock] >= _SAFE]
        if self._goal.objective == "time":
            return max(safe, default=otherwise)
        return min([otherwise, *safe], key=self._cautious_cost)

    def pick(self, tried: set[int], otherwise: int) -> int:
        """The best clock, or one beside it that is much surer to keep to the limit."""
        sure = (c for c in self.costs if c > min(tried) and self.chances[c] >= _SAFE_UNTRIED)
        best = self.best([*tried, *sure], otherwise)
        if self._goal.limit == math.inf or not self.chances[best]:
            return best
        limit = math.log(self._goal.limit)
        near = (c for c in self.costs if abs(c / best - 1) <= _RETREAT)
        return min(
            (c for c in near if c == best or self.chances[c] > self.chances[best]),
            key=lambda c: (
                self._cautious_cost(c) + _EXCESS_WEIGHT * shortfall(-self._limited[c], -limit)
            ),
        )


def _local(probes: Probes, start_mhz: float | None) -> int:
    """Probes wherever the expected gain within the limit is largest."""
    if start_mhz is not None and probes.top != (
        start := min(probes.clocks, key=lambda clock: abs(clock - start_mhz))
    ):
        probes.take(start)
    while probes.left and len(probes.clocks) > 1:
        posterior, tried = _Posterior(probes), {clock for clock, *_ in probes.taken}
        best = posterior.best(tried, probes.top)
        # While nothing keeps to the limit, any clock that does is a gain.
        to_beat = posterior.costs[best].mean + (
            probes.goal.objective == "time" and best == probes.top
        )
        below = [clock for clock in probes.clocks if clock < min(tried)]
        floor = min([min(tried) * math.exp(-_STRIDE), *below[-1:]])
        gains = {
            clock: posterior.chances[clock] * shortfall(posterior.costs[clock], to_beat)
            for clock in probes.clocks
            if clock >= floor and clock not in tried
        }
        choice = max(gains, key=gains.__getitem__, default=None)
        if choice is None or gains[choice] < 1e-5:
            break
        probes.take(choice)
    return _Posterior(probes).pick({clock for clock, *_ in probes.taken}, probes.top)


def _odpp(probes: Probes, _: float | None) -> int:
    """Probes evenly spaced clocks, and takes the best of the straight lines between them."""
    clocks, count = probes.clocks, min(probes.left, len(probes.clocks) - 1)
    for index in range(count):
        probes.take(clocks[index * (len(clocks) - 1) // count])
    known, refused = sorted(probes.ratios()), probes.refused()
    costs = {}
    for (low, *at_low), (high, *at_high) in pairwise(known):
        for clock in (c for c in clocks if low <= c <= high and c not in refused):
            part = (clock - low) / (high - low)
            both = [a + part * (b - a) for a, b in zip(at_low, at_high, strict=True)]
            if probes.goal.allows(*both):
                costs[clock] = probes.goal.cost(*both)
    return min(costs, key=costs.__getitem__, default=probes.top)


def _bisection(probes: Probes, _: float | None) -> int:
    """Closes in on the clock at which the limit is reached, whatever it costs there."""
    saving = probes.goal.objective == "time"
    low, high, best = -1, len(probes.clocks) - 1, probes.top
    while probes.left and high - low > 1:
        middle = (low + high) // 2
        allowed = probes.goal.allows(*probes.take(probes.clocks[middle]))
        best = probes.clocks[middle] if allowed else best
        low, high = (middle, high) if allowed == saving else (low, middle)
    return best


STRATEGIES = {"local": _local, "odpp": _odpp, "bisection": _bisection}


def search(
    clocks_mhz: Iterable[int],
    measure: Measure,
    *,
    objective: str = "energy",
    max_slowdown: float | None = 0.05,
    min_saving: float = 0.1,
    strategy: str = "local",
    start_mhz: float | None = None,
) -> int:
    """The best of `clocks_mhz`, from at most eight calls of `measure`.

    `measure(clock_mhz)` gives `(seconds, joules)` for one iteration. The highest clock is the
    baseline, and is the answer if no other will do. `energy`, `edp` and `ed2p` keep within
    `max_slowdown`, unless it is `None`. `time` is the fastest clock that saves `min_saving`.
    `start_mhz` is a guess to try first.
    """
    check_name("strategy", strategy, STRATEGIES)
    goal = Goal(objective, max_slowdown, min_saving)
    return STRATEGIES[strategy](Probes(clocks_mhz, measure, goal), start_mhz)
