"""Grouped bars of each job's time and energy, with a colour for each machine."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import polars as pl

from gpuscope import MissingDataError
from gpuscope._common.output import Output
from gpuscope.reports import text
from gpuscope.reports.plots import canvas
from gpuscope.reports.section import Row

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_COLOURS = (canvas.BLUE, canvas.ORANGE, canvas.GREEN, canvas.RED, canvas.GREY)
_HATCHES = ("", "////", "....", "xxxx")
_BAR_INCHES, _MARGIN_INCHES, _LEGEND_INCHES, _TALLEST_INCHES = 0.16, 0.65, 0.25, 150
_LEGEND_COLUMNS = 3


def _bars(axes: "Axes", rows: pl.DataFrame, column: str, machines: Sequence[str]) -> None:
    cases = rows["case"].unique(maintain_order=True).to_list()
    thickness = 0.8 / len(machines)
    for index, machine in enumerate(machines):
        own = rows.filter(machine=machine).drop_nulls(column)
        places = [cases.index(case) - 0.4 + (index + 0.5) * thickness for case in own["case"]]
        spread = own["stddev_ns"].fill_null(0).to_list() if column == "median_ns" else None
        bars = axes.barh(
            places,
            own[column].to_list(),
            thickness,
            xerr=spread or None,
            error_kw={"elinewidth": 0.8},
            **_look(index),
        )
        labels = [_label(row, column) for row in own.iter_rows(named=True)]
        axes.bar_label(bars, labels, padding=3, fontsize=7.5)
    axes.set_yticks(range(len(cases)), [canvas.label(case, 28) for case in cases])
    axes.set_ylim(len(cases) - 0.5, -0.5)
    axes.set_xlim(0, axes.get_xlim()[1] * 1.3)
    axes.grid(axis="y", visible=False)
    axes.locator_params(axis="x", nbins=5)
    canvas.in_units(axes.xaxis, column)
    if rows[column].is_null().all():
        axes.set_xticks([])
        axes.text(0.5, 0.5, "not measured", ha="center", va="center", transform=axes.transAxes)


def _label(row: Row, column: str) -> str:
    """The sweeps' cases differ in their work, so their times come with their rates."""
    rates = [rate for rate in ("bytes_per_s", "flops_per_s") if column == "median_ns" and row[rate]]
    return ", ".join(text.cell(name, row[name]) for name in (column, *rates))


def _look(index: int) -> dict[str, Any]:
    turn, colour = divmod(index, len(_COLOURS))
    hatch = _HATCHES[turn % len(_HATCHES)]
    return {"facecolor": _COLOURS[colour], "hatch": hatch, "edgecolor": "white", "linewidth": 0}


def draw(frame: pl.DataFrame, machines: Sequence[str], output: Output) -> None:
    """`frame` is from `bench.compare`. The users' commands, which have no cases, share a panel."""
    command = pl.col("case") == ""
    done = frame.drop_nulls("median_ns").with_columns(
        job=pl.when(command).then(pl.lit("commands")).otherwise("job"),
        case=pl.when(command).then("job").otherwise("case"),
    )
    if done.is_empty():
        raise MissingDataError(f"cannot draw {output.path}: no job was measured")
    jobs = done.partition_by("job")
    group_inches = _BAR_INCHES * (len(machines) + 0.5)
    heights = [_MARGIN_INCHES + group_inches * job["case"].n_unique() for job in jobs]
    heights.insert(0, _LEGEND_INCHES * (1 + math.ceil(len(machines) / _LEGEND_COLUMNS)))
    squeeze = min(1, _TALLEST_INCHES / sum(heights))
    with canvas.panels(output, [height * squeeze for height in heights]) as (top, *panels):
        from matplotlib.patches import Patch

        patches = [Patch(**_look(index)) for index in range(len(machines))]
        top.legend(patches, map(canvas.label, machines), loc="center", ncols=_LEGEND_COLUMNS)
        top.set_axis_off()
        for panel, job in zip(panels, jobs, strict=True):
            figure = panel.figure
            panel.remove()
            left, right = figure.subplots(1, 2, sharey=True)
            for axes, column, what in ((left, "median_ns", "time"), (right, "energy_j", "energy")):
                _bars(axes, job, column, machines)
                axes.set_title(f"{canvas.label(job['job'][0], 40)}: {what} of a repeat")
