"""The control loop: observe, predict, search, lock, and watch for drift."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from gpuscope._common.nvml import NvmlError
from gpuscope.tuning._curve import Curve, Run
from gpuscope.tuning._goal import Goal
from gpuscope.tuning._locks import MEMORY, SM, Gpu, Locks
from gpuscope.tuning._search import STRATEGIES, Probes
from gpuscope.tuning._watch import Observation, Timer, observe

# The search starts again when power or speed has moved this far in two windows running.
_DRIFT, _PACE_DRIFT = 0.18, 0.07
# The part of a window that is left to pass after a change of clock.
_SETTLE = 0.15
# Clocks below this part of the highest save nothing on any card that was measured.
_LOWEST = 0.35


@dataclass(frozen=True)
class Prediction:
    """Time and energy at a pair of clocks, as ratios to those at the highest."""

    sm_clock_mhz: int
    memory_clock_mhz: int | None
    time_ratio: float
    energy_ratio: float


@dataclass
class Report:
    """What a tuner saw and did. A figure that it could not get is `None`."""

    seconds: float = 0.0
    joules: float = 0.0
    period_s: float | None = None
    progress: str | None = None
    """What measured the job's speed: `steps`, `period` or `memory traffic`."""
    predictions: list[Prediction] = field(default_factory=list)
    recommended: Prediction | None = None
    """The best of the predictions."""
    applied: Prediction | None = None
    """The clocks that the last search chose, with their measured ratios."""
    probes: list[Run] = field(default_factory=list)
    """The last search's measurements, with the baseline's time as one second."""
    searches: int = 0
    notes: list[str] = field(default_factory=list)

    def advise(self, curve: Curve, clocks: dict[int | None, list[int]], goal: Goal) -> None:
        """Predict every pair of `clocks`, which has the SM clocks of each memory clock."""
        pairs = [(sm, memory) for memory, sms in clocks.items() for sm in sms]
        pairs.sort(key=lambda pair: (pair[1] or 0, pair[0]), reverse=True)
        top_s, top_j = curve.predict(*pairs[0])
        found = [(pair, *curve.predict(*pair)) for pair in pairs]
        self.predictions = [Prediction(*pair, s / top_s, j / top_j) for pair, s, j in found]
        allowed = [p for p in self.predictions if goal.allows(p.time_ratio, p.energy_ratio)]
        self.recommended = min(
            allowed,
            key=lambda p: goal.cost(p.time_ratio, p.energy_ratio),
            default=self.predictions[0],
        )


@dataclass(frozen=True)
class Settings:
    apply: bool
    goal: Goal
    strategy: str
    window_s: float
    curve: Curve | None


class _EndedError(Exception):
    """The job ended in the middle of a window."""


class _PausedError(Exception):
    """The job left the GPU idle in the middle of a search."""


