"""What is drawn against time: a gutter of labels, then a column for each slice of the viewport."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

from rich.segment import Segment
from rich.style import Style
from textual import events
from textual.message import Message

from gpuscope.reports.text import fit
from gpuscope.tui.curves import Curves
from gpuscope.tui.palette import Palette
from gpuscope.tui.viewport import Viewport
from gpuscope.tui.widgets.drawing import GUTTER, Cell, Drawing, Line, eighths, joined, upright

Gesture = Literal["press", "drag", "release", "in", "out"]

_SHADES = "█▒░"


def columns_in(width: int) -> int:
    return max(1, width - GUTTER - 1)


def _under_cursor(cell: Cell, palette: Palette) -> Cell:
    glyph, own = cell[0], cell[1] or Style()
    if glyph == " " and not own.reverse:
        return "│", own + palette.style("foreground")
    if not palette.colored and not own.reverse:
        return "┃", None
    if glyph == "█" and own.color:
        bright = sum(own.color.get_truecolor()) > 3 * 128
        return "┃", Style(color="#000000" if bright else "#ffffff", bgcolor=own.color)
    return glyph, own + (
        palette.style("foreground") if palette.colored else palette.style(None, "not reverse")
    )


class Plot(Drawing):
    @dataclass
    class Pointed(Message):
        """The mouse acted at a time."""

        how: Gesture
        time_ns: int

    def __init__(self, view: Viewport, heading: str | None = None) -> None:
        super().__init__(heading)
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

    def overlaid(self, rows: Iterable[tuple[Segment, Sequence[Cell]]]) -> list[Line]:
        """Rows of cells after their labels, with the selection behind and the cursor over them."""
        palette, marked, cursor = self.palette, self.marked_columns, self.cursor_column
        chosen, quiet, lines = palette.style(on="selection"), palette.style("quiet"), []
        for label, row in rows:
            cells = list(row)
            for column in marked:
                cells[column] = cells[column][0], chosen + cells[column][1]
            cells[cursor] = _under_cursor(cells[cursor], palette)
            words = fit(label.text, GUTTER - 1, right=True)
            lines.append([Segment(words, label.style or quiet), Segment(" "), *joined(cells)])
        return lines

    def _report(self, how: Gesture, event: events.MouseEvent) -> None:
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
    marks: Sequence[tuple[int, str, str]] = ()
    """A time, a glyph, and its colour's role."""

    def draw(self, width: int, height: int) -> list[Line]:
        view, palette, columns = self.view, self.palette, self.columns
        column_ns = view.span.length_ns / columns
        least_ns = max(
            1, column_ns * (len(view.clock.instant(view.span.end_ns, 8 * column_ns)) + 4)
        )
        decade = 10 ** math.floor(math.log10(least_ns))
        step_ns = next(decade * n for n in (1, 2, 5, 10) if decade * n >= least_ns)
        quiet = palette.style("quiet")
        cells: list[Cell] = [(" ", quiet)] * columns
        marks = {view.column(at, columns): (glyph, color) for at, glyph, color in self.marks}
        first_ns = view.span.start_ns + (view.clock.origin_ns - view.span.start_ns) % step_ns
        for time_ns in range(first_ns, view.span.end_ns, step_ns):
            column = view.column(time_ns, columns)
            label = f"▏{view.clock.instant(time_ns, step_ns)}"
            end = column + len(label)
            label = "▏" if end > columns or any(column < at < end for at in marks) else label
            cells[column : column + len(label)] = [(glyph, quiet) for glyph in label]
        for column in self.marked_columns:
            cells[column] = cells[column][0], palette.style("warning", "reverse")
        for column, (glyph, color) in marks.items():
            if 0 <= column < columns:
                cells[column] = glyph, palette.style(color, "bold")
        zoom = view.bounds.length_ns / view.span.length_ns
        label = "" if zoom == 1 else f"×{zoom:,.0f}" if zoom < 1e7 else f"×{zoom:.0e}"
        return [[self.styled(f"{label:>{GUTTER - 1}} ", "quiet"), *joined(cells)]]


@lru_cache(maxsize=4096)
def _stacked(
    heights: tuple[int, ...], colors: tuple[str, ...], rows: int, palette: Palette
) -> list[Cell]:
    """A column of bars, each in front of the next, from the top down."""
    cells: list[Cell] = []
    for glyphs in zip(*(upright(height, rows) for height in heights), strict=True):
        front = next((layer for layer, glyph in enumerate(glyphs) if glyph != " "), None)
        if front is None:
            cells.append((" ", None))
        elif not palette.colored:
            cells.append((_SHADES[front] if front else glyphs[0], None))
        else:
            behind = (colors[n] for n in range(front + 1, len(glyphs)) if glyphs[n] in "▇█")
            cells.append((glyphs[front], palette.style(colors[front], on=next(behind, None))))
    return cells


def area(
    curves: Curves, view: Viewport, columns: int, rows: int, palette: Palette
) -> tuple[float, list[tuple[Cell, ...]]]:
    """The value at the top, and the cells of each row from the top down."""
    spans = [view.span_of(column, columns) for column in range(columns)]
    layers = [[curve.over(span) or 0 for span in spans] for curve in curves.layers]
    top = max([curves.least_top, *map(max, layers)]) or 1
    heights = (
        [eighths(value / top, rows) for value in layer] for layer in layers or [[0] * columns]
    )
    colors = tuple(curve.color for curve in curves.layers)
    stacks = (_stacked(column, colors, rows, palette) for column in zip(*heights, strict=True))
    return top, list(zip(*stacks, strict=True))


class Chart(Plot):
    """Curves as filled areas. The heading gives their values at the cursor."""

    def __init__(self, view: Viewport, heading: str) -> None:
        super().__init__(view, heading)
        self.curves = Curves([], str)
        self._area: tuple[object, tuple[float, list[tuple[Cell, ...]]]] = None, (0, [])

    def show(self, curves: Curves) -> None:
        if curves is not self.curves:
            self.curves, self._area = curves, (None, (0, []))
        self.say(None)

    def remark(self) -> Line:
        span, line = self.view.span_of(self.cursor_column, self.columns), []
        for curve, shade in zip(self.curves.layers, _SHADES, strict=False):
            value = curve.over(span)
            line += [
                self.styled("■" if self.palette.colored else shade, curve.color),
                self.styled(f" {curve.label} ", "quiet"),
                Segment("-  " if value is None else f"{self.curves.unit(value)}  "),
            ]
        return line

    def draw(self, width: int, height: int) -> list[Line]:
        # A move of the cursor leaves the areas as they are.
        state = self.view.span, width, height, self.palette
        if self._area[0] != state:
            self._area = state, area(self.curves, self.view, self.columns, height, self.palette)
        top, rows = self._area[1]
        marked = (0, height // 2) if height >= 8 else (0,)
        labels = {y: self.curves.unit(top * (height - y) / height) for y in marked}
        return self.overlaid((Segment(labels.get(y, "")), row) for y, row in enumerate(rows))
