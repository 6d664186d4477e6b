"""The picture of `gpuscope energy`."""

from typing import TYPE_CHECKING

import polars as pl

from gpuscope import Trace
from gpuscope._common.output import Output
from gpuscope.reports import cells, energy, text
from gpuscope.reports.plots import canvas, panels

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# A silence this many times as long as the usual step breaks the curve.
_GAP_STEPS = 3
_MOST_CURVES = 8


def draw(output: Output, trace: Trace, top: int | None) -> None:
    """Power over time, and the kernels that used the most energy, with their intervals."""
    totals = energy.summary(trace).frame
    rows = pl.DataFrame()
    if totals["kernel_j"].is_not_null().any():
        rows = panels.leading(trace.kernel_energy().drop_nulls("energy_j"), top)
    heights = [panels.CURVE_INCHES] + [panels.bar_inches(rows)] * bool(rows.height)
    with canvas.panels(output, heights) as (above, *below):
        # The total leaves out any other job that a long power log holds, so the curve does too.
        start_ns, end_ns = totals.select(pl.min("start_ns"), pl.max("end_ns")).row(0)
        measured = trace.select(start_ns=start_ns, end_ns=end_ns + 1)
        _power(above, measured, float(totals["total_j"].sum()))
        for axes in below:
            _kernels(axes, rows)


def _power(axes: "Axes", trace: Trace, total_j: float) -> None:
    gpus, rest = panels.by_gpu(trace.power_timeline(panels.BUCKETS), _MOST_CURVES)
    step = pl.col("time_ns").diff()
    for gpu, rows in gpus.items():
        breaks = rows.filter(step > _GAP_STEPS * step.median()).select(pl.col("time_ns") - 1)
        rows = pl.concat([rows, breaks], how="diagonal").sort("time_ns")
        times = panels.seconds(trace, rows["time_ns"])
        low, mean, high = (rows[f"{kind}_power_w"].to_numpy() for kind in ("min", "mean", "max"))
        axes.plot(times, mean, label=gpu if len(gpus) > 1 else "mean")
        if len(gpus) == 1:
            axes.fill_between(times, low, high, alpha=0.25, linewidth=0, label="lowest to highest")
    axes.set_title(f"Power: {text.energy(total_j)} in all, measured{rest}")
    panels.over_time(axes, trace, "power_w")


def _kernels(axes: "Axes", rows: pl.DataFrame) -> None:
    names = [cells.shown("name", name) for name in rows["name"]]
    remarks = [
        f"{text.energy(joules)} at {text.power(watts)}"
        for joules, watts in rows.select("energy_j", "mean_power_w").iter_rows()
    ]
    colours = [canvas.GREEN if resolved else "#c4c4c4" for resolved in rows["resolved"]]
    interval = rows["energy_low_j"], rows["energy_high_j"]
    panels.bars(axes, names, rows["energy_j"], remarks, colours, interval)
    axes.set_title("Energy by kernel: estimates, with 95% intervals")
    if not rows["resolved"].all():
        axes.set_xlabel("A grey bar is not resolved: it rests partly on a prior.")
