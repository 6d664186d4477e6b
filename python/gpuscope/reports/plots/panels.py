"""The two kinds of panel that pictures are made of: ranked bars, and curves over time."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import polars as pl

from gpuscope import Trace
from gpuscope.reports import text
from gpuscope.reports.plots import canvas

if TYPE_CHECKING:
    from matplotlib.axes import Axes

BUCKETS = 1200
CURVE_INCHES = 3.0

_USUAL_BARS, _MOST_BARS = 15, 100


def leading(frame: pl.DataFrame, top: int | None) -> pl.DataFrame:
    """The rows to draw for a `--top`."""
    return frame.head(_USUAL_BARS if top is None else min(top or _MOST_BARS, _MOST_BARS))


def bar_inches(rows: pl.DataFrame) -> float:
    return 0.9 + 0.24 * rows.height


def bars(
    axes: "Axes",
    names: Sequence[str],
    values: pl.Series,
    remarks: Sequence[str],
    colours: str | Sequence[str],
    interval: tuple[pl.Series, pl.Series] | None = None,
) -> None:
    """A bar for each name, first at the top. The name of `values` gives their unit."""
    places, lengths = range(len(names)), values.cast(pl.Float64).fill_null(0)
    axes.barh(places, lengths.to_list(), color=colours, height=0.7)
    if interval:
        axes.hlines(places, interval[0].to_list(), interval[1].to_list(), color="black")
        lengths = interval[1].fill_null(lengths)
    for place, length, remark in zip(places, lengths, remarks, strict=True):
        axes.annotate(remark, (length, place), (5, 0), textcoords="offset points", va="center")
    axes.set_yticks(places, list(map(canvas.label, names)))
    # The longest bar leaves room for its remark.
    axes.set(xlim=(0, 1.45 * max(lengths) or 1), ylim=(len(names) - 0.4, -0.6))
    axes.grid(axis="y", visible=False)
    axes.tick_params(axis="y", length=0)
    canvas.in_units(axes.xaxis, values.name)


def seconds(trace: Trace, times_ns: pl.Series) -> list[float]:
    return [(time_ns - trace.origin_ns) / 1e9 for time_ns in times_ns]


def time_axis(axes: "Axes", trace: Trace) -> None:
    first, last = seconds(trace, pl.Series(trace.span_ns or (0, 0)))
    axes.set_xlim(first, max(last, first + 1e-6))
    axes.set_xlabel("seconds since the trace began")


def over_time(axes: "Axes", trace: Trace, column: str) -> None:
    """Mark the axes of finished curves, whose values are in the unit of `column`."""
    time_axis(axes, trace)
    axes.set_ylim(bottom=0)
    canvas.in_units(axes.yaxis, column)
    if axes.get_legend_handles_labels()[1]:
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1))


def by_gpu(frame: pl.DataFrame, most: int) -> tuple[dict[str, pl.DataFrame], str]:
    """The rows of the first GPUs, and what a title should say of the rest."""
    gpus = list(frame.sort("rank", "device", "time_ns").partition_by("rank", "device"))
    shown = {
        f"rank {rows['rank'][0]}, GPU {text.cell('device', rows['device'][0])}": rows
        for rows in gpus[:most]
    }
    rest = f" (the first {most} of {len(gpus):,} GPUs: --rank picks others)"
    return shown, rest * (len(gpus) > most)
