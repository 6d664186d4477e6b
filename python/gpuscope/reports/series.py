"""What charts show over time. Each gives `rank`, `device`, `time_ns` and its values."""

from collections.abc import Mapping

import polars as pl

from gpuscope import Trace

MEMORY = {"allocated_bytes": "allocated", "reserved_bytes": "reserved", "driver_bytes": "driver"}
POWER = {"mean_power_w": "mean", "max_power_w": "highest"}
BUSY = {"mean_share": "busy"}


def busy(trace: Trace, buckets: int, start_ns: int, end_ns: int) -> pl.DataFrame:
    """The share of each bucket that kernels and copies took. Streams add up, to 100% at most."""
    length_ns = end_ns - start_ns
    buckets = min(buckets, length_ns)
    share = pl.col("busy_ns") / (pl.col("end_ns") - pl.col("start_ns"))
    middle = pl.col("start_ns") - start_ns + (pl.col("end_ns") - pl.col("start_ns")) // 2
    tables = "kernels", "copies"
    lanes = (trace.timeline(buckets, start_ns=start_ns, end_ns=end_ns, table=t) for t in tables)
    shares = (
        pl.concat(lanes)
        .group_by("rank", "device", bucket=(middle / length_ns * buckets).cast(pl.Int64))
        .agg(mean_share=share.sum().clip(upper_bound=1))
    )
    times = [start_ns + length_ns * bucket // buckets for bucket in range(buckets)]
    grid = pl.DataFrame({"bucket": range(buckets), "time_ns": times})
    return (
        shares.select("rank", "device")
        .unique()
        .join(grid, how="cross")
        .join(shares, ["rank", "device", "bucket"], "left", nulls_equal=True)
        .select("rank", "device", "time_ns", pl.col("mean_share").fill_null(0))
        .sort("rank", "device", "time_ns")
    )


def distinct(frame: pl.DataFrame, columns: Mapping[str, str]) -> list[str]:
    """The columns worth drawing: those that have values, and not the same as one before."""
    kept: list[str] = []
    for name in columns:
        values = frame[name]
        if values.is_not_null().any() and not any(values.equals(frame[other]) for other in kept):
            kept.append(name)
    return kept
