"""Pairs the measures of two runs, and says of each pair whether it changed."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cache, cached_property

import polars as pl

from gpuscope._diff import ranges
from gpuscope._diff.estimates import (
    TOTAL,
    Estimate,
    Key,
    Measure,
    Noise,
    comparable,
    sampling_margin,
)
from gpuscope._diff.lengths import alike
from gpuscope._diff.ranking import Change
from gpuscope._diff.run import Run
from gpuscope._diff.sites import same_sites

_TOTAL_OF_UNIT = {"ns": "wall_ns", "bytes": "peak_bytes", "j": "energy_j"}
_WORK = ("kernel", "copy")
_ZERO = Estimate(0)

Pair = tuple[Key | None, Key | None]


@dataclass
class MeasuredRun:
    run: Run
    measures: dict[Key, Measure]
    period: float = 1
    """The common iterations in one of the run's own."""
    stems: pl.Series = field(default_factory=pl.Series)

    @property
    def length(self) -> float:
        """In common iterations, or 0."""
        return (self.run.iterations or 0) * self.period

    def count(self, key: Key) -> float:
        """The launches of a kernel or copy, or the runs of a range, in all."""
        counted = self.measures[key[0], key[1], "host_ns" if key[0] == "range" else "gpu_ns"]
        return counted.run.count or 1

    def estimate(self, key: Key | None, per: str) -> Estimate | None:
        if key is None or (found := self.measures.get(key)) is None:
            return None
        if per == "run":
            return found.run
        if per == "launch":
            return replace(found.run.times(1 / self.count(key)), count=self.count(key))
        each = found.iteration and found.iteration.times(1 / self.period)
        return replace(each, count=self.length) if each and key[0] == "run" else each

    def named(self, kind: str) -> dict[str, float]:
        return {key[1]: one.run.value for key, one in self.measures.items() if key[0] == kind}

    @cached_property
    def subjects(self) -> set[tuple[str, str]]:
        return {(kind, name) for kind, name, _ in self.measures}

    @cached_property
    def metrics(self) -> set[tuple[str, str]]:
        return {(kind, metric) for kind, _, metric in self.measures}


