"""Finds how many iterations each of two runs amounts to, in iterations that are alike."""

from collections import Counter
from collections.abc import Mapping
from statistics import median

import polars as pl

from gpuscope._diff.run import Run

# Launch counts within this ratio are taken to be the same.
_ALIKE = 1.1
# Runs with neither loops nor marks differ in length if this many names were launched more often
# in one exact ratio, and this part of all launches in about that ratio.
_FEWEST_NAMES, _LEAST_PART = 3, 0.9

Counts = dict[str, float]


def _counts(run: Run, renamed: Mapping[str, str]) -> tuple[Counts, Counts]:
    """Each kernel's launches in all, and in an iteration if it runs in most."""
    found = run.launches().with_columns(pl.col("name").replace(renamed))
    totals, each = found.select("name", "total"), found.filter(pl.col("each") > 0.5).drop("total")
    return dict(totals.rows()), dict(each.rows())


def _ratios(above: Counts, below: Counts) -> list[float]:
    return [count / below[name] for name, count in above.items() if name in below]


def alike(ratio: float) -> bool:
    return 1 / _ALIKE < ratio < _ALIKE


def _of_power(before: Run, after: Run) -> tuple[float, float] | None:
    counts = [run.loop and run.loop.count for run in (before, after)]
    return (counts[0], counts[1]) if counts[0] and counts[1] else None


def _of_launches(before: Counts, after: Counts) -> tuple[float, float] | None:
    """Where the order repeats in no way, the rarest of the names that grew alike counts steps."""
    ratios = {key: after[key] / before[key] for key in sorted(before.keys() & after.keys())}
    grown = Counter(ratio for ratio in ratios.values() if ratio != 1)
    for usual, names in grown.most_common(1):
        exact = [key for key, ratio in ratios.items() if ratio == usual]
        longer = after if usual > 1 else before
        near = sum(
            longer[key] for key, ratio in ratios.items() if abs(ratio - usual) < abs(ratio - 1)
        )
        if names >= _FEWEST_NAMES and near >= _LEAST_PART * sum(map(longer.__getitem__, ratios)):
            rarest = min(exact, key=before.__getitem__)
            return before[rarest], after[rarest]
    return None


def lengths(before: Run, after: Run, renamed: Mapping[str, str]) -> tuple[float, float] | None:
    """The iterations of each. A detected loop may have missed the first, so launches count them."""
    if not (before.has_work and after.has_work):
        return _of_power(before, after)
    (totals_0, each_0), (totals_1, each_1) = _counts(before, renamed), _counts(after, {})
    in_both = each_0.keys() & totals_1.keys() and each_1.keys() & totals_0.keys()
    if in_both and each_0.keys().isdisjoint(each_1):
        # The job has two loops, and another is the larger in each run.
        return None
    if each_0 or each_1:
        found = _ratios(totals_0, each_0 or each_1), _ratios(totals_1, each_1 or each_0)
        return (median(found[0]), median(found[1])) if all(found) else None
    return _of_launches(totals_0, totals_1)


def periods(before: Run, after: Run, renamed: Mapping[str, str]) -> tuple[float, float]:
    """How many common iterations make one of each run's own.

    With no marks, a kernel that joins every tenth step makes the detected loop ten times as long.
    Then no kernel keeps its count, while a change within a step leaves some as they were.
    """
    if before.iterations == after.iterations:
        return 1, 1
    ratios = _ratios(_counts(after, {})[1], _counts(before, renamed)[1])
    if not ratios or any(map(alike, ratios)):
        return 1, 1
    return max(1, 1 / median(ratios)), max(1, median(ratios))
