"""Rows with a cursor. Only those in view are drawn, so their number costs nothing."""

from dataclasses import dataclass
from typing import ClassVar

import polars as pl
from rich.segment import Segment
from textual import events
from textual.message import Message

from gpuscope.reports.section import Row, Section
from gpuscope.reports.text import cut
from gpuscope.tui.keys import key
from gpuscope.tui.widgets.drawing import GUTTER, Drawing, Line

_WHEEL_ROWS = 3


class Listing(Drawing, can_focus=True):
    BINDINGS: ClassVar = [
        key("j,down", "move(1)", "Next row"),
        key("k,up", "move(-1)", "Previous row"),
        key("space,ctrl+f,pagedown", "page(1)", "Page down"),
        key("b,ctrl+b,pageup", "page(-1)", "Page up"),
        key("d,ctrl+d", "page(0.5)", "Half a page down"),
        key("u,ctrl+u", "page(-0.5)", "Half a page up"),
        key("g,home", "go(0)", "First row"),
        key("G,end", "go(-1)", "Last row"),
        key("enter", "choose", "Open the row"),
    ]
    HEADER_ROWS = 0

    @dataclass
    class Moved(Message):
        listing: "Listing"

    @dataclass
    class Chosen(Message):
        listing: "Listing"

    def __init__(self, heading: str | None = None, *, id: str | None = None) -> None:
        super().__init__(heading, id=id)
        self.frame = pl.DataFrame()
        self.cursor = self._first = 0

    @property
    def row_count(self) -> int:
        return self.frame.height

    @property
    def row(self) -> Row | None:
        known = self.notice is None and self.cursor < self.frame.height
        return self.frame.row(self.cursor, named=True) if known else None

    def exported(self) -> Section | None:
        return Section(self.id or "rows", "", self.frame) if self.frame.width else None

    def in_view(self, height: int) -> range:
        """The rows to draw, scrolled as little as it takes to include the cursor."""
        first = max(min(self._first, self.cursor), self.cursor - height + 1)
        self._first = max(0, min(first, self.row_count - height))
        return range(self._first, min(self._first + height, self.row_count))

    def move_to(self, row: int) -> None:
        self.cursor = max(0, min(row, self.row_count - 1))
        self.redraw()
        self.post_message(self.Moved(self))

    def action_move(self, rows: int) -> None:
        self.move_to(self.cursor + rows)

    def action_page(self, pages: float) -> None:
        rows = round(pages * max(2, self.size.height - self.top - self.HEADER_ROWS))
        self._first += rows
        self.action_move(rows)

    def action_go(self, row: int) -> None:
        self.move_to(row if row >= 0 else self.row_count + row)

    def action_choose(self) -> None:
        if self.row_count and self.notice is None:
            self.post_message(self.Chosen(self))

    def on_click(self, event: events.Click) -> None:
        row = self._first + event.y - self.top - self.HEADER_ROWS
        if self._first <= row < self.row_count:
            self.move_to(row)
            if event.chain == 2:
                self.action_choose()

    def on_mouse_scroll_down(self) -> None:
        self.action_move(_WHEEL_ROWS)

    def on_mouse_scroll_up(self) -> None:
        self.action_move(-_WHEEL_ROWS)


class CaptionedRows(Listing):
    """A line for each row of a frame, over a caption for the row under the cursor."""

    def draw_row(self, row: Row, here: bool, width: int) -> Line:
        raise NotImplementedError

    def caption(self, row: Row) -> str:
        raise NotImplementedError

    def row_label(self, label: str, here: bool) -> Line:
        style = self.palette.style("accent", "reverse") if here else None
        return [Segment(label.rjust(GUTTER - 1), style), Segment(" ")]

    def show_rows(self, frame: pl.DataFrame, if_empty: str) -> None:
        self.frame, self.notice = frame, if_empty if frame.is_empty() else None
        self.move_to(self.cursor)

    def draw(self, width: int, height: int) -> list[Line]:
        rows = ((n, self.frame.row(n, named=True)) for n in self.in_view(max(height - 1, 1)))
        lines = [self.draw_row(row, index == self.cursor, width) for index, row in rows]
        lines += [[]] * (0 if self.most_rows else height - 1 - len(lines))
        words = (
            f"{self.cursor + 1:,}/{self.row_count:,} · {self.caption(self.row)}" if self.row else ""
        )
        return [*lines, [self.styled(f" {cut(words, width - 2)}", "quiet")]]