class Controller:
    def __init__(
        self,
        gpus: Sequence[Gpu],
        locks: Locks,
        timer: Timer,
        latest_step: Callable[[], tuple[float, float] | None],
        settings: Settings,
        say: Callable[[str], None],
    ) -> None:
        self._gpus, self._locks, self._timer = gpus, locks, timer
        self._latest_step, self._settings, self._say = latest_step, settings, say
        self._applying = settings.apply
        self._idle_watts = math.inf
        # The busy window at the driver's own clocks that stands for the job.
        self._typical: Observation | None = None
        self._memory_clocks = gpus[0].memory_clocks()
        self._clocks: dict[int | None, list[int]] = {}
        for memory in self._memory_clocks:
            if sms := gpus[0].sm_clocks(memory):
                self._clocks[memory] = [sm for sm in sms if sm >= _LOWEST * sms[-1]]
        self.report = Report()

    def _note(self, message: str) -> None:
        if message not in self.report.notes:
            self.report.notes.append(message)
            self._say(message)

    def _observe(self, part: float = 1.0, *, own_clocks: bool = False) -> Observation:
        self._locks.check()
        seen = observe(self._gpus, self._timer, part * self._settings.window_s, self._latest_step)
        self.report.seconds += seen.seconds
        self.report.joules += seen.seconds * seen.watts
        self._idle_watts = min(self._idle_watts, seen.least_watts)
        if own_clocks and seen.busy and (seen.complete or self._typical is None):
            # Jobs start and end with lighter phases, so prefer the window that drew the most.
            self._typical = max(self._typical or seen, seen, key=lambda window: window.watts)
        if not seen.complete:
            raise _EndedError
        return seen

    def _predict(self, seen: Observation) -> None:
        self.report.period_s = seen.paces.get("steps") or seen.paces.get("period")
        if not self._clocks:
            self._note("the GPU lists no clocks to choose from")
            return
        curve = self._settings.curve
        if curve is None and seen.sm_utilization_pct is not None:
            memory = max(self._clocks, key=lambda clock: clock or 0)
            curve = Curve.from_features(
                seen.sm_clock_mhz or self._clocks[memory][-1],
                memory,
                watts=seen.watts,
                idle_watts=min(self._idle_watts, 0.4 * seen.watts),
                sm_utilization_pct=seen.sm_utilization_pct,
                memory_utilization_pct=seen.memory_utilization_pct or 0,
            )
        if curve is None:
            self._note("the GPU does not report its utilisation, so there is no prediction")
            return
        # A job at its power limit never reaches the highest clocks, so they are all one to it.
        reached = max(1.02 * curve.sm_clock_mhz, *(sms[0] for sms in self._clocks.values()))
        clocks = {memory: [c for c in sms if c <= reached] for memory, sms in self._clocks.items()}
        self.report.advise(curve, clocks, self._settings.goal)

    def _steady(self) -> Observation:
        """Wait for two busy windows in a row with about the same power."""
        last = None
        while True:
            seen = self._observe(own_clocks=True)
            if last and last.busy and seen.busy and abs(seen.watts / last.watts - 1) < _DRIFT / 2:
                # A measure of progress is of use only if it held still too.
                same = [k for k, v in seen.paces.items() if abs(last.paces.get(k, 0) / v - 1) < 0.1]
                return replace(seen, paces={kind: seen.paces[kind] for kind in same})
            last = seen

    def _probe(self, baseline: Observation, sm: int | None, memory: int | None, most: float) -> Run:
        """Measure at these clocks, which cannot slow the job by more than the factor `most`."""
        self._locks.set(MEMORY, memory)
        self._locks.set(SM, sm)
        self._observe(_SETTLE)
        seen = self._observe()
        if not seen.busy:
            raise _PausedError
        slowdown = most
        for kind in (kind for kind in baseline.paces if kind in seen.paces):
            ratio = seen.paces[kind] / baseline.paces[kind]
            # The period that is found may be a multiple of the one found before, or a part.
            ratios = [ratio * k for k in (1, 2, 1 / 2, 3, 1 / 3)] if kind == "period" else [ratio]
            if fitting := [r for r in ratios if kind == "steps" or 0.95 <= r <= 1.05 * most]:
                slowdown = fitting[0]
                break
        return Run(sm or 0, slowdown, slowdown * seen.watts, memory)

    def _search(self, baseline: Observation) -> None:
        goal, report = self._settings.goal, self.report
        memories = sorted(self._clocks, key=lambda clock: clock or 0)
        top_memory = memories[-1]
        top = self._clocks[top_memory][-1]
        runs: dict[int, Run] = {}

        def measure(sm: int) -> tuple[float, float]:
            run = Run(top, 1.0, baseline.watts)
            if sm != top:
                run = self._probe(baseline, sm, None, top / sm)
            runs[sm] = replace(run, memory_clock_mhz=top_memory)
            return run.seconds, run.joules

        start_mhz = report.recommended.sm_clock_mhz if report.recommended else None
        search = STRATEGIES[self._settings.strategy]
        sm = search(Probes(self._clocks[top_memory], measure, goal), start_mhz)
        if sm not in runs:
            measure(sm)
        report.probes = list(runs.values())
        best = runs[sm]
        if not goal.allows(best.seconds, best.joules / baseline.watts):
            best = runs[top]
        if lower := self._lower_memory(baseline, best, memories[-2] if memories[1:] else None):
            best = lower
        sm, memory = int(best.sm_clock_mhz), int(best.memory_clock_mhz or 0)
        self._locks.set(MEMORY, None if memory == top_memory else memory)
        self._locks.set(SM, None if sm == top else sm)
        energy = best.joules / baseline.watts
        report.applied = Prediction(sm, memory, best.seconds, energy)
        report.searches += 1
        self._say(f"chose {sm} MHz: {best.seconds - 1:+.1%} time, {energy - 1:+.1%} energy")

    def _lower_memory(self, baseline: Observation, best: Run, memory: int | None) -> Run | None:
        """The run at the next lower memory clock, if that is measured to be better."""
        goal, sm = self._settings.goal, int(best.sm_clock_mhz)
        hopes = [p for p in self.report.predictions if p.memory_clock_mhz == memory]
        if not memory or sm not in self._clocks[memory]:
            return None
        if not any(goal.allows(hope.time_ratio, hope.energy_ratio) for hope in hopes):
            return None
        try:
            run = self._probe(baseline, sm, memory, best.seconds * self._memory_clocks[-1] / memory)
        except NvmlError as error:
            self._note(f"the memory clock is left alone: {error}")
            return None
        self.report.probes.append(run)
        old, new = ((r.seconds, r.joules / baseline.watts) for r in (best, run))
        return run if goal.allows(*new) and goal.cost(*new) < 0.99 * goal.cost(*old) else None

    def _hold(self) -> None:
        """Return once the job has changed."""
        self._observe(_SETTLE)
        settled, strays = self._observe(), 0
        while strays < 2:
            seen = self._observe()
            paces = [seen.paces.get(kind, pace) / pace for kind, pace in settled.paces.items()]
            moved = abs(seen.watts / settled.watts - 1) > _DRIFT
            moved |= any(abs(pace - 1) > _PACE_DRIFT for pace in paces[:1])
            strays = strays + 1 if moved else 0
        self._say("the job has changed: searching again")

    def _tune(self, baseline: Observation) -> None:
        self._predict(baseline)
        self.report.progress = next(iter(baseline.paces), None)
        if not baseline.paces:
            self._note(
                "the job's speed cannot be measured, since it is aperiodic and moves little "
                "memory. Its clocks are left alone until it calls gpuscope.tuning.step()"
            )
            return
        if not self._clocks:
            return
        try:
            self._search(baseline)
            self._hold()
        except _PausedError:
            pass
        except NvmlError as error:
            self._applying = False
            self._note(f"cannot set clocks, so this is only advice ({error})")
        self._locks.set(SM, None)
        self._locks.set(MEMORY, None)
        self._observe(_SETTLE)

    def run(self) -> None:
        """Return when the timer says to stop, with the clocks restored."""
        try:
            while True:
                baseline = self._steady()
                if self._applying:
                    self._tune(baseline)
        except _EndedError:
            pass
        except NvmlError as error:
            self._note(f"tuning stopped: {error}")
        finally:
            self._locks.close()
        if self._typical is None:
            self._note("the GPU was never busy, so there is nothing to predict from")
        elif not self.report.applied:
            self._predict(self._typical)
            if self._applying and not self.report.notes:
                self._note("the job ended before the search did: a shorter --window is quicker")
