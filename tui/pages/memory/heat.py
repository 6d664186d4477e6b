"""Operations down and an object's bytes across: how often each part was touched."""

from typing import Any, ClassVar

import polars as pl
from rich.segment import Segment
from textual import events
from textual.binding import BindingType

from gpuscope.reports import text
from gpuscope.reports.formats import fit
from gpuscope.reports.memory import waste
from gpuscope.tui.ink import pen
from gpuscope.tui.keys import key
from gpuscope.tui.widgets.drawing import Cell, Line, cut, joined
from gpuscope.tui.widgets.listing import Listing

_MODE_WIDTH = 5
_VERBS = {"r": "read", "w": "wrote", "rw": "read and wrote", "?": "may have used"}


class AccessMap(Listing):
    BINDINGS: ClassVar[list[BindingType]] = [
        key("h,left", "step(-1)", "Earlier bytes"),
        key("l,right", "step(1)", "Later bytes"),
    ]

    def __init__(self) -> None:
        super().__init__("Accesses", id="accesses")
        self.cells = pl.DataFrame()
        """The rows of `Trace.memory_heatmap`."""
        self._steps: list[dict[str, Any]] = []
        self._top = 0.0
        self._column = 0

    @property
    def row_count(self) -> int:
        return len(self._steps)

    def show(self, cells: pl.DataFrame) -> None:
        self.cells, self._steps = cells, waste.steps(cells).to_dicts()
        self.notice = None if self._steps else "No operation is known to touch it."
        self._column = 0
        self.move_to(0)

    def _gutter(self) -> int:
        return max(12, min(self.size.width // 4, 44)) + _MODE_WIDTH + 1

    def _columns(self) -> int:
        return max(1, self.size.width - self._gutter() - 1)

    def _parts(self, step: dict[str, Any], column: int) -> slice:
        """The buckets under a column of the screen."""
        count, columns = len(step["touches"]), self._columns()
        first = column * count // columns
        return slice(first, max(first + 1, (column + 1) * count // columns))

    def _touches(self, step: dict[str, Any], column: int) -> float | None:
        """The hottest of them, so that a small hot spot does not vanish."""
        under: list[float | None] = step["touches"][self._parts(step, column)]
        return max((cell for cell in under if cell), default=None if None in under else 0.0)

    def action_step(self, columns: int) -> None:
        self._column = max(0, min(self._column + columns, self._columns() - 1))
        self.redraw()

    def on_click(self, event: events.Click) -> None:
        self.action_step(event.x - self._gutter() - self._column)

    def remark(self) -> Line:
        ink, top = self.ink, waste.hottest(self.cells) if self._steps else 0
        legend = [Segment(waste.SHADES, pen(ink.memory)), Segment(f" to {text.number(top)}× ")]
        uncounted = any(None in step["touches"] for step in self._steps)
        return (
            legend * (top > 0) + [Segment(f" {waste.UNCOUNTED} not counted", ink.dim)] * uncounted
        )

    def _cell(self, touches: float | None) -> Cell:
        color = self.ink.memory if touches else self.ink.quiet if touches is None else self.ink.rule
        return waste.glyph(touches, self._top), pen(color)

    def draw(self, width: int, height: int) -> list[Line]:
        if not self._steps:
            return []
        ink, lines, columns = self.ink, [], self._columns()
        self._top, self._column = waste.hottest(self.cells), min(self._column, columns - 1)
        for index in self.in_view(max(height - 1, 1)):
            step, here = self._steps[index], index == self.cursor and self.has_focus
            cells = [self._cell(self._touches(step, column)) for column in range(columns)]
            if here:
                cells[self._column] = "◆", pen(ink.accent, None, "reverse")
            room = self._gutter() - _MODE_WIDTH - 1
            name = Segment(
                fit(cut(waste.step_name(step), room), room), ink.cursor(True) if here else None
            )
            lines.append(
                [Segment(" "), name, Segment(f" {step['mode']:<4}", ink.dim), *joined(cells)]
            )
        return [*lines, [Segment(f" {cut(self._caption(), width - 2)}", ink.dim)]]

    def _caption(self) -> str:
        step = self._steps[self.cursor]
        place = f"{self.cursor + 1:,}/{self.row_count:,}"
        if not self.has_focus:
            return "Operations go down, and the object's bytes across. Tab reads the counts."
        parts, touches = self._parts(step, self._column), self._touches(step, self._column)
        start = step["offset_bytes"][parts.start]
        span = f"{text.size(sum(step['size_bytes'][parts]))} at {text.size(start)}"
        if touches is None:
            verb = _VERBS[step["mode"]]
            return f"{place} · it {verb} the object. `--accesses addresses` says where."
        often = f"touched up to {text.number(touches)}× a byte" if touches else "untouched"
        return f"{place} · {span}: {often}" + ", in a sample" * (not step["exact"])
