"""Sections on why the GPU was idle, and on how well each kernel uses it."""

import polars as pl

from gpuscope import Trace
from gpuscope.reports.section import Bars, Section, gpu_columns
from gpuscope.reports.time import TOP, if_empty

_NO_COUNTERS = (
    "There are no counters here. Record with `gpuscope record --counters`, or add a file from "
    "Nsight Compute."
)
_CAUSES = {
    "host": "the host was doing something else",
    "sync": "the host had waited for the GPU",
    "copy": "a copy held up the host, or was slow to start",
    "launch": "short gaps between launches, or a slow launch call",
    "other_gpu": "its queued work waited for another GPU",
    "profiler": "gpuscope was reading counters",
    "unknown": "its call is not in the trace, or was made long before",
}
# What a reader of Nsight Compute looks at first, by its names on the details and the raw page.
_HEADLINES = [
    "Duration",
    "gpu__time_duration.sum",
    "Compute (SM) Throughput",
    "sm__throughput.avg.pct_of_peak_sustained_elapsed",
    "DRAM Throughput",
    "gpu__dram_throughput.avg.pct_of_peak_sustained_elapsed",
    "Achieved Occupancy",
    "sm__warps_active.avg.pct_of_peak_sustained_active",
    "Waves Per SM",
    "launch__waves_per_multiprocessor",
]


def idle(trace: Trace) -> Section:
    part = pl.col("idle_ns") / pl.sum("idle_ns").over("rank", "device")
    frame = trace.idle_causes().with_columns(share=part)
    columns = {**gpu_columns(frame), "cause": "cause", "idle_ns": "idle", "share": "share"}
    columns |= {"gap_count": "gaps", "max_ns": "longest", "call": "call"}
    meanings = " ".join(
        f"{key}: {words}." for key, words in _CAUSES.items() if key in frame["cause"]
    )
    bars = Bars.counting("idle_ns", ("cause", "call"), "gap_count", "gap")
    notes = (meanings or "No GPU was idle between two kernels or copies.",)
    return Section("idle", "Why the GPU was idle", frame, columns, TOP, notes, bars=bars)


def launch_delays(trace: Trace) -> Section:
    frame = trace.launch_delays()
    columns = {"count": "count", "mean_call_ns": "call", "mean_ns": "mean delay"}
    columns |= {"min_ns": "min", "max_ns": "max", "name": "kernel"}
    note = "A long delay means that the host runs ahead of the GPU, which is healthy."
    notes = if_empty(frame, "kernels with their launch calls") or (note,)
    return Section("launch_delays", "Launch delays", frame, columns, TOP, notes)


def occupancy(trace: Trace) -> Section:
    def sides(of: str, size: str) -> pl.Expr:
        joined = pl.concat_str(f"{of}_x", f"{of}_y", f"{of}_z", separator="×", ignore_nulls=True)
        joined = joined.str.replace("(×1)+$", "").replace("", None)
        return pl.coalesce(joined, pl.col(size).cast(pl.String)).alias(of)

    frame = trace.occupancy().with_columns(sides("grid", "blocks"), sides("block", "threads"))
    columns = {"total_ns": "total", "occupancy_pct": "occ.", "waves": "waves"}
    columns |= {"achieved_occupancy_pct": "achieved", "limiter": "limiter", "grid": "grid"}
    columns |= {"block": "block", "registers": "regs", "shared_memory_bytes": "shared"}
    columns |= {"name": "kernel"}
    notes, bars = if_empty(frame, "kernels"), Bars.counting("total_ns", ("name",), "count", "run")
    if frame["occupancy_pct"].has_nulls():
        notes = ("Occupancy needs a launch's registers and shared memory, on Volta or later.",)
    return Section("occupancy", "Occupancy", frame, columns, TOP, notes, bars=bars)


def roofline(trace: Trace, roofs: str | None = None) -> Section:
    frame = trace.roofline(roofs)
    columns = {"mean_ns": "mean", "bound": "bound", "bandwidth_share": "of DRAM roof"}
    columns |= {"compute_share": "of FLOP roof", "flops_per_byte": "FLOP/B"}
    columns |= {"dram_bytes_per_s": "DRAM", "flops_per_s": "FLOPs", "precision": "in"}
    note = "The roofs are the data sheet's. --roofs takes those that `gpuscope bench` measured."
    if frame["measured_roofs"].any():
        note = f"The roofs are those measured in {roofs}."
    notes = (_NO_COUNTERS if frame.is_empty() else note,)
    return Section("roofline", "Roofline", frame, columns | {"name": "kernel"}, TOP, notes)


def counters(trace: Trace) -> Section:
    """The mean of each metric over each kernel's launches, the headline metrics first."""
    numbers = trace.counters.drop_nulls("value")
    groups = numbers.group_by("name", "section", "metric", "unit", maintain_order=True)
    frame = groups.agg(launches=pl.len(), mean=pl.mean("value"))
    frame = frame.sort(~pl.col("metric").is_in(_HEADLINES), maintain_order=True)
    columns = {"mean": "mean", "unit": "unit", "metric": "metric", "launches": "launches"}
    found = frame.collect()
    notes = (_NO_COUNTERS,) * found.is_empty()
    return Section("counters", "Counters", found, columns | {"name": "kernel"}, TOP, notes)
