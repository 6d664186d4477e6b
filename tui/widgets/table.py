"""A section as a table that can be sorted, filtered and saved."""

from dataclasses import replace
from typing import ClassVar

import polars as pl
from rich.cells import cell_len
from rich.segment import Segment
from textual import events

from gpuscope.reports import text
from gpuscope.reports.section import Row, Section
from gpuscope.tui.dialogs import Prompt, Sheet, fields
from gpuscope.tui.keys import key
from gpuscope.tui.widgets import columns
from gpuscope.tui.widgets.columns import GAP, Column
from gpuscope.tui.widgets.drawing import Line, bar, padded
from gpuscope.tui.widgets.listing import Listing

_NOTE_ROWS = 3
_WIDEST_PROSE = 140
_NAMES = ("name", "function", "label", "operator", "module")


class Table(Listing):
    BINDINGS: ClassVar = [
        key("s", "sort(1)", "Sort by the next column"),
        key("S", "sort(-1)", "Sort by the previous column"),
        key("r", "reverse", "Reverse the order"),
        key("slash", "filter", "Filter the rows"),
        key("escape", "unfilter", "Clear the filter"),
        key("i", "inspect", "Show the row in full"),
        key("y", "copy", "Copy the row's name"),
    ]
    HEADER_ROWS = 1

    def __init__(
        self, heading: str | None = None, *, color: str = "time", id: str | None = None
    ) -> None:
        super().__init__(heading, id=id)
        self.section = Section("table", "")
        self._color = color
        self._wanted: list[Column] = []
        self._columns: list[Column] = []
        self._sorted_by: str | None = None
        self._descending = True
        self._words = ""

    def show(self, section: Section) -> None:
        """Show a section. A newer version of it keeps the order, the filter and the cursor."""
        self.section, self._wanted = section, columns.measure(section)
        if all(column.name != self._sorted_by for column in self._wanted):
            self._sorted_by = None
        self.notice = (" ".join(section.notes) or "None.") if section.frame.is_empty() else None
        self._arrange(keep_row=True)

    def exported(self) -> Section:
        return replace(self.section, frame=self.frame)

    def point_at(self, name: str) -> bool:
        """Move to the first row that has this name, if any has."""
        row = self.frame["name"].index_of(name) if "name" in self.frame.columns else None
        if row is not None:
            self.move_to(row)
        return row is not None

    def _arrange(self, *, keep_row: bool = False) -> None:
        row, cursor = (self.row, self.cursor) if keep_row else (None, 0)
        self.frame = columns.matching(self.section.frame, self._words)
        if self._sorted_by:
            self.frame = self.frame.sort(
                self.sort_key(self._sorted_by),
                descending=self._descending,
                nulls_last=True,
                maintain_order=True,
            )
        if not (row and cursor and "name" in row and self.point_at(row["name"])):
            self.move_to(cursor)

    def sort_key(self, column: str) -> pl.Expr:
        return pl.col(column)

    def _sort(self, column: str) -> None:
        numeric = self.frame.clear().select(self.sort_key(column)).dtypes[0].is_numeric()
        self._descending = not self._descending if column == self._sorted_by else numeric
        self._sorted_by = column
        self._arrange()

    def action_sort(self, step: int) -> None:
        if names := [column.name for column in self._wanted]:
            index = names.index(self._sorted_by) + step if self._sorted_by else min(step, 0)
            self._sort(names[index % len(names)])

    def action_reverse(self) -> None:
        if self._sorted_by:
            self._sort(self._sorted_by)
        else:
            self.frame = self.frame.reverse()
            self.move_to(0)

    def filter(self, words: str) -> None:
        self._words = words
        self._arrange()

    async def action_filter(self) -> None:
        before = self._words
        prompt = Prompt("Filter:", before, changed=self.filter)
        await self.app.push_screen(prompt, lambda new: self.filter(before if new is None else new))

    def action_unfilter(self) -> None:
        self._words = ""
        self._arrange(keep_row=True)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action != "unfilter" or bool(self._words)

    async def action_inspect(self) -> None:
        if row := self.row:
            terms = fields(row, self.section.origin_ns) + [("", n) for n in self.section.notes]
            await self.app.push_screen(Sheet({self.section.title: terms}))

    def action_copy(self) -> None:
        if name := next((v for v in (self.row or {}).values() if isinstance(v, str)), None):
            self.app.copy_to_clipboard(text.printable(name))
            self.notify("Sent to the terminal's clipboard.")

    def on_click(self, event: events.Click) -> None:
        end = 0
        for column in self._columns if event.y == self.top else ():
            end += column.room
            if event.x < end:
                self._sort(column.name)
                return

    def draw(self, width: int, height: int) -> list[Line]:
        self._columns = columns.lay_out(
            self._wanted, width, self._sorted_by, self.section.bar_column[0]
        )
        notes = self._prose(width, height) if self.section.prose else self._notes(width, height)
        rows = self.in_view(max(1, height - 1 - len(notes)))
        lines = [self._header(width)]
        shown = self.frame[rows.start : rows.stop].to_dicts()
        cells = [self._cells(column, shown) for column in self._columns]
        for index, *row in zip(rows, *cells, strict=True):
            line = [segment for cell in row for segment in cell]
            style = self.palette.cursor(self.has_focus) if index == self.cursor else None
            lines.append(padded(line, width, style))
        if not rows:
            lines.append([self.styled(" No row matches. Esc clears the filter.", "quiet")])
        return lines + notes

    def _notes(self, width: int, height: int) -> list[Line]:
        """Notes take the room that rows leave, and a line or two of a tall table."""
        room = max(height - 1 - max(self.row_count, 1), min(height // 12, _NOTE_ROWS))
        lines = text.wrap(" ".join(self.section.notes), width - 2, room)
        return [[self.styled(f" {line}", "quiet")] for line in lines if line]

    def _prose(self, width: int, height: int) -> list[Line]:
        """The sentences of the row under the cursor, padded so that nothing moves with it."""
        room = max(height - 1 - self.row_count, height * 3 // 5)
        width = min(width, _WIDEST_PROSE) - 4

        def of(row: Row) -> list[Line]:
            evidence, fix = (row[name] for name in self.section.prose)
            last = text.wrap(f"Fix: {fix}", width, room // 2)
            first = text.wrap(evidence, width, room - len(last))
            lines = [[Segment(f"   {line}")] for line in first]
            return lines + [[self.styled(f"   {line}", "success")] for line in last]

        tallest = max((len(of(row)) for row in self.frame.head(height).to_dicts()), default=0)
        lines = of(self.row) if self.row else []
        return lines + [[]] * (tallest - len(lines))

    def _cells(self, column: Column, rows: list[Row]) -> list[Line]:
        cells = [self.section.cell(column.name, row[column.name]) for row in rows]
        if column.name in _NAMES:
            cells = list(map(text.abridged_apart(cells, column.width).__getitem__, cells))
        return [self._cell(column, row, cell) for row, cell in zip(rows, cells, strict=True)]

    def _cell(self, column: Column, row: Row, shown: str) -> Line:
        value = row[column.name]
        if column.name == "site" and len(shown) > column.width:
            shown = text.short_site(shown)
        shown = text.fit(shown, column.width, right=column.numeric)
        line = [self.styled(f" {shown} ", self.color_of(column.name, row))]
        if column.bar:
            share = (value or 0) / self.section.bar_column[1]
            line.append(self.styled(bar(share, column.bar) + " ", self._color))
        return line

    def color_of(self, column: str, row: Row) -> str | None:
        return "quiet" if row[column] is None else row[column] if column == "severity" else None

    def _header(self, width: int) -> Line:
        line = []
        for column in self._columns:
            chosen = column.name == self._sorted_by
            heading = ("▼" if self._descending else "▲") * chosen + text.printable(column.heading)
            if column is self._columns[-1] and not column.numeric:
                place = f"{min(self.cursor + 1, self.row_count):,}/{self.row_count:,}"
                place = f"/{text.printable(self._words)}  {place}" if self._words else place
                if (room := column.width - cell_len(heading)) > cell_len(place):
                    heading += text.fit(place, room, right=True)
            heading = text.fit(heading, column.width, right=column.numeric)
            heading = f" {heading}{' ' * (column.room - column.width - GAP + 1)}"
            line.append(self.styled(heading, "accent" if chosen else "quiet", "bold"))
        return padded(line, width)
