"""The picture of `--plot`: a series over time, above a section's bars."""

from typing import TYPE_CHECKING

import polars as pl

from gpuscope import MissingDataError, Trace
from gpuscope._common.output import Output
from gpuscope.reports import series, text
from gpuscope.reports.plots import canvas
from gpuscope.reports.section import Bars, Section

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_BUCKETS = 1200
_MOST_CURVES, _MOST_SHADED_ROWS = 8, 32
# A gap this many times as long as the usual one between readings breaks a curve of means.
_GAP_STEPS = 3


def draw(
    output: Output,
    trace: Trace,
    over_time: series.Series,
    section: Section,
    top: int | None,
    mark_ns: int | None = None,
) -> None:
    """`mark_ns` is the instant that the section describes, if it describes one."""
    bars, shaded = section.bars, over_time.unit.endswith("share")
    rows = canvas.leading(section.frame.drop_nulls(bars.value), top) if bars else pl.DataFrame()
    if not trace.span_ns or (shaded and rows.is_empty()):
        raise MissingDataError(
            f"cannot draw {output.path}: the table {section.key} has no times to draw"
        )
    trace = series.on_job(trace)
    frame = over_time.read(trace, _BUCKETS // 4 if shaded else _BUCKETS)
    frame = frame.with_columns(seconds=(pl.col("time_ns") - trace.origin_ns) / 1e9)
    every, most = series.by_gpu(frame), _MOST_SHADED_ROWS if shaded else _MOST_CURVES
    gpus = dict(list(every.items())[:most])
    heights = [max(2.5, 1 + 0.17 * len(gpus))] * bool(gpus)
    with canvas.panels(output, heights + [0.9 + 0.24 * rows.height] * bool(rows.height)) as panels:
        if gpus:
            axes = panels[0]
            first, last = ((ns - trace.origin_ns) / 1e9 for ns in trace.span_ns or (0, 0))
            if shaded and len(gpus) > 1:
                _shades(axes, gpus, over_time.unit, last)
            else:
                _curves(axes, gpus, over_time)
            if mark_ns is not None:
                mark = (mark_ns - trace.origin_ns) / 1e9
                axes.axvline(mark, color=canvas.RED, linestyle="--", clip_on=False, in_layout=False)
            rest = f" (the first {most} of {len(every):,} GPUs: --rank picks others)"
            axes.set_title(over_time.title + rest * (len(every) > most))
            axes.set(xlim=(first, max(last, first + 1e-6)), xlabel="seconds since the trace began")
        if bars and rows.height:
            _bars(panels[-1], section, bars, rows)


def _curves(axes: "Axes", gpus: dict[str, pl.DataFrame], over_time: series.Series) -> None:
    """Every column of one GPU, or the first column of several."""
    step = pl.col("seconds").diff()
    for gpu, rows in gpus.items():
        if over_time.unit.startswith("mean"):
            breaks = rows.filter(step > _GAP_STEPS * step.median()).select(pl.col("seconds") - 1e-9)
            rows = pl.concat([rows, breaks], how="diagonal").sort("seconds")
        labels = over_time.distinct(rows) if len(gpus) == 1 else {over_time.unit: gpu}
        for place, (name, label) in enumerate(labels.items()):
            points = rows["seconds"].to_numpy(), rows[name].to_numpy()
            axes.step(*points, where="post", label=label, zorder=3 - place / 4)
            if len(gpus) == 1 and place == 0:
                floor = rows["min_power_w"].to_numpy() if "min_power_w" in rows.columns else 0
                axes.fill_between(*points, floor, step="post", alpha=0.25, linewidth=0)
    axes.set_ylim(bottom=0)
    canvas.in_units(axes.yaxis, over_time.unit)
    if axes.get_legend_handles_labels()[1]:
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1))


def _shades(axes: "Axes", gpus: dict[str, pl.DataFrame], column: str, last: float) -> None:
    """Curves of several GPUs' shares would overlap, so each GPU is a row of shades."""
    edges = [*next(iter(gpus.values()))["seconds"], last]
    places = [row - 0.5 for row in range(len(gpus) + 1)]
    shares = [rows[column].to_list() for rows in gpus.values()]
    shades = axes.pcolormesh(edges, places, shares, cmap="Blues", vmin=0, vmax=1, rasterized=True)
    canvas.in_units(axes.figure.colorbar(shades, pad=0.01).ax.yaxis, column)
    axes.set_yticks(range(len(gpus)), list(gpus))
    axes.invert_yaxis()


def _bars(axes: "Axes", section: Section, bars: Bars, rows: pl.DataFrame) -> None:
    places, ends = range(rows.height), rows[bars.value].to_list()
    colors = [canvas.BLUE if row.get("resolved", True) else "#c4c4c4" for row in rows.to_dicts()]
    axes.barh(places, ends, color=colors, height=0.7)
    if "#c4c4c4" in colors:
        axes.set_xlabel("A grey bar is not resolved: it rests partly on a prior.")
    low, high = (f"_{end}_".join(bars.value.rsplit("_", 1)) for end in ("low", "high"))
    if high in rows.columns:
        axes.hlines(places, rows[low].to_list(), rows[high].to_list(), color="black")
        ends = rows[high].fill_null(rows[bars.value]).to_list()
    names = []
    for place, end, row in zip(places, ends, rows.to_dicts(), strict=True):
        share = f"{text.percent(row['share'])}: " if "share" in row else ""
        remark = f"{share}{text.cell(bars.value, row[bars.value])} {bars.remark(row)}"
        axes.annotate(remark, (end, place), (5, 0), textcoords="offset points", va="center")
        labels = (section.cell(name, row[name]) for name in bars.labels if row[name] is not None)
        names.append(canvas.label(", in ".join(labels)))
    axes.set_yticks(places, names)
    # The longest bar leaves room for its remark.
    axes.set(xlim=(0, 1.45 * max(ends) or 1), ylim=(rows.height - 0.4, -0.6))
    axes.grid(axis="y", visible=False)
    axes.tick_params(axis="y", length=0)
    canvas.in_units(axes.xaxis, bars.value)
    part = f": the first {rows.height} of {section.frame.height:,}"
    axes.set_title(section.title + part * (rows.height < section.frame.height))
