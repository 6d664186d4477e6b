"""A continuous recording's whole run, cut into periods at the times when the job changed."""

import math
from contextlib import suppress
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import polars as pl

from gpuscope._common.expressions import ratio
from gpuscope.errors import MissingDataError

if TYPE_CHECKING:
    from gpuscope._trace import Trace

_INTEGERS = "rank start_ns end_ns first_step last_step max_ns peak_allocated_bytes window_count"
_SCHEMA = pl.Schema(
    dict.fromkeys(_INTEGERS.split(), pl.Int64())
    | dict.fromkeys(["step_ns", "mean_power_w", "mfu", "cause_ns"], pl.Float64())
    | dict.fromkeys(["change", "cause", "kernel"], pl.String())
)
# A change is at least this large, and this many times the usual wander of its figure.
_LEAST_CHANGE, _NOISE = math.log(1.1), 12
_MOST_CHANGES = 6
# It lasts for a fiftieth of the rows of `progress`, within these bounds.
_ROWS = (4, 60)
# A period is described by its last few windows.
_WINDOWS = 8
_POWER_BUCKETS = 4096
_STEP_NS = ratio(pl.sum("total_ns"), pl.sum("count"))


def loop_rows(trace: "Trace") -> pl.DataFrame:
    """The `progress` of the first rank that marks steps, from its first step to its last."""
    counts = trace.progress.group_by("rank").agg(has_steps=pl.sum("count") > 0).collect()
    if counts.is_empty():
        raise MissingDataError(
            f"{trace._handle.label} has no history. Record with `gpuscope record --continuous`."
        )
    rank, has_steps = counts.sort("has_steps", "rank", descending=[True, False]).row(0)
    rows = trace.select(rank=rank).progress.sort("start_ns").collect()
    is_marked = pl.col("count") > 0
    inside = (is_marked.cum_sum() > 0) & (is_marked.cum_sum(reverse=True) > 0)
    return rows.filter(inside) if has_steps else rows


def power(trace: "Trace") -> pl.DataFrame:
    """`time_ns`, and the mean over the GPUs of `mean_power_w`."""
    with suppress(MissingDataError):
        by_time = trace.power_timeline(_POWER_BUCKETS).group_by("time_ns")
        return by_time.agg(pl.mean("mean_power_w")).sort("time_ns")
    return pl.DataFrame(schema={"time_ns": pl.Int64, "mean_power_w": pl.Float64})


def _edges(rows: pl.DataFrame, value: pl.Expr, reach: int) -> list[int]:
    """The row of each lasting jump, the largest first. Spikes and steady growth are none."""
    known = rows.with_row_index().with_columns(value=value).filter(pl.col("value") > 0)
    smooth = pl.col("value").log().rolling_median(2 * reach + 1, min_samples=reach, center=True)
    mean = smooth.rolling_mean(reach)
    jumps = known.select("index", size=(mean.shift(1 - reach) - mean.shift(1)).abs())
    jumps = jumps.with_row_index("place").drop_nulls()
    least = max(_LEAST_CHANGE, _NOISE * (jumps["size"].quantile(0.25) or 0))
    jumps, found = jumps.filter(pl.col("size") > least), list[int]()
    while jumps.height and len(found) < _MOST_CHANGES:
        place, index, _ = jumps.row(jumps["size"].arg_max() or 0)
        found.append(index)
        jumps = jumps.filter((pl.col("place").cast(pl.Int64) - place).abs() > reach)
    return found


