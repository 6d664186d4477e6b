"""Ranks down and steps across: how long each waited, and who they waited for."""

from dataclasses import dataclass
from typing import ClassVar

import polars as pl
from rich.segment import Segment
from textual import events

from gpuscope.reports import text
from gpuscope.reports.section import Row
from gpuscope.tui.keys import key
from gpuscope.tui.widgets.drawing import Cell, Line, cut, joined
from gpuscope.tui.widgets.listing import Listing
from gpuscope.tui.widgets.plot import GUTTER, columns_in

_SHADES = "·▁▂▄▆"
_WIDEST_STEP = 8
# In every step some rank is last. It is marked if it was late by this share of the longest wait.
_NOTABLY_LATE = 0.25


@dataclass(frozen=True)
class Waits:
    """`Trace.rank_steps`, with steps merged until they fit across the screen."""

    cells: pl.DataFrame
    """A row for each rank and bin, in that order."""
    ranks: list[int]
    bins: int
    top_ns: int

    @classmethod
    def of(cls, steps: pl.DataFrame, width: int) -> "Waits":
        count = max(steps["step"].n_unique(), 1)
        bins = min(count, columns_in(width))
        position = pl.col("step").rank("dense").cast(pl.Int64) - 1
        cells = (
            steps.group_by("rank", bin=position * bins // count)
            .agg(
                pl.min("start_ns"),
                pl.max("end_ns", "wait_ns", "late_ns"),
                first=pl.min("step"),
                last=pl.max("step"),
            )
            .sort("rank", "bin")
        )
        top_ns = cells.select(pl.max("wait_ns")).item() or 0
        return cls(cells, cells["rank"].unique(maintain_order=True).to_list(), bins, top_ns)

    def row(self, index: int) -> dict[int, Row]:
        return {row["bin"]: row for row in self.cells.filter(rank=self.ranks[index]).to_dicts()}


class HeatMap(Listing):
    BINDINGS: ClassVar = [
        key("h,left", "step(-1)", "Previous step"),
        key("l,right", "step(1)", "Next step"),
    ]

    def __init__(self) -> None:
        super().__init__("Waiting in each step", id="waits")
        self._waits = Waits(pl.DataFrame(), [], 1, 0)
        self._bin = 0

    @property
    def row_count(self) -> int:
        return len(self._waits.ranks)

    @property
    def cell(self) -> Row | None:
        return None if self.notice else self._waits.row(self.cursor).get(self._bin)

    def show(self, waits: Waits) -> None:
        """At first, the cursor goes to where a rank was latest."""
        if self.notice and waits.ranks:
            latest = waits.cells.row(waits.cells["late_ns"].arg_max() or 0, named=True)
            self.cursor, self._bin = waits.ranks.index(latest["rank"]), latest["bin"]
        self._waits, self.notice = waits, None if waits.ranks else "No step is known here."
        self.action_step(0)

    def action_step(self, bins: int) -> None:
        self._bin = max(0, min(self._bin + bins, self._waits.bins - 1))
        self.action_move(0)

    def _bin_width(self) -> int:
        return max(1, min(columns_in(self.size.width) // self._waits.bins, _WIDEST_STEP))

    def on_click(self, event: events.Click) -> None:
        if event.x >= GUTTER:
            self.action_step((event.x - GUTTER) // self._bin_width() - self._bin)

    def remark(self) -> Line:
        return [
            self.styled(_SHADES, "time"),
            self.styled(f" up to {text.duration(self._waits.top_ns)}  ", "quiet"),
            self.styled("●", "error"),
            self.styled(" came late", "quiet"),
        ]

    def _glyph(self, cell: Row | None) -> Cell:
        top_ns = self._waits.top_ns or 1
        if cell is None or cell["wait_ns"] is None:
            return " ", None
        if (cell["late_ns"] or 0) >= _NOTABLY_LATE * top_ns:
            return "●", self.palette.style("error")
        shade = round(cell["wait_ns"] / top_ns * (len(_SHADES) - 1))
        return _SHADES[shade], self.palette.style("time" if shade else "rule")

    def draw(self, width: int, height: int) -> list[Line]:
        palette, lines, bin_width = self.palette, [], self._bin_width()
        for index in self.in_view(height - 1):
            row, here = self._waits.row(index), index == self.cursor
            cells = [self._glyph(row.get(column)) for column in range(self._waits.bins)]
            if here:
                cells[self._bin] = cells[self._bin][0], palette.style("foreground", "reverse")
            label = f"rank {self._waits.ranks[index]}".rjust(GUTTER - 1)
            style = palette.style("accent", "reverse") if here else palette.style("quiet")
            wide = ((glyph * bin_width, own) for glyph, own in cells)
            lines.append([Segment(label, style), Segment(" "), *joined(wide)])
        return [*lines, [Segment(f" {cut(self._caption(), width - 2)}")]]

    def _caption(self) -> str:
        if (cell := self.cell) is None:
            return ""
        merged = cell["last"] != cell["first"]
        steps = (
            f"steps {cell['first']:,} to {cell['last']:,}" if merged else f"step {cell['last']:,}"
        )
        most = "up to " * merged
        late = f", and came {most}{text.duration(cell['late_ns'])} late" if cell["late_ns"] else ""
        return (
            f"In {steps}, rank {cell['rank']} waited {most}{text.duration(cell['wait_ns'])}{late}."
        )
