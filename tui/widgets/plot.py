"""What is drawn against time: a gutter of labels, then a column for each slice of the viewport."""

import math
from dataclasses import dataclass
from typing import Literal

from rich.segment import Segment
from rich.style import Style
from textual import events
from textual.message import Message

from gpuscope.reports.formats import fit
from gpuscope.tui.curves import Curves
from gpuscope.tui.ink import Ink, pen
from gpuscope.tui.viewport import Viewport
from gpuscope.tui.widgets.drawing import Drawing, Line, joined, rising

GUTTER = 12
_SHADES = "█▒░"

Cell = tuple[str, Style | None]


def columns_in(width: int) -> int:
    return max(1, width - GUTTER - 1)


class Plot(Drawing):
    @dataclass
    class Pointed(Message):
        """The mouse acted at a time."""

        how: Literal["press", "drag", "release", "in", "out"]
        time_ns: int

    def __init__(
        self, view: Viewport, heading: str | None = None, *, id: str | None = None
    ) -> None:
        super().__init__(heading, id=id)
        self.view = view

    @property
    def columns(self) -> int:
        return columns_in(self.size.width)

    @property
    def cursor_column(self) -> int:
        return min(self.view.column(self.view.cursor_ns, self.columns), self.columns - 1)

    @property
    def marked_columns(self) -> range:
        if (marked := self.view.marked) is None:
            return range(0)
        first = self.view.column(marked.start_ns, self.columns)
        last = self.view.column(marked.end_ns - 1, self.columns)
        return range(max(first, 0), min(last + 1, self.columns))

    def row(self, label: str, cells: list[Cell], style: Style | None = None) -> Line:
        """A line of cells after its label, with the selection behind and the cursor over them."""
        ink = self.ink
        for column in self.marked_columns:
            glyph, own = cells[column]
            cells[column] = glyph, pen(on=ink.chosen) + own
        glyph, own = cells[self.cursor_column]
        own = own or Style()
        if glyph == " " and not own.reverse:
            cursor = "│", own + pen(ink.text)
        elif not ink.colored:
            cursor = "┃", own
        elif glyph == "█":
            cursor = "│", pen(ink.text) + Style(bgcolor=own.color, bold=True)
        else:
            cursor = glyph, own + pen(ink.text)
        cells[self.cursor_column] = cursor
        return [
            Segment(fit(label, GUTTER - 1, right=True), style or ink.dim),
            Segment(" "),
            *joined(cells),
        ]

    def _report(
        self, how: Literal["press", "drag", "release", "in", "out"], event: events.MouseEvent
    ) -> None:
        column = max(0, min(event.x - GUTTER, self.columns - 1))
        self.post_message(self.Pointed(how, self.view.middle_of(column, self.columns)))

    def on_mouse_down(self, event: events.MouseDown) -> None:
        if event.x >= GUTTER:
            self.capture_mouse()
            self._report("press", event)

    def on_mouse_move(self, event: events.MouseMove) -> None:
        if self.app.mouse_captured is self:
            self._report("drag", event)

    def on_mouse_up(self, event: events.MouseUp) -> None:
        if self.app.mouse_captured is self:
            self.release_mouse()
            self._report("release", event)

    def on_mouse_scroll_up(self, event: events.MouseScrollUp) -> None:
        if event.x >= GUTTER:
            self._report("in", event)

    def on_mouse_scroll_down(self, event: events.MouseScrollDown) -> None:
        if event.x >= GUTTER:
            self._report("out", event)


