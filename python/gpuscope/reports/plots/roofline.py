"""Kernels under the roofs of their GPU."""

import polars as pl

from gpuscope import MissingDataError
from gpuscope._common.output import Output
from gpuscope.reports import text
from gpuscope.reports.plots import canvas

_MARKERS = "osD^v"


def draw(output: Output, roofline: pl.DataFrame, top: int | None) -> None:
    placed = roofline.filter(pl.col("flops_per_byte") > 0, pl.col("flops_per_s") > 0)
    if placed.is_empty():
        raise MissingDataError(
            f"cannot draw {output.path}: no kernel has counters of bytes and FLOPs"
        )
    rows = canvas.leading(placed, top)
    roofs = rows.drop_nulls(["roof_bytes_per_s", "roof_flops_per_s"])
    roofs = roofs.unique(["gpu", "precision"], keep="first", maintain_order=True)
    ridges = roofs["roof_flops_per_s"] / roofs["roof_bytes_per_s"]
    across = [*rows["flops_per_byte"], *ridges]
    left, right = min(across) / 4, max(across) * 8

    with canvas.panels(output, [5.5]) as (axes,):
        for roof, ridge in zip(roofs.iter_rows(named=True), ridges, strict=True):
            slope, peak = roof["roof_bytes_per_s"], roof["roof_flops_per_s"]
            axes.plot([left, ridge, right], [left * slope, peak, peak], color=canvas.GREY)
            words = f"{roof['precision']}: {text.flop_rate(peak)}, {text.rate(slope)}"
            axes.annotate(words, (right, peak), (-4, 4), textcoords="offset points", ha="right")
        for index, row in enumerate(rows.iter_rows(named=True)):
            name = canvas.label(text.shown("name", row["name"]), 44)
            point = row["flops_per_byte"], row["flops_per_s"]
            axes.plot(*point, _MARKERS[index % len(_MARKERS)], label=f"{row['precision']}: {name}")
        axes.set(xscale="log", yscale="log", xlim=(left, right), xlabel="FLOP a byte of DRAM")
        canvas.in_units(axes.yaxis, "flops_per_s")
        canvas.in_units(axes.xaxis, "flops_per_byte")
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
        source = "measured" if rows["measured_roofs"].any() else "the data sheet's"
        axes.set_title(f"Roofline: {rows.height} of {roofline.height:,} kernels, {source} roofs")
