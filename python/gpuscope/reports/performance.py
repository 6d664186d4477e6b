"""Sections on why the GPU was idle, and on how well each kernel uses it."""

import polars as pl

from gpuscope import Trace
from gpuscope.reports.memory.run import whose
from gpuscope.reports.section import Section
from gpuscope.reports.time import HOW_TO_RECORD

NO_COUNTERS = (
    "There are no counters here. Record with `gpuscope record --counters`, or add a file from "
    "Nsight Compute."
)
_CAUSES = {
    "host": "the host was doing something else",
    "sync": "the host had waited for the GPU",
    "copy": "a copy held up the host, or was slow to start",
    "launch": "short gaps between launches, or a slow launch call",
    "profiler": "gpuscope was reading counters",
    "unknown": "its call is not in the trace, or was made long before",
}


def idle(trace: Trace, top: int) -> Section:
    part = pl.col("idle_ns") / pl.sum("idle_ns").over("rank", "device")
    frame = trace.idle_causes().with_columns(share=part)
    columns = {**whose(frame), "cause": "cause", "idle_ns": "idle", "share": "share"}
    columns |= {"gap_count": "gaps", "max_ns": "longest", "call": "call"}
    meanings = " ".join(
        f"{key}: {words}." for key, words in _CAUSES.items() if key in frame["cause"]
    )
    notes = (meanings or "No GPU was idle between two kernels or copies.",)
    return Section("idle", "Why the GPU was idle", frame, columns, top, notes)


def launch_delays(trace: Trace, top: int) -> Section:
    frame = trace.launch_delays()
    columns = {"count": "count", "mean_call_ns": "call", "mean_ns": "mean delay"}
    columns |= {"min_ns": "min", "max_ns": "max", "name": "kernel"}
    note = "A long delay means that the host runs ahead of the GPU, which is healthy."
    if frame.is_empty():
        note = f"There are no kernels with their launch calls here. {HOW_TO_RECORD}"
    return Section("launch_delays", "Launch delays", frame, columns, top, (note,))


def occupancy(trace: Trace, top: int) -> Section:
    def sides(of: str, size: str) -> pl.Expr:
        joined = pl.concat_str(f"{of}_x", f"{of}_y", f"{of}_z", separator="×", ignore_nulls=True)
        joined = joined.str.replace("(×1)+$", "").replace("", None)
        return pl.coalesce(joined, pl.col(size).cast(pl.String)).alias(of)

    frame = trace.occupancy().with_columns(sides("grid", "blocks"), sides("block", "threads"))
    columns = {"total_ns": "total", "occupancy_pct": "occupancy", "waves": "waves"}
    columns |= {"achieved_occupancy_pct": "achieved", "limiter": "limiter", "grid": "grid"}
    columns |= {"block": "block", "registers": "regs", "shared_memory_bytes": "shared"}
    notes: tuple[str, ...] = ()
    if frame.is_empty():
        notes = (f"There are no kernels here. {HOW_TO_RECORD}",)
    elif frame["occupancy_pct"].has_nulls():
        notes = ("Occupancy needs a launch's registers and shared memory, on Volta or later.",)
    return Section("occupancy", "Occupancy", frame, columns | {"name": "kernel"}, top, notes)


def roofline(trace: Trace, top: int, roofs: str | None = None) -> Section:
    frame = trace.roofline(roofs)
    columns = {"mean_ns": "mean", "bound": "bound", "bandwidth_share": "of DRAM roof"}
    columns |= {"compute_share": "of FLOP roof", "flops_per_byte": "FLOP/B"}
    columns |= {"dram_bytes_per_s": "DRAM", "flops_per_s": "FLOPs", "precision": "in"}
    note = "The roofs are the data sheet's. --roofs takes those that `gpuscope bench` measured."
    if frame["measured_roofs"].any():
        note = f"The roofs are those measured in {roofs}."
    notes = (NO_COUNTERS if frame.is_empty() else note,)
    return Section("roofline", "Roofline", frame, columns | {"name": "kernel"}, top, notes)
