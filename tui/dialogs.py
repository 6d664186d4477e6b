"""What opens over a screen: a line to type in, and a sheet to read."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

from rich.cells import cell_len
from rich.segment import Segment
from textual import events
from textual.app import App, ComposeResult
from textual.containers import Horizontal
from textual.notifications import SeverityLevel
from textual.screen import ModalScreen
from textual.widget import Widget
from textual.widgets import Input, Label

from gpuscope.reports.text import cell, cut, fit, printable, wrap
from gpuscope.tui.keys import key
from gpuscope.tui.widgets.drawing import Line
from gpuscope.tui.widgets.listing import Listing

Chapters = Mapping[str, Sequence[tuple[str, str]]]

_WIDEST_TERM = 26
_MOST_LINES = 500
_UNIT = re.compile(r"_(ns|bytes|j|w|pct|mhz)$")


def tell(
    node: Widget | App[Any], words: str, severity: SeverityLevel = "information", seconds: float = 5
) -> None:
    node.notify(printable(words), severity=severity, timeout=seconds, markup=False)


def fields(row: Mapping[str, object], origin_ns: int | None) -> list[tuple[str, str]]:
    """The known values of a row, for a `Sheet`. Each has its unit, so its name needs none."""
    known = ((name, value) for name, value in row.items() if value is not None)
    return [(_UNIT.sub("", n).replace("_", " "), cell(n, value, origin_ns)) for n, value in known]


class Prompt(ModalScreen[str | None]):
    """Asks for a line of text at the foot of the screen. Escape gives `None`."""

    BINDINGS: ClassVar = [
        key("escape", "dismiss(None)", "Cancel"),
        key("enter", "accept", "Accept"),
    ]

    def __init__(
        self, question: str, value: str = "", changed: Callable[[str], object] | None = None
    ) -> None:
        super().__init__()
        self._question, self._changed = question, changed
        self._input = Input(value, compact=True)
        self._input.cursor_blink = False

    def compose(self) -> ComposeResult:
        yield Horizontal(Label(self._question, markup=False), self._input)

    def on_mount(self) -> None:
        self.set_focus(self._input)

    def on_input_changed(self) -> None:
        if self._changed and self.is_active:
            self._changed(self._input.value)

    async def action_accept(self) -> None:
        # Letters that were typed ahead may still be in the input's queue.
        await self._input.wait_for_refresh()
        if self.is_active:
            self.dismiss(self._input.value)


class _Glossary(Listing):
    def __init__(self, chapters: Chapters) -> None:
        super().__init__()
        self._chapters = chapters
        self._last_top = 0

    @property
    def row_count(self) -> int:
        """The cursor is the first line in view, so that every key scrolls."""
        return self._last_top + 1

    def draw(self, width: int, height: int) -> list[Line]:
        terms = [printable(term) for entries in self._chapters.values() for term, _ in entries]
        left = min(max(map(cell_len, terms), default=0), _WIDEST_TERM)
        lines: list[Line] = []
        for title, entries in self._chapters.items():
            lines.append([self.styled(cut(title, width), None, "bold")])
            for term, meaning in entries:
                for index, line in enumerate(wrap(meaning, width - left - 3, _MOST_LINES)):
                    shown = fit("" if index else printable(term), left)
                    lines.append([self.styled(f" {shown}  ", "accent"), Segment(line)])
            lines.append([])
        self._last_top = max(0, len(lines) - 1 - height)
        return lines[min(self.cursor, self._last_top) :]


class Sheet(ModalScreen[None]):
    """Terms and their meanings, under titles."""

    BINDINGS: ClassVar = [key("escape,q,question_mark,i,enter", "dismiss", "Close")]

    def __init__(self, chapters: Chapters) -> None:
        super().__init__()
        self._glossary = _Glossary(chapters)

    def compose(self) -> ComposeResult:
        self._glossary.border_subtitle = "j k scroll · esc closes"
        yield self._glossary

    def on_click(self, event: events.Click) -> None:
        # A key may have closed it while the click was on its way.
        if event.widget is self and self.is_active:
            self.dismiss()
