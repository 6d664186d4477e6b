"""Ranks down and steps across: how long each waited, and who they waited for."""

from typing import ClassVar

import polars as pl
from textual import events

from gpuscope.reports import text
from gpuscope.reports.section import Row
from gpuscope.tui.keys import key
from gpuscope.tui.widgets.drawing import GUTTER, Cell, Line, joined
from gpuscope.tui.widgets.listing import CaptionedRows
from gpuscope.tui.widgets.plot import columns_in

_SHADES = "·▁▂▄▆"
_WIDEST_STEP = 8
# In every step some rank is last. It is marked if it was late by this share of the longest wait.
_NOTABLY_LATE = 0.25


def binned(steps: pl.DataFrame, width: int) -> pl.DataFrame:
    """`Trace.rank_steps`, with steps merged into as many bins as fit across the screen."""
    count = max(steps["step"].n_unique(), 1)
    position = pl.col("step").rank("dense").cast(pl.Int64) - 1
    groups = steps.group_by("rank", bin=position * min(count, columns_in(width)) // count)
    times = pl.min("start_ns"), pl.max("end_ns", "wait_ns", "late_ns")
    return groups.agg(*times, first=pl.min("step"), last=pl.max("step")).sort("rank", "bin")


class HeatMap(CaptionedRows):
    BINDINGS: ClassVar = [
        key("h,left", "step(-1)", "Previous step"),
        key("l,right", "step(1)", "Next step"),
    ]

    def __init__(self) -> None:
        super().__init__("Waiting in each step", id="waits")
        self._cells = pl.DataFrame()
        self._bin, self._bins, self._top_ns = 0, 1, 0

    def _of(self, row: Row) -> dict[int, Row]:
        return {cell["bin"]: cell for cell in self._cells.filter(rank=row["rank"]).to_dicts()}

    @property
    def cell(self) -> Row | None:
        return self.row and self._of(self.row).get(self._bin)

    def exported(self) -> None:
        return None

    def show(self, cells: pl.DataFrame) -> None:
        """Show `binned` steps. At first, the cursor goes to where a rank was latest."""
        ranks = cells.select("rank").unique(maintain_order=True)
        if self.notice and cells.height:
            latest = cells.row(cells["late_ns"].arg_max() or 0, named=True)
            self.cursor, self._bin = ranks["rank"].index_of(latest["rank"]) or 0, latest["bin"]
        self._cells, self._bins = cells, max(cells["bin"].n_unique(), 1)
        self._top_ns = cells.select(pl.max("wait_ns")).item() or 0
        self.show_rows(ranks, "No step is known here.")
        self.action_step(0)

    def action_step(self, bins: int) -> None:
        self._bin = max(0, min(self._bin + bins, self._bins - 1))
        self.redraw()

    def _bin_width(self) -> int:
        return max(1, min(columns_in(self.size.width) // self._bins, _WIDEST_STEP))

    def on_click(self, event: events.Click) -> None:
        if event.x >= GUTTER:
            self.action_step((event.x - GUTTER) // self._bin_width() - self._bin)

    def remark(self) -> Line:
        waits = (
            self.styled(_SHADES, "time"),
            self.styled(f" up to {text.duration(self._top_ns)}  ", "quiet"),
        )
        return [*waits, self.styled("●", "error"), self.styled(" came late", "quiet")]

    def _glyph(self, cell: Row | None) -> Cell:
        if cell is None or cell["wait_ns"] is None:
            return " ", None
        if (cell["late_ns"] or 0) >= _NOTABLY_LATE * (self._top_ns or 1):
            return "●", self.palette.style("error")
        shade = round(cell["wait_ns"] / (self._top_ns or 1) * (len(_SHADES) - 1))
        return _SHADES[shade], self.palette.style("time" if shade else "rule")

    def draw_row(self, row: Row, here: bool, width: int) -> Line:
        cells = [*map(self._glyph, map(self._of(row).get, range(self._bins)))]
        if here:
            cells[self._bin] = cells[self._bin][0], self.palette.style("foreground", "reverse")
        wide = ((glyph * self._bin_width(), style) for glyph, style in cells)
        return [*self.row_label(f"rank {row['rank']}", here), *joined(wide)]

    def caption(self, row: Row) -> str:
        if (cell := self.cell) is None:
            return ""
        first, last, most = cell["first"], cell["last"], "up to " * (cell["last"] != cell["first"])
        steps = f"steps {first:,} to {last:,}" if most else f"step {last:,}"
        late = f", and came {most}{text.duration(cell['late_ns'])} late" if cell["late_ns"] else ""
        return (
            f"In {steps}, rank {row['rank']} waited {most}{text.duration(cell['wait_ns'])}{late}."
        )
