"""The picture of `gpuscope memory`."""

from typing import TYPE_CHECKING

from gpuscope._common.output import Output
from gpuscope.reports import cells, series, text
from gpuscope.reports.memory import instant
from gpuscope.reports.plots import canvas, panels

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_COLOURS = dict(zip(series.MEMORY, (canvas.BLUE, canvas.ORANGE, canvas.GREY), strict=True))


def draw(output: Output, focus: instant.Focus, top: int | None) -> None:
    """One device's memory over time, and the call sites that hold it at the instant in focus."""
    sites = instant.call_sites(focus)
    rows = panels.leading(sites.frame, top)
    heights = [panels.CURVE_INCHES] + [panels.bar_inches(rows)] * bool(rows.height)
    with canvas.panels(output, heights) as (above, *below):
        _levels(above, focus)
        for axes in below:
            names = [
                ", in ".join(map(cells.short_site, filter(None, places)))
                for places in rows.select("site", "inside").iter_rows()
            ]
            remarks = [
                f"{text.percent(share)}: {text.size(size_bytes)} in {text.counted(blocks, 'block')}"
                for share, size_bytes, blocks in rows["share", "size_bytes", "blocks"].iter_rows()
            ]
            panels.bars(axes, names, rows["size_bytes"], remarks, canvas.BLUE)
            axes.set_title(sites.title)


def _levels(axes: "Axes", focus: instant.Focus) -> None:
    trace = series.on_job(focus.trace)
    levels = trace.memory_timeline(panels.BUCKETS, layer=focus.layer)
    times = panels.seconds(trace, levels["time_ns"])
    for place, name in enumerate(series.distinct(levels, series.MEMORY)):
        steps, colour = (times, levels[name].to_numpy()), _COLOURS[name]
        axes.step(*steps, where="post", color=colour, label=series.MEMORY[name], zorder=3 - place)
        if name == "allocated_bytes":
            axes.fill_between(*steps, step="post", color=colour, alpha=0.2)
    held = text.size(int(focus.live["size_bytes"].sum()))
    mark = (focus.shown_ns - trace.origin_ns) / 1e9
    axes.axvline(mark, color=canvas.RED, linestyle="--", clip_on=False, in_layout=False, zorder=4)
    axes.set_title(f"Memory: {held} allocated {focus.label}")
    panels.over_time(axes, trace, "size_bytes")
