"""How the ranks of one job differ, and which of them holds the others up."""

from contextlib import suppress
from typing import TYPE_CHECKING

import polars as pl

from gpuscope.errors import MissingDataError

if TYPE_CHECKING:
    from gpuscope._trace import Trace

_TIMES = ("busy_ns", "idle_ns", "compute_ns", "comm_ns", "overlap_ns")
# An outlier is this many robust standard deviations from the median rank, and this share of it.
_OUTLIER_DEVIATIONS = 5
_OUTLIER_SHARE = 0.05
_MAD_TO_DEVIATION = 1.4826


def rank_summary(trace: "Trace") -> pl.DataFrame:
    times = trace.gpu_time().group_by("rank").agg(pl.max("span_ns"), pl.sum(*_TIMES))
    memory = pl.DataFrame(schema={"rank": pl.Int64, "peak_allocated_bytes": pl.Int64})
    with suppress(MissingDataError):
        memory = trace.memory_summary().group_by("rank").agg(pl.max("peak_allocated_bytes"))
    joules = pl.when(pl.col("total_j").is_not_null().all()).then(pl.sum("total_j"))
    energy = trace.energy_summary().group_by("rank").agg(energy_j=joules)

    frame = pl.DataFrame({"rank": trace.ranks}, schema={"rank": pl.Int64})
    for more in (times, trace._handle.frame("rank_waits"), memory, energy):
        frame = frame.join(more, on="rank", how="left", maintain_order="left")
    figures = {"compute": "compute_ns", "memory": "peak_allocated_bytes", "energy": "energy_j"}
    flags = [pl.when(_stands_out(column)).then(pl.lit(name)) for name, column in figures.items()]
    outlier = pl.concat_str(flags, separator=", ", ignore_nulls=True).replace("", None)
    return frame.with_columns(outlier=outlier)


def _stands_out(column: str) -> pl.Expr:
    value = pl.col(column)
    distance = (value - value.median()).abs()
    usual = distance.median() * _MAD_TO_DEVIATION * _OUTLIER_DEVIATIONS
    return (distance > usual) & (distance > value.median() * _OUTLIER_SHARE)
