"""Settles how many iterations each of two runs amounts to, in iterations that are alike."""

from collections.abc import Mapping
from statistics import median

import polars as pl

from gpuscope._diff.figures import Key
from gpuscope._diff.run import Run
from gpuscope._ranks import STEP_NAMES

# Launch counts within this ratio are taken to be the same.
_ALIKE = 1.1
# Runs with neither loops nor marks differ in length if this many names, and this part of them,
# were launched more often in one exact ratio.
_FEWEST_NAMES, _LEAST_PART = 3, 0.9

Counts = dict[Key, float]


def _counts(run: Run, renamed: Mapping[Key, Key]) -> tuple[Counts, Counts]:
    """Each kernel's launches in all, and in an iteration if it runs in most."""
    kernels = {renamed.get(key, key): one for key, one in run.work.items() if key[0] == "kernel"}
    each = {key: one.iteration.count or 0 for key, one in kernels.items() if one.iteration}
    totals = {key: one.run.count or 0 for key, one in kernels.items()}
    return totals, {key: count for key, count in each.items() if count > 0.5}


def _ratios(above: Counts, below: Counts) -> list[float]:
    return [above[key] / below[key] for key in above.keys() & below.keys()]


def _marked_steps(run: Run) -> float | None:
    """The steps that a rank marked, as PyTorch's profiler does. Two are too few to show a loop."""
    steps = run.ranges.filter(pl.col("name").str.contains(STEP_NAMES))
    stems = steps.group_by(pl.col("name").str.replace(r"\d+$", "")).agg(pl.sum("count"))
    return max(stems["count"], default=0) / max(run.gpu_time["rank"].n_unique(), 1) or None


def lengths(before: Run, after: Run, renamed: Mapping[Key, Key]) -> tuple[float, float] | None:
    """The iterations of each. A detected loop may have missed the first, so launches count them."""
    if not (before.work and after.work):
        counts = [run.loop and run.loop.count for run in (before, after)]
        return (counts[0], counts[1]) if counts[0] and counts[1] else None
    (totals_0, each_0), (totals_1, each_1) = _counts(before, renamed), _counts(after, {})
    if each_0 or each_1:
        found = _ratios(totals_0, each_0 or each_1), _ratios(totals_1, each_1 or each_0)
        return (median(found[0]), median(found[1])) if all(found) else None
    if (first := _marked_steps(before)) and (second := _marked_steps(after)):
        return first, second
    ratios = _ratios(totals_1, totals_0)
    usual = median(ratios or [1])
    if usual != 1 and ratios.count(usual) >= max(_FEWEST_NAMES, _LEAST_PART * len(ratios)):
        return max(1, 1 / usual), max(1, usual)
    return None


def periods(before: Run, after: Run, renamed: Mapping[Key, Key]) -> tuple[float, float]:
    """How many common iterations make one of each run's own.

    A kernel that joins every tenth step makes the detected loop ten times as long. Then no kernel
    keeps its count, while a change within a step leaves some as they were.
    """
    ratios = _ratios(_counts(after, {})[1], _counts(before, renamed)[1])
    same_length = before.iterations == after.iterations
    if same_length or not ratios or any(1 / _ALIKE < ratio < _ALIKE for ratio in ratios):
        return 1, 1
    return max(1, 1 / median(ratios)), max(1, median(ratios))
