"""Operations down and an object's bytes across: how often each part was touched."""

from typing import ClassVar

import polars as pl
from rich.segment import Segment
from textual import events

from gpuscope.reports import text
from gpuscope.reports.memory import waste
from gpuscope.reports.section import Row, Section
from gpuscope.tui.keys import key
from gpuscope.tui.widgets.drawing import Cell, Line, joined
from gpuscope.tui.widgets.listing import CaptionedRows

_MODE_WIDTH = 5
_VERBS = {"r": "read", "w": "wrote", "rw": "read and wrote", "?": "may have used"}


class AccessMap(CaptionedRows):
    BINDINGS: ClassVar = [
        key("h,left", "step(-1)", "Earlier bytes"),
        key("l,right", "step(1)", "Later bytes"),
    ]

    def __init__(self) -> None:
        super().__init__("Accesses", id="accesses")
        self.cells = pl.DataFrame()
        """The rows of `Trace.memory_heatmap`."""
        self._top, self._column = 0.0, 0

    def show(self, cells: pl.DataFrame) -> None:
        self.cells, self._top = cells, waste.most_touches(cells)
        self.cursor = self._column = 0
        self.show_rows(waste.steps(cells), "No operation is known to touch it.")

    def exported(self) -> Section:
        return Section("heatmap", "", self.cells)

    def _gutter(self) -> int:
        return max(12, min(self.size.width // 4, 44)) + _MODE_WIDTH + 1

    def _columns(self) -> int:
        return max(1, self.size.width - self._gutter() - 1)

    def _parts(self, step: Row, column: int) -> slice:
        """The buckets under a column of the screen."""
        count, columns = len(step["touches"]), self._columns()
        first = column * count // columns
        return slice(first, max(first + 1, (column + 1) * count // columns))

    def _touches(self, step: Row, column: int) -> float | None:
        """The hottest of them, so that a small hot spot does not vanish."""
        under: list[float | None] = step["touches"][self._parts(step, column)]
        return max((cell for cell in under if cell), default=None if None in under else 0.0)

    def action_step(self, columns: int) -> None:
        self._column = max(0, min(self._column + columns, self._columns() - 1))
        self.redraw()

    def on_click(self, event: events.Click) -> None:
        self.action_step(event.x - self._gutter() - self._column)

    def remark(self) -> Line:
        legend = [self.styled(waste.SHADES, "memory"), Segment(f" to {text.number(self._top)}× ")]
        uncounted = self.row_count > 0 and self.cells["touches"].has_nulls()
        return (
            legend * (self._top > 0)
            + [self.styled(f" {waste.UNCOUNTED} not counted", "quiet")] * uncounted
        )

    def _cell(self, touches: float | None) -> Cell:
        color = "memory" if touches else "quiet" if touches is None else "rule"
        return waste.glyph(touches, self._top), self.palette.style(color)

    def draw_row(self, row: Row, here: bool, width: int) -> Line:
        cells = [self._cell(self._touches(row, column)) for column in range(self._columns())]
        self._column = min(self._column, len(cells) - 1)
        if here := here and self.has_focus:
            cells[self._column] = "◆", self.palette.style("accent", "reverse")
        room, style = self._gutter() - _MODE_WIDTH - 1, self.palette.cursor(True) if here else None
        name = Segment(text.fit(text.cut(waste.step_name(row), room), room), style)
        return [Segment(" "), name, self.styled(f" {row['mode']:<4}", "quiet"), *joined(cells)]

    def caption(self, step: Row) -> str:
        if not self.has_focus:
            return "Operations go down, and the object's bytes across. Tab reads the counts."
        parts, touches = self._parts(step, self._column), self._touches(step, self._column)
        start = step["offset_bytes"][parts.start]
        span = f"{text.size(sum(step['size_bytes'][parts]))} at {text.size(start)}"
        if touches is None:
            verb = _VERBS[step["mode"]]
            return f"it {verb} the object. `--accesses addresses` says where."
        often = f"touched up to {text.number(touches)}× a byte" if touches else "untouched"
        return f"{span}: {often}" + ", in a sample" * (not step["exact"])
