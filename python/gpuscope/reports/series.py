"""What charts show over time. Each gives `rank`, `device`, `time_ns` and its values."""

from collections.abc import Iterator, Mapping

import polars as pl

from gpuscope import Trace

MEMORY = {"allocated_bytes": "allocated", "reserved_bytes": "reserved", "driver_bytes": "driver"}
POWER = {"mean_power_w": "mean", "max_power_w": "highest"}
BUSY = {"mean_share": "busy"}

# A job that is shorter than this share of its trace is charted by itself.
_LEAST_SHARE = 0.5


def _parts(trace: Trace) -> Iterator[pl.DataFrame]:
    """The first and the last time of each kind of event, the cheapest to find first."""
    ends = pl.min("start_ns"), pl.max("end_ns")
    yield trace.gpu_time().select(ends)
    yield trace.memory_events.select(start_ns=pl.min("time_ns"), end_ns=pl.max("time_ns")).collect()
    yield from (table.select(ends).collect() for table in (trace.ranges, trace.api_calls))


def job_span(trace: Trace) -> tuple[int, int]:
    """The first and the last time to chart. A power log may be far longer than the job in it."""
    first_ns, last_ns = trace.span_ns or (0, 0)
    if trace.sensors.select("time_ns").head(1).collect().is_empty():
        return first_ns, last_ns
    times: list[int] = []
    for part in _parts(trace):
        times += (time_ns for time_ns in part.row(0) if time_ns is not None)
        if times and max(times) - min(times) >= _LEAST_SHARE * (last_ns - first_ns):
            return first_ns, last_ns
    if not times or min(times) == max(times):
        return first_ns, last_ns
    margin_ns = (max(times) - min(times)) // 10
    return max(first_ns, min(times) - margin_ns), min(last_ns, max(times) + margin_ns)


def on_job(trace: Trace) -> Trace:
    """The part of a trace in its `job_span`."""
    first_ns, last_ns = span = job_span(trace)
    whole = trace.span_ns in (None, span)
    return trace if whole else trace.select(start_ns=first_ns, end_ns=last_ns + 1)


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
