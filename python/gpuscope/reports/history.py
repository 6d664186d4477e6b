"""The section on a continuous recording's whole run, and on when the job changed."""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import polars as pl

from gpuscope import Trace
from gpuscope._common.expressions import has_rows
from gpuscope.reports import text
from gpuscope.reports.section import Row, Section

_COLUMNS = 32
_BARS = "▁▂▃▄▅▆▇█"


def is_continuous(trace: Trace) -> bool:
    return has_rows(trace.progress)


def _length(ns: int) -> str:
    return f"{ns / 3.6e12:,.1f} h" if ns >= 3.6e12 else text.duration(ns)


def _line(label: str, values: list[float | None], shown: Callable[[Any], str]) -> Iterator[str]:
    """A bar for each part of the run, from zero up, and then the least and the greatest."""
    if known := [value for value in values if value is not None]:
        top = max(known) or 1
        bars = ("·" if it is None else _BARS[round(it / top * (len(_BARS) - 1))] for it in values)
        extremes = dict.fromkeys(shown(pick(known)) for pick in (min, max))
        yield f"{''.join(bars)} {label}: {' to '.join(extremes)}"


def _charts(trace: Trace, periods: pl.DataFrame) -> Iterator[str]:
    start_ns, end_ns = periods["start_ns"][0], periods["end_ns"][-1]
    width_ns = (end_ns - start_ns) // _COLUMNS + 1
    grid = pl.DataFrame({"column": range(_COLUMNS)})

    def columns(rows: pl.LazyFrame, value: pl.Expr, end: str = "end_ns") -> list[float | None]:
        first, last = ((pl.col(it) - start_ns) // width_ns for it in ("start_ns", end))
        spread = rows.with_columns(column=pl.int_ranges(first, last + 1)).explode("column")
        found = spread.group_by("column").agg(value=value).collect()
        return grid.join(found, "column", "left", maintain_order="left")["value"].to_list()

    own = trace.progress.filter(pl.col("count") > 0, rank=periods["rank"][0])
    own = own.with_columns(
        start_ns=pl.min_horizontal("start_ns", pl.col("end_ns") - pl.col("total_ns"))
    )
    yield from _line("a step", columns(own, pl.sum("total_ns") / pl.sum("count")), text.duration)
    yield from _line("MFU, estimated", columns(periods.lazy(), pl.last("mfu")), text.percent)
    peaks = columns(trace.progress, pl.max("peak_allocated_bytes"))
    yield from _line("peak memory", peaks, text.size)
    if periods["mean_power_w"].count():
        watts = trace.power_timeline(4096).lazy().rename({"time_ns": "start_ns"})
        yield from _line("power", columns(watts, pl.mean("mean_power_w"), "start_ns"), text.power)


def _change(before: Row, after: Row, origin_ns: int) -> str:
    when = f"At {_length(after['start_ns'] - origin_ns)}"
    when += f", near step {after['first_step']:,}" if after["first_step"] else ""
    is_time = after["change"] == "step time"
    column, shown = ("step_ns", text.duration) if is_time else ("peak_allocated_bytes", text.size)
    subject = "a step" if is_time else "peak memory"
    words = f"{when}, {subject} went from {shown(before[column])} to {shown(after[column])}."
    if after["cause"]:
        by = (
            f"{text.duration(abs(after['cause_ns']))} {'more' if after['cause_ns'] > 0 else 'less'}"
        )
        kernel = f", most of all {text.shown('name', after['kernel'])}" if after["kernel"] else ""
        words += f" Traced steps spent {by} on {after['cause']}{kernel}."
    elif is_time and not (before["window_count"] and after["window_count"]):
        words += " There is no pair of windows to compare."
    return words


def of(trace: Trace) -> Section | None:
    """`None` for any other kind of trace."""
    if not is_continuous(trace):
        return None
    periods = trace.history()
    rows, windows = periods.to_dicts(), trace.coverage.filter(rank=periods["rank"][0]).collect()
    length = _length(rows[-1]["end_ns"] - rows[0]["start_ns"])
    last_step, slowest_ns = periods.select(pl.max("last_step", "max_ns")).row(0)
    head = f"{length}, with no marks of steps."
    if last_step:
        head = f"{length}, up to step {last_step:,}."
        head += f" The slowest took {text.duration(slowest_ns)}." * bool(slowest_ns)
    traced_ns = int((windows["end_ns"] - windows["start_ns"]).sum())
    tail = (
        f"Only {_length(traced_ns)} in {text.counted(windows.height, 'window')} is traced. "
        "The other sections are of that time, but for the total energy."
    )
    origin_ns = trace.origin_ns or 0
    changes = [_change(*pair, origin_ns) for pair in pairwise(rows)]
    lines = head, *_charts(trace, periods), *changes, tail
    return Section("history", "Whole run", periods, summary=lines)
