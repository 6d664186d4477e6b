"""Puts causes before what follows from them."""

from collections.abc import Iterable
from dataclasses import dataclass

_CAUSES = ("kernel", "copy", "call_site")
# A change follows from others if they amount to this much of it.
_EXPLAINED_SHARE = 0.5


@dataclass(slots=True, eq=False)
class Change:
    """A row of the result. `docs/reference/diff.md` describes the columns."""

    kind: str
    name: str
    metric: str
    per: str
    verdict: str
    before: float | None
    after: float | None
    change: float | None = None
    change_share: float | None = None
    noise: float | None = None
    run_share: float | None = None
    before_count: float | None = None
    after_count: float | None = None
    before_name: str | None = None

    @property
    def significant(self) -> bool:
        return self.verdict not in ("unchanged", "unknown")

    @property
    def weight(self) -> float:
        return abs(self.run_share or 0)


def _explained(changes: list[Change]) -> Iterable[Change]:
    """Of changes that all go one way."""

    def total(metric: str, kinds: Iterable[str]) -> float:
        return sum(one.weight for one in changes if one.metric == metric and one.kind in kinds)

    work, wall = total("gpu_ns", _CAUSES), total("wall_ns", ["run"])
    slower = {(one.kind, one.name): one.change_share for one in changes if one.metric == "gpu_ns"}
    covered = {"ns": work, "bytes": total("peak_bytes", _CAUSES), "j": max(work, wall)}
    # A range holds the smaller ones inside it, and the run holds them all.
    for one in sorted(changes, key=lambda one: (one.kind == "run", one.before or one.after)):
        unit = one.metric.rpartition("_")[2]
        if unit == "j" and (one.kind, one.name) in slower and one.kind != "run":
            time, energy = slower[one.kind, one.name], one.change_share
            follows = time is None or energy is None or abs(time) >= _EXPLAINED_SHARE * abs(energy)
        elif one.kind in _CAUSES:
            follows = False
        elif one.kind in ("operator", "module"):
            # They are sums of kernels.
            follows = True
        elif one.metric == "host_ns" and not wall:
            # The GPU hid it.
            follows = True
        else:
            follows = covered[unit] >= _EXPLAINED_SHARE * one.weight
        if follows:
            yield one
        else:
            covered[unit] = max(covered[unit], one.weight)


def ranked(changes: list[Change]) -> list[Change]:
    significant = [one for one in changes if one.significant]
    up = [one for one in significant if (one.change or 0) > 0]
    down = [one for one in significant if (one.change or 0) <= 0]
    explained = {*_explained(up), *_explained(down)}

    def order(one: Change) -> tuple[int, float, str, str, str]:
        if one.significant:
            tier, weight = int(one in explained), one.weight
        elif one.change is not None:
            tier, weight = 2, abs(one.change) / (one.noise or 1)
        else:
            tier, weight = 3, 0
        return tier, -weight, one.kind, one.name, one.metric

    return sorted(changes, key=order)
