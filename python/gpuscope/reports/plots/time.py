"""The picture of `gpuscope kernels`."""

from typing import TYPE_CHECKING

import polars as pl

from gpuscope import MissingDataError, Trace
from gpuscope._common.output import Output
from gpuscope.reports import cells, series, text
from gpuscope.reports.plots import canvas, panels
from gpuscope.reports.section import Section

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_GPUS = 32
_TIMES = {"gpu_ns": " by GPU time", "total_ns": " by total time", "idle_ns": ""}
_LABELS = ("name", "kind", "cause")


def draw(output: Output, trace: Trace, section: Section, top: int | None) -> None:
    """How busy each GPU was, over a bar for each of the section's first rows."""
    # A range is worth its time on the GPU, where that is known.
    known = (name for name in _TIMES if name in section.frame.columns and section.frame[name].sum())
    if (column := next(known, None)) is None or not trace.span_ns:
        raise MissingDataError(
            f"cannot draw {output.path}: the table {section.key} has no times to draw"
        )
    rows = panels.leading(section.frame, top)
    times, key = rows[column], next(name for name in _LABELS if name in rows.columns)
    counts, noun = (rows["gap_count"], "gap") if key == "cause" else (rows["count"], "run")
    remarks = [
        f"{text.duration(time_ns)} in {text.counted(count, noun)}"
        for time_ns, count in zip(times, counts, strict=True)
    ]
    if "share" in rows.columns:
        remarks = [f"{text.percent(s)}: {r}" for s, r in zip(rows["share"], remarks, strict=True)]
    trace = series.on_job(trace)
    start_ns, end_ns = trace.span_ns or (0, 0)
    busy = series.busy(trace, panels.BUCKETS // 4, start_ns, end_ns + 1)
    gpus, rest = panels.by_gpu(busy, _MOST_GPUS)

    heights = [max(2.0, 1 + 0.17 * len(gpus))] * bool(gpus) + [panels.bar_inches(rows)]
    with canvas.panels(output, heights) as (*above, below):
        for axes in above:
            edges = panels.seconds(trace, pl.Series([*sorted(set(busy["time_ns"])), end_ns + 1]))
            _busy(axes, trace, edges, {gpu: r["mean_share"].to_list() for gpu, r in gpus.items()})
            axes.set_title(f"GPU busy{rest}")
        names = [cells.shown(key, name) for name in rows[key]]
        if key == "cause":
            calls = zip(names, rows["call"], strict=True)
            names = [f"{cause} ({call})" if call else cause for cause, call in calls]
        panels.bars(below, names, times, remarks, canvas.BLUE)
        part = f": the first {rows.height} of {section.frame.height:,}"
        title = section.title + _TIMES[column]
        below.set_title(title + part * (rows.height < section.frame.height))


def _busy(axes: "Axes", trace: Trace, edges: list[float], shares: dict[str, list[float]]) -> None:
    """A curve for one GPU. Several would tangle, so each is a row of shades."""
    if len(shares) == 1:
        axes.stairs(next(iter(shares.values())), edges, fill=True, alpha=0.8)
        axes.set_ylim(0, 1)
        panels.over_time(axes, trace, "share")
        return
    places = [row - 0.5 for row in range(len(shares) + 1)]
    shades = axes.pcolormesh(edges, places, list(shares.values()), cmap="Blues", vmin=0, vmax=1)
    shades.set_rasterized(True)
    canvas.in_units(axes.figure.colorbar(shades, pad=0.01).ax.yaxis, "share")
    axes.set_yticks(range(len(shares)), list(shares))
    axes.invert_yaxis()
    panels.time_axis(axes, trace)