def _changes(rows: pl.DataFrame) -> dict[int, str]:
    reach, found = min(max(rows.height // 50, _ROWS[0]), _ROWS[1]), dict[int, str]()
    step_ns = ratio(pl.col("total_ns"), pl.col("count"))
    # Where steps outlast rows, only a step's last row has a figure.
    peak = pl.max("peak_allocated_bytes").over(pl.col("step") - pl.col("count"))
    is_step = pl.col("count") > 0
    memory = pl.when(is_step).then(peak) if rows["count"].sum() else pl.col("peak_allocated_bytes")
    figures = {"step time": (step_ns, _STEP_NS), "memory": (memory, pl.max("peak_allocated_bytes"))}
    for name, (value, _) in figures.items():
        for index in _edges(rows, value, reach):
            if len(found) < _MOST_CHANGES and all(abs(index - other) > reach for other in found):
                found[index] = name

    def size(index: int) -> float:
        edges = [0, *sorted(found), rows.height]
        around = pairwise(edges[edges.index(index) - 1 :][:3])
        before, after = (rows[a:b].select(figures[found[index]][1]).item() for a, b in around)
        return abs(math.log(after / before)) if before and after else 0

    # A jump that is soon undone by degrees leaves two periods that are alike.
    while found and size(least := min(found, key=size)) < _LEAST_CHANGE:
        del found[least]
    return found


def _traced(windows: "Trace") -> tuple[dict[str, Any], dict[str, float], dict[str, float]]:
    """The main kind of step in some windows, and its time by part and by kernel."""
    steps = windows.step_summary().sort(pl.col("count") * pl.col("mean_ns")).tail(1)
    if steps.is_empty():
        return {}, {}, {}
    own = windows.step_breakdown().join(steps, ["device", "phase"], "semi", nulls_equal=True)
    parts = {
        name if kind == "gpu" else f"waiting ({name})": time_ns
        for kind, name, time_ns in own["kind", "name", "time_ns"].rows()
        if name != "unknown"
    }
    count = windows.iterations().join(steps, "device", "semi", nulls_equal=True).height
    kernels = windows.kernel_summary().select("name", pl.col("total_ns") / count)
    return steps.row(0, named=True), parts, dict(kernels.rows())


def _most_changed(
    before: dict[str, float], after: dict[str, float], by_ns: float
) -> tuple[Any, Any]:
    """The name and the change of the part that explains at least a third of a change."""
    changes = {name: after.get(name, 0) - before.get(name, 0) for name in sorted(before | after)}
    name = max(changes, key=lambda name: changes[name] * by_ns, default="")
    is_cause = before and after and by_ns and changes[name] / by_ns >= 1 / 3
    return (name, changes[name]) if is_cause else (None, None)


def periods(trace: "Trace") -> pl.DataFrame:
    rows = loop_rows(trace)
    changes, watts, own = _changes(rows), power(trace), trace.select(rank=rows["rank"][0])
    coverage, found = own.coverage.collect(), list[dict[str, Any]]()
    # A window that slow steps opened may lie in the row in which they began.
    opens_ns = {index: rows["start_ns"][index - 1] for index in changes}
    earlier: tuple[dict[str, float], dict[str, float]] = {}, {}
    for first, last in pairwise([0, *sorted(changes), rows.height]):
        row = rows[first:last].select(
            pl.first("rank", "start_ns"),
            pl.last("end_ns"),
            pl.max("max_ns"),
            first_step=pl.when(pl.sum("count") > 0).then(pl.last("step") - pl.sum("count") + 1),
            last_step=pl.when(pl.sum("count") > 0).then(pl.last("step")),
            step_ns=_STEP_NS,
        ).row(0, named=True)  # fmt: skip
        start_ns, end_ns = row["start_ns"], row["end_ns"]
        peaks = trace.progress.filter(pl.col("start_ns").is_between(start_ns, end_ns, "left"))
        row |= peaks.select(pl.max("peak_allocated_bytes")).collect().row(0, named=True)
        inside = watts.filter(pl.col("time_ns").is_between(start_ns, end_ns))
        opened = pl.col("start_ns").is_between(opens_ns.get(first, 0), opens_ns.get(last, end_ns))
        windows = coverage.filter(opened)
        row |= {"mean_power_w": inside["mean_power_w"].mean(), "window_count": windows.height}
        step, parts, kernels = dict[str, Any](), dict[str, float](), dict[str, float]()
        if windows.height:
            from_ns, to_ns = windows["start_ns"].tail(_WINDOWS)[0], windows["end_ns"][-1]
            step, parts, kernels = _traced(own.select(start_ns=from_ns, end_ns=to_ns + 1))
        if step.get("mfu") is not None:
            row["mfu"] = step["mfu"] * step["mean_ns"] / (row["step_ns"] or step["mean_ns"])
        row["change"] = changes.get(first)
        if row["change"] == "step time":
            by_ns = row["step_ns"] - found[-1]["step_ns"]
            row["cause"], row["cause_ns"] = _most_changed(earlier[0], parts, by_ns)
            if row["cause"] and not row["cause"].startswith("waiting"):
                row["kernel"], _ = _most_changed(earlier[1], kernels, by_ns)
        found.append(row)
        earlier = parts, kernels
    return pl.DataFrame(found, _SCHEMA)
