"""The GPU time of each operator and module, which pair even where the kernels differ."""

import math
from collections.abc import Iterator, Sequence

import polars as pl

from gpuscope._analysis.operators import launches
from gpuscope._diff.estimates import Estimate, Key, Measure
from gpuscope._diff.run import Run

_FOLDED = pl.col("folded")


def _sum(parts: Sequence[Estimate], *, same_batches: bool) -> Estimate:
    value, floor = sum(one.value for one in parts), sum(one.floor for one in parts)
    columns = zip(*(one.parts for one in parts), strict=True) if same_batches else ()
    error, count = math.hypot(*(one.error for one in parts)), sum(one.count or 0 for one in parts)
    return Estimate(
        value, floor, error, count, parts[0].sizes if same_batches else (), [*map(sum, columns)]
    )


def _measures(
    run: Run, work: dict[Key, Measure], kind: str, owned: pl.DataFrame, every: pl.DataFrame
) -> Iterator[tuple[Key, Measure]]:
    """Each owner has its part of each kernel's estimates, and so of their noise."""
    time = pl.col("gpu_ns").cast(pl.Float64)
    times = time.sum().alias("run"), time.filter("steady").sum().alias("steady")
    parts = owned.drop_nulls("owner").group_by("owner", "is_kernel", "kernel").agg(times)
    wholes = every.group_by("is_kernel", "kernel").agg(times)
    shares = parts.join(wholes, ["is_kernel", "kernel"]).select(
        "owner",
        "is_kernel",
        "kernel",
        *((pl.col(x) / pl.col(f"{x}_right")).fill_nan(0) for x in ("run", "steady")),
    )
    found: dict[str, list[tuple[Measure, float, float]]] = {}
    for owner, is_kernel, name, of_run, of_steps in shares.sort("owner", "kernel").iter_rows():
        if one := work.get(("kernel" if is_kernel else "copy", name, "gpu_ns")):
            found.setdefault(owner, []).append((one, of_run, of_steps))
    for owner, own in found.items():
        whole = _sum([one.run.times(share) for one, share, _ in own], same_batches=False)
        each = [one.iteration.times(share) for one, _, share in own if one.iteration]
        looped = any(one.looped and share for one, _, share in own)
        iteration = _sum(each, same_batches=run.loop is not None) if each else None
        yield (kind, owner, "gpu_ns"), Measure(whole, iteration, looped)


def operators(run: Run, other: Run, work: dict[Key, Measure]) -> dict[Key, Measure]:
    """Those that both runs recorded. `work` has the measures of this run's kernels and copies."""
    both = own, _ = launches(run.trace._handle), launches(other.trace._handle)
    found: dict[Key, Measure] = {}
    owner = pl.col("name")
    if all(frame["folded"].count() for frame in both):
        owner = pl.concat_str(owner, _FOLDED, separator=" in ").fill_null(owner)
        path = _FOLDED.str.split(".")
        outwards = own.with_columns(depth=pl.int_ranges(1, path.list.len() + 1)).explode("depth")
        owned = outwards.with_columns(owner=path.list.head(pl.col("depth")).list.join("."))
        found.update(_measures(run, work, "module", owned.filter(_FOLDED.is_not_null()), own))
    if all(frame["name"].count() for frame in both):
        found.update(_measures(run, work, "operator", own.with_columns(owner=owner), own))
    return found
