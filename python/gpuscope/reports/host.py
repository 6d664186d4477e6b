"""Sections on the lines that stall the GPU, and on slow steps."""

import polars as pl

from gpuscope import Trace
from gpuscope._common.expressions import CALL_SITE, has_rows
from gpuscope.reports import text
from gpuscope.reports.section import Bars, Section, gpu_columns, with_share
from gpuscope.reports.time import TOP


def stalls(trace: Trace) -> Section:
    frame = with_share(trace.host_stalls(), "idle_ns").with_columns(call_site=CALL_SITE)
    columns = {**gpu_columns(frame), "idle_ns": "idle", "share": "share", "count": "gaps"}
    columns |= {"longest_ns": "longest", "kind": "kind", "call_site": "line", "inside": "inside"}
    note = (
        "The GPU's idle time in the steps, by what the host was doing. Samples make it an estimate."
    )
    if not has_rows(trace.host_samples):
        note = "PyTorch's profiler gives the line on which a function starts, and slows Python."
    return Section(
        "stalls",
        "Lines that stall the GPU",
        frame,
        columns,
        TOP,
        (note if frame.height else "The host never kept the GPU waiting.",),
        bars=Bars.counting("idle_ns", ("call_site", "kind"), "count", "gap"),
        flames=trace.idle_stacks(),
    )


def slow_steps(trace: Trace) -> Section:
    steps = trace.slow_steps().with_columns(call_site=CALL_SITE)
    excess_ns = pl.col("duration_ns") - pl.col("median_ns")
    more_work = pl.when(2 * pl.col("extra_gpu_ns") >= excess_ns).then(pl.lit("more GPU work"))
    groups = steps.group_by(
        "rank", "device", "call_site", cause=pl.coalesce("kind", more_work), maintain_order=True
    )
    frame = groups.agg(
        pl.first("iteration", "every", "median_ns"),
        count=pl.len(),
        mean_ns=pl.mean("duration_ns"),
        excess_ns=excess_ns.sum(),
        max_start_ns=pl.col("start_ns").get(pl.col("duration_ns").arg_max()),
        max_ns=pl.max("duration_ns"),
    ).sort("excess_ns", descending=True, maintain_order=True)
    columns = {**gpu_columns(frame), "count": "steps", "iteration": "first", "every": "every"}
    columns |= {"mean_ns": "mean", "median_ns": "usual", "cause": "cause", "call_site": "line"}
    notes = () if frame.height else ("No step is far slower than the median.",)
    bars = Bars("excess_ns", ("cause", "call_site"), lambda row: text.counted(row["count"], "step"))
    return Section(
        "slow_steps", "Steps far slower than the median", frame, columns, TOP, notes, bars=bars
    )
