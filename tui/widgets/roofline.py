"""Kernels under the roofs of the chosen one, on logarithmic axes."""

import math

import polars as pl

from gpuscope.reports import text
from gpuscope.reports.section import Row
from gpuscope.tui.widgets.drawing import Cell, Drawing, Line, joined

_GUTTER = 14
_BRAILLE = 0x2800
# The bit of each dot of a cell, by its column and its row from the top.
_DOTS = ((0x01, 0x02, 0x04, 0x40), (0x08, 0x10, 0x20, 0x80))
_NEEDED = ("flops_per_byte", "flops_per_s", "roof_bytes_per_s", "roof_flops_per_s")


class Roofline(Drawing):
    def __init__(self) -> None:
        super().__init__("")
        self._chosen: Row = {}
        self._others: list[tuple[float, float]] = []

    def show(self, kernels: pl.DataFrame, chosen: Row) -> None:
        """Show rows of `Trace.roofline`. Only those of one precision share their roofs."""
        self.heading, self._chosen = text.shown("name", chosen["name"]), chosen
        if not all(chosen[name] for name in _NEEDED):
            self.say("It has no place on the chart: that needs counts of both bytes and FLOPs.")
            return
        alike = kernels.filter(
            pl.col("gpu").eq_missing(chosen["gpu"]),
            pl.col("flops_per_byte") > 0,
            precision=chosen["precision"],
        )
        self._others = alike["flops_per_byte", "flops_per_s"].drop_nulls().rows()
        self.say(None)

    def remark(self) -> Line:
        row = self._chosen
        roofs = f"{text.rate(row['roof_bytes_per_s'])}, {text.flop_rate(row['roof_flops_per_s'])}"
        return [self.styled(f"roofs: {roofs} in {row['precision']}", "quiet")]

    def draw(self, width: int, height: int) -> list[Line]:
        columns, rows, palette = max(width - _GUTTER - 1, 1), max(height - 1, 1), self.palette
        x, y, slope, peak = (math.log10(self._chosen[name]) for name in _NEEDED)
        points = [(math.log10(across), math.log10(up)) for across, up in self._others]
        ridge = peak - slope
        # The chosen kernel and the ridge are always in view. Far-off others are not.
        left, right = math.floor(min(x, ridge) - 0.5), math.ceil(max(x, ridge) + 0.5)
        bottom, top = min(y - 0.1, left + slope), max(y, peak)

        def place(across: float, up: float) -> tuple[int, int]:
            """In dots from the top left."""
            return (
                int((across - left) / (right - left) * (columns * 2 - 1)),
                round((top - up) / (top - bottom) * (rows * 4 - 1)),
            )

        dots: dict[tuple[int, int], int] = {}
        for dot in range(columns * 2):
            across = left + (right - left) * dot / (columns * 2 - 1)
            row, part = divmod(place(across, min(across + slope, peak))[1], 4)
            dots[dot // 2, row] = dots.get((dot // 2, row), 0) | _DOTS[dot % 2][part]
        grid: dict[tuple[int, int], Cell] = {
            cell: (chr(_BRAILLE + bits), palette.style("quiet")) for cell, bits in dots.items()
        }
        marks = [(point, "○", palette.style("time")) for point in points]
        for point, mark, style in [*marks, ((x, y), "●", palette.style("warning", "bold"))]:
            across, down = place(*point)
            grid[across // 2, down // 4] = mark, style
        labels = {0: text.flop_rate(10**top), rows - 1: text.flop_rate(10**bottom)}
        labels[place(x, y)[1] // 4] = text.flop_rate(10**y)
        lines = [
            [
                self.styled(f"{labels.get(row, ''):>{_GUTTER - 1}}▕", "quiet"),
                *joined(grid.get((column, row), (" ", None)) for column in range(columns)),
            ]
            for row in range(rows)
        ]
        axis = ""
        for power in range(left, right):
            if (column := place(power, top)[0] // 2) >= len(axis):
                axis = f"{axis:<{column}}▏{10.0**power:g} "
        return [*lines, [self.styled(f"{'FLOP/byte':>{_GUTTER - 1}} {axis}", "quiet")]]
