"""What charts show over time. Each gives `rank`, `device`, `time_ns` and its values."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import polars as pl

from gpuscope import Trace
from gpuscope._common.expressions import has_rows
from gpuscope.reports import text
from gpuscope.reports.history import is_continuous

# A job that is shorter than this share of its trace is charted by itself.
_LEAST_SHARE = 0.5
_ACTIVE = {f"mean_{unit}_share": f"{unit}_active_pct" for unit in ("tensor", "dram", "sm")}


def _parts(trace: Trace) -> Iterator[pl.DataFrame]:
    """The first and the last time of each kind of event, the cheapest to find first."""
    ends = pl.min("start_ns"), pl.max("end_ns")
    yield trace.gpu_time().select(ends)
    yield trace.memory_events.select(start_ns=pl.min("time_ns"), end_ns=pl.max("time_ns")).collect()
    yield from (table.select(ends).collect() for table in (trace.ranges, trace.api_calls))


def job_span(trace: Trace) -> tuple[int, int]:
    """The first and the last time to chart. A power log may be far longer than the job in it."""
    first_ns, last_ns = trace.span_ns or (0, 0)
    if not has_rows(trace.sensors):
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


def busy(trace: Trace, buckets: int, span: tuple[int, int] | None = None) -> pl.DataFrame:
    """The share of each bucket that kernels and copies took. Streams add up, to 100% at most."""
    first_ns, last_ns = trace.span_ns or (0, 0)
    start_ns, end_ns = span or (first_ns, last_ns + 1)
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
    frame = (
        shares.select("rank", "device")
        .unique()
        .join(grid, how="cross")
        .join(shares, ["rank", "device", "bucket"], "left", nulls_equal=True)
        .select("rank", "device", "time_ns", pl.col("mean_share").fill_null(0))
        .sort("rank", "device", "time_ns")
    )
    return _in_windows(trace, frame, length_ns // buckets) if is_continuous(trace) else frame


def _in_windows(trace: Trace, frame: pl.DataFrame, bucket_ns: int) -> pl.DataFrame:
    """Shares of each bucket's traced time. One with none is unknown."""
    length = pl.col("end_ns") - pl.col("start_ns")
    windows = trace.coverage.with_columns(before=(length.cum_sum() - length).over("rank")).collect()

    def traced_until(offset_ns: int) -> pl.Series:
        times = frame.select("rank", ns=pl.col("time_ns") + offset_ns).join_asof(
            windows, left_on="ns", right_on="start_ns", by="rank", check_sortedness=False
        )
        inside = pl.min_horizontal("ns", "end_ns") - pl.col("start_ns")
        return times.select((pl.col("before") + inside).fill_null(0)).to_series()

    traced = (traced_until(bucket_ns) - traced_until(0)).replace(0, None)
    return frame.with_columns((pl.col("mean_share") * bucket_ns / traced).clip(upper_bound=1))


def activity(trace: Trace, buckets: int) -> pl.DataFrame:
    """How active tensor cores, DRAM and SMs were. A reading stands for the time before it."""
    first_ns, last_ns = trace.span_ns or (0, 0)
    step_ns = (last_ns + 1 - first_ns) / buckets
    bucket, gpu = pl.col("bucket"), ["rank", "device"]
    means = (
        trace.sensors.filter(pl.col("sensor").is_in(list(_ACTIVE.values())))
        .group_by(*gpu, bucket=((pl.col("time_ns") - first_ns) / step_ns).cast(pl.Int64))
        .agg(
            **{name: pl.col("value").filter(sensor=it).mean() / 100 for name, it in _ACTIVE.items()}
        )
        .collect()
    )
    grid = means.group_by(gpu).agg(pl.int_range(bucket.min(), bucket.max() + 1)).explode("bucket")
    return (
        grid.join(means, [*gpu, "bucket"], "left", nulls_equal=True)
        .sort(*gpu, "bucket")
        .select(
            *gpu,
            (first_ns + (bucket * step_ns).cast(pl.Int64)).alias("time_ns"),
            pl.col(*_ACTIVE).fill_nan(None).clip(0, 1).backward_fill().over(gpu),
        )
    )


def by_gpu(frame: pl.DataFrame) -> dict[str, pl.DataFrame]:
    parts = frame.sort("rank", "device", "time_ns").partition_by("rank", "device", as_dict=True)
    return {f"rank {r}, GPU {text.cell('device', gpu)}": rows for (r, gpu), rows in parts.items()}


class Series(NamedTuple):
    topic: str
    title: str
    labels: Mapping[str, str]
    """The label of each column of values, the main one first."""
    read: Callable[[Trace, int], pl.DataFrame]
    """It takes a number of buckets."""

    @property
    def unit(self) -> str:
        return next(iter(self.labels))

    def distinct(self, frame: pl.DataFrame) -> dict[str, str]:
        """The labels of the columns that have values, and differ from those before them."""
        kept: dict[str, str] = {}
        for name, label in self.labels.items():
            if frame[name].count() and not any(frame[name].equals(frame[other]) for other in kept):
                kept[name] = label
        return kept


LEVELS = {"allocated_bytes": "allocated", "reserved_bytes": "reserved", "driver_bytes": "driver"}
_WATTS = {"mean_power_w": "mean", "max_power_w": "highest"}

BUSY = Series("time", "GPU activity", {"mean_share": "busy"}, busy)
_UNITS = dict(zip(_ACTIVE, ["tensor cores", "DRAM", "SMs"], strict=True))
ACTIVITY = Series("time", "Active units", _UNITS, activity)
MEMORY = Series("memory", "Memory", LEVELS, Trace.memory_timeline)
POWER = Series("energy", "Power", _WATTS, Trace.power_timeline)