class Axis(Plot):
    """Ticks at round times, with the cursor, the selection and any marks."""

    SHOWS_DATA = False

    def __init__(self, view: Viewport) -> None:
        super().__init__(view)
        self.marks: list[tuple[int, str, str]] = []
        """A time, a glyph, and the field of `Ink` that colours it."""

    def draw(self, width: int, height: int) -> list[Line]:
        view, ink, columns = self.view, self.ink, self.columns
        column_ns = view.span.length_ns / columns
        least_ns = max(
            1, column_ns * (len(view.clock.instant(view.span.end_ns, 8 * column_ns)) + 4)
        )
        decade = 10 ** math.floor(math.log10(least_ns))
        step_ns = next(decade * n for n in (1, 2, 5, 10) if decade * n >= least_ns)
        cells: list[Cell] = [(" ", ink.dim)] * columns
        first_ns = view.span.start_ns + (view.clock.origin_ns - view.span.start_ns) % step_ns
        for time_ns in range(first_ns, view.span.end_ns, step_ns):
            column, label = (
                view.column(time_ns, columns),
                "▏" + view.clock.instant(time_ns, step_ns),
            )
            label = label if column + len(label) <= columns else "▏"
            cells[column : column + len(label)] = [(glyph, ink.dim) for glyph in label]
        for column in self.marked_columns:
            cells[column] = cells[column][0], pen(ink.caution, None, "reverse")
        for time_ns, glyph, color in self.marks:
            if view.span.start_ns <= time_ns < view.span.end_ns:
                cells[view.column(time_ns, columns)] = glyph, pen(getattr(ink, color), None, "bold")
        zoom = view.bounds.length_ns / view.span.length_ns
        label = "" if zoom == 1 else f"×{zoom:,.0f}" if zoom < 1e7 else f"×{zoom:.0e}"
        return [[Segment(f"{label:>{GUTTER - 1}} ", ink.dim), *joined(cells)]]


def area(
    curves: Curves, view: Viewport, columns: int, rows: int, ink: Ink
) -> tuple[float, list[list[Cell]]]:
    """The value at the top, and the cells of each row from the top down."""
    spans = [view.span_of(column, columns) for column in range(columns)]
    heights = [[curve.over(span) or 0 for span in spans] for curve in curves.layers]
    top = max([curves.least_top, *map(max, heights)]) or 1
    colors = [getattr(ink, curve.color) for curve in curves.layers]

    def cell(column: int, row: int) -> Cell:
        glyphs = [rising(layer[column] / top, rows, row) for layer in heights]
        front = next((layer for layer, glyph in enumerate(glyphs) if glyph != " "), None)
        if front is None:
            return " ", None
        if not ink.colored:
            return glyphs[0] if front == 0 else _SHADES[front], None
        behind = (colors[n] for n in range(front + 1, len(glyphs)) if glyphs[n] in "▇█")
        return glyphs[front], pen(colors[front], next(behind, None))

    return top, [[cell(c, row) for c in range(columns)] for row in reversed(range(rows))]


class Chart(Plot):
    """Curves as filled areas. The heading gives their values at the cursor."""

    def __init__(self, view: Viewport, heading: str, *, id: str | None = None) -> None:
        super().__init__(view, heading, id=id)
        self.curves = Curves([], str)
        self._area: tuple[object, tuple[float, list[list[Cell]]]] = None, (0, [])

    def show(self, curves: Curves) -> None:
        if curves is not self.curves:
            self.curves, self._area = curves, (None, (0, []))
        self.say(None)

    def remark(self) -> Line:
        span, line = self.view.span_of(self.cursor_column, self.columns), []
        for curve, shade in zip(self.curves.layers, _SHADES, strict=False):
            value = curve.over(span)
            line += [
                Segment("■" if self.ink.colored else shade, pen(getattr(self.ink, curve.color))),
                Segment(f" {curve.label} ", self.ink.dim),
                Segment("-  " if value is None else f"{self.curves.unit(value)}  "),
            ]
        return line

    def draw(self, width: int, height: int) -> list[Line]:
        # A move of the cursor leaves the areas as they are.
        state = self.view.span, width, height, self.ink
        if self._area[0] != state:
            self._area = state, area(self.curves, self.view, self.columns, height, self.ink)
        top, rows = self._area[1]
        marked = (0, height // 2) if height >= 8 else (0,)
        labels = {y: top * (height - y) / height for y in marked}
        return [
            self.row(self.curves.unit(labels[y]) if y in labels else "", list(cells))
            for y, cells in enumerate(rows)
        ]