class Comparison:
    def __init__(
        self, before: MeasuredRun, after: MeasuredRun, basis: str, kernels: dict[str, str]
    ) -> None:
        """`basis` is what times and energies are of, where they are not of an iteration.

        `kernels` has the later name of each kernel that another tool spells otherwise.
        """
        self._sides, self._basis = (before, after), basis
        self._total = cache(self._run_total)
        sites = same_sites(before.named("call_site"), after.named("call_site"))
        self._later = {("kernel", old): new for old, new in kernels.items()}
        self._later |= {("call_site", old): new for old, new in sites.items()}
        self._kept = {
            (kind, name): self._later.get((kind, name), name)
            for kind, name in before.subjects
            if (kind, name) in self._later
            or (kind != "call_site" and (kind, name) in after.subjects)
        }
        self._present = ({*self._kept}, {(kind, new) for (kind, _), new in self._kept.items()})

    def changes(self) -> Iterator[Change]:
        for pair, per in self._pairs.items():
            if per != "launch" or next(filter(None, pair))[0] != "run":
                yield self._change(*pair, per)

    @cached_property
    def _pairs(self) -> dict[Pair, str]:
        """The same measure in each run, with what its estimates are of."""
        before, after = self._sides
        pairs: list[Pair] = []
        for old in before.measures:
            kind, name, metric = old
            new = (kind, self._kept[kind, name], metric) if (kind, name) in self._kept else None
            pairs.append((old, new if new in after.measures else None))
        paired = {new for _, new in pairs}
        pairs += [(None, new) for new in after.measures if new not in paired]
        return {pair: self._per(*pair) for pair in pairs}

    @cached_property
    def _growth(self) -> float | None:
        """How many times as long the later run is, if they differ in length."""
        before, after = self._sides
        ratio = after.length / before.length if before.length else 1
        return None if alike(ratio) else ratio

    def _per(self, old: Key | None, new: Key | None) -> str:
        found = [(side, key) for side, key in zip(self._sides, (old, new), strict=True) if key]
        kind, _, metric = found[0][1]
        if metric.endswith("bytes"):
            return "run"
        looped = [side.measures[key].looped for side, key in found]
        seen_in_loops = all(looped) and all(side.run.loop for side in self._sides)
        if old and new and self._growth and kind != "run" and not seen_in_loops:
            ratio = self._sides[1].count(new) / self._sides[0].count(old)
            if ratio == 1:
                # Start-up may be taken for part of the loop in a run of a few steps.
                return "run"
            if not any(looped) and 0.5 < math.log(ratio, self._growth) < 1.5:
                return "launch"
        return "iteration" if any(looped) else self._basis

    def _estimates(self, pair: Pair, per: str) -> list[Estimate | None]:
        before, after = self._sides[0].estimate(pair[0], per), self._sides[1].estimate(pair[1], per)
        return [*comparable(before, after)] if before and after else [before, after]

    @cached_property
    def _work(self) -> dict[Pair, str]:
        keys = {pair: next(filter(None, pair)) for pair in self._pairs}
        timed = (pair for pair, key in keys.items() if key[0] in _WORK and key[2] == "gpu_ns")
        return {pair: self._pairs[pair] for pair in timed}

    @cached_property
    def _start_up_ns(self) -> float:
        """How far an iteration is off, where a run with no loop shared its start-up among them."""
        shared = (
            sign * whole.value / side.length
            for pair, per in self._work.items()
            if self._growth and per != "iteration"
            for sign, side, whole in zip(
                (-1, 1), self._sides, self._estimates(pair, "run"), strict=True
            )
            if whole and not side.run.loop
        )
        return abs(sum(shared))

    @cached_property
    def _work_margins(self) -> dict[str, float]:
        """The sampling margin of the sum of all the work, for each basis."""
        margins: dict[str, float] = {}
        for pair, per in self._work.items():
            before, after = self._estimates(pair, per)
            margin = sampling_margin(before or _ZERO, after or _ZERO)
            margins[per] = math.hypot(margins.get(per, 0), margin)
        return margins

    def _total_margin(self, metric: str, per: str) -> float:
        """A run with no loop has no batches of its totals, so its work gives their error."""
        if all(side.run.loop for side in self._sides) or metric.endswith("bytes"):
            return 0
        idle = self._estimates((("run", TOTAL, "idle_ns"),) * 2, per) if self._start_up_ns else []
        margins = {"gpu_ns": self._work_margins.get(per, 0) + self._start_up_ns}
        margins["idle_ns"] = max((one.value for one in idle if one), default=0)
        if metric == "energy_j":
            watts = (self._total(metric, per) or 0) / (self._total("wall_ns", per) or math.inf)
            return watts * sum(margins.values())
        return margins.get(metric, sum(margins.values()))

    @cached_property
    def _unrecorded_ranges(self) -> list[set[str]]:
        before, after = self._sides
        return [
            ranges.unrecorded(one.run, other.run, one.stems)
            for one, other in ((before, after), (after, before))
        ]

    def _would_show(self, key: Key, side: int) -> bool:
        """Whether the other side, which lacks this measure, would have it if it were not zero."""
        kind, name, metric = key
        other = self._sides[1 - side]
        if kind == "run" or (kind, name) in self._present[side]:
            return kind == "range" and metric == "gpu_ns" and (kind, metric) in other.metrics
        if kind == "range" and name in self._unrecorded_ranges[side]:
            return False
        if kind == "kernel" and self._sides[side].run.work and not other.run.work:
            # Counters are read for only some kernels.
            return False
        if kind == "copy":
            return bool(other.run.work) and not self._copies_unknown
        return (kind, metric) in other.metrics

    @cached_property
    def _copies_unknown(self) -> bool:
        """A fix may remove every copy, but so may another way of recording."""
        before, after = self._sides
        copying = [("copy", "gpu_ns") in side.metrics for side in self._sides]
        return copying[0] != copying[1] and before.run.sources != after.run.sources

    def _comparable(self, row: Change) -> bool:
        # Copies count as busy time, and may begin or end a run.
        is_period = (row.metric, row.per) == ("wall_ns", "iteration")
        with_copies = row.metric.endswith("ns") and not is_period
        if row.kind == "run" and with_copies and self._copies_unknown:
            return False
        first, second = (side.run for side in self._sides)
        return not (first.distorts(row.kind, row.metric) or second.distorts(row.kind, row.metric))

    def _run_total(self, metric: str, per: str) -> float | None:
        found = (side.estimate(("run", TOTAL, metric), per) for side in self._sides)
        return next((one.value for one in found if one and one.value), None)

    @cached_property
    def _largest(self) -> dict[str, float]:
        """With no totals, the largest part stands for the whole."""
        every = [(one.run.value, key[2]) for s in self._sides for key, one in s.measures.items()]
        return {metric: value for value, metric in sorted(every)}

    def _change(self, old: Key | None, new: Key | None, per: str) -> Change:
        before, after = self._estimates((old, new), per)
        key = new or old
        assert key
        row = Change(*key, per, "unknown", None, None)
        if before:
            row.before, row.before_count = before.value, before.count
        if after:
            row.after, row.after_count = after.value, after.count
        if old and old[1] != key[1]:
            row.before_name = old[1]
        if not self._comparable(row):
            return row
        verdict = None
        if not (old and new):
            side = 1 if new else 0
            if not self._would_show(key, side):
                return row
            if key[:2] not in self._present[side]:
                verdict = "appeared" if new else "vanished"
        before, after = before or _ZERO, after or _ZERO
        change, whole = after.value - before.value, _TOTAL_OF_UNIT[row.metric.rpartition("_")[2]]
        # A launch weighs as much as all of its kind do in the run.
        of, launches = ("run", before.count or after.count or 1) if per == "launch" else (per, 1)
        total = self._total(whole, of) or self._largest.get(row.metric)
        # A long wait at the start must not make a kernel negligible.
        scale = (self._total("gpu_ns", of) if row.metric == "gpu_ns" else None) or total
        noise = (before.floor + after.floor) / 2 + sampling_margin(before, after)
        noise += Noise.negligible * (scale or 0) / launches
        if row.kind == "run":
            noise += self._total_margin(row.metric, per)
        elif row.kind == "range" and per == "iteration" and row.metric.endswith("ns"):
            noise += self._start_up_ns
        if verdict is None:
            verdict = "unchanged" if abs(change) <= noise else "worse" if change > 0 else "better"
        row.verdict, row.before, row.after = verdict, before.value, after.value
        row.change, row.noise = change, noise
        row.change_share = change / before.value if before.value else None
        row.run_share = change * launches / total if total else None
        return row
