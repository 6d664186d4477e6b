"""A hang in a recording that names no communicators, from each rank's count of NCCL's ranges."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import polars as pl

from gpuscope._analysis.hangs.recording import QUIET_NS, absent_ranks
from gpuscope._common.units import duration, ranks_text

if TYPE_CHECKING:
    from gpuscope._trace import Trace

_NCCL_CALL = r"^(NCCL:)?nccl(AllReduce|AllGather|ReduceScatter|AlltoAll|Broadcast|Bcast|Reduce)$"


def explain(trace: "Trace") -> Iterator[tuple[object, ...]]:
    """The ranks that left no file, or else those that called NCCL least, if the others stand."""
    quiet_from_ns = (trace.span_ns or (0, 0))[1] - QUIET_NS
    if len(trace.ranks) < 2 or trace.select(start_ns=quiet_from_ns)._handle.has("kernels"):
        return
    ranges = trace.ranges.filter(pl.col("name").str.contains(_NCCL_CALL)).sort("start_ns")
    facts = pl.len(), pl.col("name").unique().sort(), pl.max("start_ns").alias("last_ns")
    counts = ranges.group_by("rank").agg(*facts).sort("len", "rank").collect(engine="streaming")
    if counts.is_empty():
        return
    _, least, names, last_ns = counts.row(0)
    if absent := absent_ranks(trace):
        cause, evidence, ahead = "no_dump", "left no file", counts
    else:
        cause, evidence = "missing", f"called {least:,} of NCCL's collectives"
        absent = counts.filter(len=least)["rank"].to_list()
        # The counts of ranks that were never in step with it, such as other stages, say nothing.
        level_ns = pl.col("start_ns").slice(least - 1, 1).first()
        in_step = ranges.group_by("rank").agg(near=(level_ns - last_ns).abs() < QUIET_NS // 5)
        ahead = counts.join(in_step.filter("near").collect(), "rank", "semi")
        ahead = ahead.filter(pl.col("len") > least, pl.col("name") == names)
    ahead = ahead.filter(pl.col("last_ns") < quiet_from_ns)
    waiting = sorted(
        r for r, count, _, ns in ahead.rows() if _stands(trace.select(rank=r), count, ns)
    )
    for rank in absent if waiting else ():
        quiet_ns = quiet_from_ns + QUIET_NS - ahead["last_ns"].top_k(1).item()
        message = (
            f"Rank {rank} {evidence}. On {ranks_text(waiting)}, a later call had not ended after "
            f"{duration(quiet_ns)}."
        )
        yield rank, cause, None, least + 1 if cause == "missing" else None, waiting, message, None


def _stands(trace: "Trace", count: int, last_ns: int) -> bool:
    """Whether a rank's last call of NCCL has no kernel that ended, nor any clean end after it."""
    kernels = trace.kernels.filter(pl.col("name").str.starts_with("nccl"))
    after = pl.col("start_ns") >= last_ns
    launched = trace.kernels.join(trace.api_calls.filter(after), "correlation", "semi")
    closed = trace.ranges.filter(after, pl.col("name").str.contains("ncclCommDestroy"))
    ran, *later = (f.select(pl.len()).collect().item() for f in (kernels, launched, closed))
    return ran < count and not any(later)
