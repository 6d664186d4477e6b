"""How a job's time and energy depend on the SM and memory clocks."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from gpuscope.errors import UsageError

# Computing and waiting for memory overlap, so the longer of them mostly decides the time.
_SHARPNESS = 4
_RUN_ERROR = 0.01
# For each parameter that is fitted: how far it may stray from its start, and its bounds.
_TIME = {"seconds": (1.0, 0.5, 2.0), "compute": (1.0, 0.0, 1.0), "memory": (1.0, 0.0, 1.0)}
_POWER = {
    "watts": (1.0, 0.5, 2.0),
    "core_power": (0.15, 0.05, 0.9),
    "memory_power": (0.15, 0.0, 0.6),
    "knee": (0.06, 0.3, 0.95),
    "voltage_slope": (0.4, 0.0, 2.0),
}


@dataclass(frozen=True)
class Run:
    """The measured time and energy of a fixed amount of work at one pair of clocks."""

    sm_clock_mhz: float
    seconds: float
    joules: float
    memory_clock_mhz: float | None = None


@dataclass(frozen=True)
class Curve:
    """A model of one job. What it gives are predictions."""

    sm_clock_mhz: float
    """The highest SM clock. Shares of time and power are those at the highest clocks."""
    memory_clock_mhz: float | None = None
    seconds: float = 1.0
    watts: float = 1.0
    compute: float = 0.5
    """The share of the time that follows the SM clock."""
    memory: float = 0.7
    """The share of the remaining time that follows the memory clock."""
    core_power: float = 0.45
    memory_power: float = 0.25
    knee: float = 0.78
    """The part of the highest clock below which the voltage falls no further."""
    voltage_slope: float = 0.9

    def predict(
        self, sm_clock_mhz: float, memory_clock_mhz: float | None = None
    ) -> tuple[float, float]:
        """The seconds and joules of an iteration."""
        core, memory = sm_clock_mhz / self.sm_clock_mhz, 1.0
        if memory_clock_mhz and self.memory_clock_mhz:
            memory = memory_clock_mhz / self.memory_clock_mhz
        waiting = self.memory * memory**-_SHARPNESS + 1 - self.memory
        time = (self.compute * core**-_SHARPNESS + (1 - self.compute) * waiting) ** (1 / _SHARPNESS)
        voltage = max(1 - self.voltage_slope * (1 - max(core, self.knee)), 0.3)
        # Some of the switching follows the clock, and some the work that gets done.
        switching = math.sqrt(core / time) * voltage**2
        power = 1 - self.core_power * (1 - switching) - self.memory_power * (1 - memory)
        return self.seconds * time, self.seconds * time * self.watts * max(power, 0.05)

    @classmethod
    def from_features(
        cls,
        sm_clock_mhz: float,
        memory_clock_mhz: float | None,
        *,
        watts: float,
        idle_watts: float,
        sm_utilization_pct: float,
        memory_utilization_pct: float,
    ) -> "Curve":
        """A guess from what NVML shows of a job at these clocks."""
        busy = min(max(sm_utilization_pct / 100, 0.01), 1.0)
        # Memory is as good as saturated when it is in use for nine tenths of the time.
        starved = min(memory_utilization_pct / 100 / busy / 0.9, 0.95)
        compute = busy * (1 - starved)
        above_idle = min(max(1 - idle_watts / watts, 0.1), 0.9)
        return cls(
            sm_clock_mhz,
            memory_clock_mhz,
            watts=watts,
            compute=compute,
            memory=busy * starved / max(1 - compute, 0.01),
            core_power=0.1 + 0.7 * above_idle * (1 - 0.5 * starved),
            memory_power=0.1 + 0.3 * above_idle * starved,
        )

    @classmethod
    def fit(cls, runs: Iterable[Run]) -> "Curve":
        """The curve nearest to measured runs. Two or three, far apart, are enough."""
        runs = list(runs)
        numbers = [(r.sm_clock_mhz, r.seconds, r.joules, r.memory_clock_mhz or 1) for r in runs]
        if not all(0 < value < math.inf for row in numbers for value in row):
            raise UsageError("every run needs clocks, seconds and joules above zero")
        if len({(run.sm_clock_mhz, run.memory_clock_mhz) for run in runs}) < 2:
            raise UsageError("a curve needs runs at two different clocks or more")
        top = max(runs, key=lambda run: (run.memory_clock_mhz or 0, run.sm_clock_mhz))
        start = cls(top.sm_clock_mhz, top.memory_clock_mhz, top.seconds, top.joules / top.seconds)

        def misfit(of: Callable[[float, float], float]) -> Callable[[Curve], float]:
            def error(curve: Curve, run: Run) -> float:
                predicted = curve.predict(run.sm_clock_mhz, run.memory_clock_mhz)
                return math.log(of(*predicted) / of(run.seconds, run.joules)) / _RUN_ERROR

            return lambda curve: sum(error(curve, run) ** 2 for run in runs)

        timed = _descend(start, _TIME, misfit(lambda seconds, _: seconds))
        return _descend(timed, _POWER, misfit(lambda seconds, joules: joules / seconds))


def _descend(
    start: Curve, free: dict[str, tuple[float, float, float]], misfit: Callable[[Curve], float]
) -> Curve:
    """A pattern search. `seconds` and `watts` move as multiples of where they start."""
    units = {name: getattr(start, name) if name in ("seconds", "watts") else 1.0 for name in free}
    origin = {name: getattr(start, name) / units[name] for name in free}

    def curve(values: dict[str, float]) -> Curve:
        return replace(start, **{name: value * units[name] for name, value in values.items()})

    def loss(values: dict[str, float]) -> float:
        strayed = sum(((values[name] - origin[name]) / free[name][0]) ** 2 for name in free)
        return misfit(curve(values)) + strayed

    def moved(values: dict[str, float], moves: dict[str, float]) -> dict[str, float]:
        new = {n: min(max(values[n] + by, free[n][1]), free[n][2]) for n, by in moves.items()}
        return values | new

    best, least, stride = origin, loss(origin), 0.1
    while stride > 2e-4:
        before = best
        for name in free:
            for sign in (1, -1):
                if (found := loss(tried := moved(best, {name: sign * stride}))) < least:
                    best, least = tried, found
        if best is before:
            stride /= 2
            continue
        # Valleys run askew to the parameters, so go on in the direction of the whole round.
        onward = {name: best[name] - before[name] for name in free}
        while (found := loss(tried := moved(best, onward))) < least:
            best, least = tried, found
    return curve(best)
