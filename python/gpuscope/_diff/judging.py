"""Pairs the measures of two runs, and says of each pair whether it changed."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

import polars as pl

from gpuscope._diff import ranges
from gpuscope._diff.figures import TOTAL, Figure, Key, Measure, Noise, noise_of_change
from gpuscope._diff.ranking import Change
from gpuscope._diff.run import Run
from gpuscope._diff.sites import same_sites
from gpuscope._kernels.spellings import same_kernels

_WHOLES = {"ns": "wall_ns", "bytes": "peak_bytes", "j": "energy_j"}


@dataclass
class Side:
    run: Run
    measures: dict[Key, Measure]
    period: float = 1
    """The common iterations in one of the run's own."""
    stems: pl.Series = field(default_factory=pl.Series)

    def figure(self, key: Key | None, per: str) -> Figure | None:
        if (found := self.measures.get(key) if key else None) is None:
            return None
        if per != "iteration":
            return found.run
        each = found.iteration and found.iteration.times(1 / self.period)
        if each and key and key[0] == "run":
            return replace(each, count=(self.run.iterations or 0) * self.period)
        return each

    def named(self, kind: str) -> dict[str, float]:
        return {key[1]: one.run.value for key, one in self.measures.items() if key[0] == kind}

    @cached_property
    def subjects(self) -> set[tuple[str, str]]:
        return {(kind, name) for kind, name, _ in self.measures}

    @cached_property
    def metrics(self) -> set[tuple[str, str]]:
        return {(kind, metric) for kind, _, metric in self.measures}


class Judge:
    def __init__(self, before: Side, after: Side, whole: str) -> None:
        """`whole` is what a figure is of, where it is not of an iteration."""
        self._sides, self._whole = (before, after), whole
        kernels = same_kernels(before.named("kernel"), after.named("kernel"))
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
        before, after = self._sides
        paired = set()
        for old in before.measures:
            kind, name, metric = old
            new = (kind, self._kept[kind, name], metric) if (kind, name) in self._kept else None
            paired.add(new)
            yield self._change(old, new if new in after.measures else None)
        yield from (self._change(None, new) for new in after.measures if new not in paired)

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
        with_copies = row.metric.endswith("ns") and (row.metric, row.per) != (
            "wall_ns",
            "iteration",
        )
        if row.kind == "run" and with_copies and self._copies_unknown:
            return False
        return not any(side.run.distorts(row.kind, row.metric) for side in self._sides)

    def _total(self, metric: str, per: str) -> float | None:
        found = (side.figure(("run", TOTAL, metric), per) for side in self._sides)
        return next((one.value for one in found if one and one.value), None)

    @cached_property
    def _largest(self) -> dict[str, float]:
        """With no totals, the largest part stands for the whole."""
        every = [(one.run.value, key[2]) for s in self._sides for key, one in s.measures.items()]
        return {metric: value for value, metric in sorted(every)}

    def _change(self, old: Key | None, new: Key | None) -> Change:
        keys = (old, new)
        found = [side.measures[key] for side, key in zip(self._sides, keys, strict=True) if key]
        per = "iteration" if any(one.looped for one in found) else self._whole
        before, after = (s.figure(key, per) for s, key in zip(self._sides, keys, strict=True))
        key = new or old
        assert key
        values = [one.value if one else None for one in (before, after)]
        counts = [one.count if one else None for one in (before, after)]
        row = Change(*key, per, "unknown", values[0], values[1])
        row = replace(row, before_count=counts[0], after_count=counts[1])
        if old and old[1] != key[1]:
            row = replace(row, before_name=old[1])
        if not self._comparable(row):
            return row
        verdict = None
        if not (old and new):
            side = 1 if new else 0
            if not self._would_show(key, side):
                return row
            if key[:2] not in self._present[side]:
                verdict = "appeared" if new else "vanished"
        before, after = before or Figure(0), after or Figure(0)
        change, whole = after.value - before.value, _WHOLES[row.metric.rpartition("_")[2]]
        total = self._total(whole, per) or self._largest.get(row.metric)
        # A long wait at the start makes no kernel a trifle.
        scale = (self._total("gpu_ns", per) if row.metric == "gpu_ns" else None) or total
        noise = noise_of_change(before, after) + Noise.trifle * (scale or 0)
        if verdict is None:
            verdict = "unchanged" if abs(change) <= noise else "worse" if change > 0 else "better"
        return replace(
            row,
            verdict=verdict,
            before=before.value,
            after=after.value,
            change=change,
            change_share=change / before.value if before.value else None,
            noise=noise,
            run_share=change / total if total else None,
        )
