"""Compares two runs. `docs/reference/diff.md` gives the method and its limits."""

import gc
import numbers
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Literal, get_args, get_type_hints

import polars as pl

from gpuscope._analysis.kernels.spellings import same_kernels
from gpuscope._common.concurrent import side_by_side
from gpuscope._diff import lengths, memory, ranges
from gpuscope._diff.comparison import Comparison, MeasuredRun
from gpuscope._diff.estimates import Noise
from gpuscope._diff.loops import find_loops
from gpuscope._diff.operators import operators
from gpuscope._diff.ranking import Change, ranked
from gpuscope._diff.run import Run
from gpuscope._diff.totals import totals
from gpuscope._io.files import StrPath
from gpuscope._io.load import load
from gpuscope._trace import Trace
from gpuscope.errors import MissingDataError, UsageError

NOISE = 0.03
BASES = ("run", "iteration", "launch")
# Runs of one length are compared by iteration only if their loops are nearly all that they did.
_NEARLY_ALL = 0.9
# Periods in the power within this ratio are no multiples of one another.
_SAME_PERIOD = 1.25
_SCHEMA = {
    name: pl.String() if str in (kind, *get_args(kind)) else pl.Float64()
    for name, kind in get_type_hints(Change).items()
}

Source = Trace | StrPath | Iterable[StrPath]


def diff(
    before: Source,
    after: Source,
    *,
    per: Literal["run", "iteration", "launch"] | None = None,
    noise: float = NOISE,
) -> pl.DataFrame:
    """What changed between two runs, the most important first. Give traces, or paths for `load`.

    There is a row for each `metric` of the run and of each kernel, copy, operator, module, range
    and call site. `before`, `after`, `change` and `noise` are in the unit that ends the metric's
    name. `verdict` is `worse`, `better`, `appeared`, `vanished`, `unchanged` (the change is within
    `noise`) or `unknown` (one run lacks the data). Causes come before the totals that they explain.

    Loops are compared `per` iteration, and other jobs per run, unless you choose. `launch`
    suits runs with no loop that differ in length. `noise` is the part by which a kernel's time
    may differ between two runs of the same job.
    """
    if per not in (None, *BASES):
        raise UsageError(f"per must be 'run', 'iteration' or 'launch', not {per!r}")
    if not (isinstance(noise, numbers.Real) and 0 <= float(noise) <= 1):
        raise UsageError(f"noise must be from 0 to 1, such as 0.05 for 5%, not {noise!r}")
    traces = [one if isinstance(one, Trace) else load(one) for one in (before, after)]
    with _no_gc():
        first, second = _runs(traces, Noise(float(noise)), per)
        changes = ranked(list(_changes(first, second, per)))
    if all(one.verdict == "unknown" for one in changes):
        labels = " and ".join(trace._handle.label for trace in traces)
        raise MissingDataError(
            f"{labels} have nothing to compare: both need kernels, ranges, memory or power "
            "readings. `gpuscope info` shows what each holds"
        )
    return pl.DataFrame(
        {name: [getattr(one, name) for one in changes] for name in _SCHEMA}, _SCHEMA
    )


@contextmanager
def _no_gc() -> Iterator[None]:
    """With many names, the collector would spend a third of the time on objects that all live."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _runs(traces: list[Trace], noise: Noise, per: str | None) -> list[Run]:
    times = side_by_side(*(trace.gpu_time for trace in traces))
    loops = [None, None] if per in ("run", "launch") else find_loops(traces, times)
    sides = zip(traces, times, loops, strict=True)
    return side_by_side(*(partial(Run, *each, noise) for each in sides))


def _by_iteration(before: Run, after: Run, counts: tuple[float, float]) -> bool:
    """Whether that is the better basis, where the user chose none."""
    loops = [run.loop for run in (before, after) if run.loop]
    if before.has_work and after.has_work:
        return counts[0] != counts[1] or sum(loop.share >= _NEARLY_ALL for loop in loops) == 2
    # A period in the power alone may be a multiple of the true one.
    short_ns, long_ns = sorted(loop.period_ns for loop in loops)
    return long_ns < _SAME_PERIOD * short_ns and not lengths.alike(counts[0] / counts[1])


def _align_iterations(
    before: Run, after: Run, per: str | None, renamed: dict[str, str]
) -> tuple[float, float]:
    """Give both runs their iterations, or neither. Returns each one's `MeasuredRun.period`."""
    if per in ("run", "launch"):
        return 1, 1
    found = lengths.lengths(before, after, renamed)
    if per == "iteration" and not found:
        loopless = next((run for run in (before, after) if not run.loop), before)
        raise MissingDataError(
            f"{loopless.trace._handle.label} shows no iterations. Record more of the loop, mark "
            "each with a range named `step`, or compare per run"
        )
    if not (found and (per or _by_iteration(before, after, found))):
        before.forget_loop()
        after.forget_loop()
        return 1, 1
    before.iterations, after.iterations = found
    return lengths.periods(before, after, renamed)


def _changes(before: Run, after: Run, per: str | None) -> Iterator[Change]:
    runs = (before, after)
    old, new = before.kernel_names(), after.kernel_names()
    renamed = same_kernels(old, new)
    if per in (None, "launch") and old and new and not (before.has_work and after.has_work):
        before.forget_loop()
        after.forget_loop()
        sides = (MeasuredRun(run, run.profiled()) for run in runs)
        return Comparison(next(sides), next(sides), "launch", renamed).changes()
    periods = _align_iterations(before, after, per, renamed)
    layer = memory.common_layer(before.trace, after.trace)
    side_by_side(lambda: before.ranges, lambda: after.ranges)
    stems = ranges.numbered(before, after)

    def side(run: Run, period: float) -> MeasuredRun:
        measures = totals(run, by_sensors=not (before.has_work or after.has_work))
        measures |= run.kernels_and_copies() | ranges.ranges(run, stems)
        if per != "launch":
            measures |= operators(run, after if run is before else before, measures)
        return MeasuredRun(run, measures | memory.memory(run.trace, layer), period, stems)

    first, second = side_by_side(
        *(partial(side, *each) for each in zip(runs, periods, strict=True))
    )
    return Comparison(first, second, "launch" if per == "launch" else "run", renamed).changes()
