"""The lines that frame a screen: tabs above it, and the status below."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rich.cells import cell_len
from rich.segment import Segment
from textual import events
from textual.message import Message

from gpuscope.tui.ink import pen
from gpuscope.tui.widgets.drawing import Drawing, Line, bar, cut, width_of


class Tabs(Drawing):
    """A row of names, one of them current, with a caption at the right."""

    SHOWS_DATA = False

    @dataclass
    class Picked(Message):
        index: int

    def __init__(self, names: Sequence[str], *, ruled: bool = False, id: str | None = None) -> None:
        super().__init__(id=id)
        self.names, self.current, self.caption = names, 0, ""
        self._ruled = ruled

    def show(self, current: int) -> None:
        self.current = current
        self.redraw()

    def draw(self, width: int, height: int) -> list[Line]:
        ink = self.ink
        current = pen(ink.accent, None, "bold reverse")
        line = [
            Segment(f" {name} ", current if index == self.current else ink.dim)
            for index, name in enumerate(self.names)
        ]
        room = width - width_of(line)
        caption = f" {cut(self.caption, room - 2)} " if self.caption else " "
        filler = ("─" if self._ruled else " ") * (room - cell_len(caption))
        return [[*line, Segment(filler, pen(ink.rule)), Segment(caption, ink.dim)]]

    def on_click(self, event: events.Click) -> None:
        end = 0
        for index, name in enumerate(self.names):
            end += cell_len(name) + 2
            if event.x < end:
                self.post_message(self.Picked(index))
                return


class Status(Drawing):
    """The keys worth knowing, then what is being read and what is selected."""

    def __init__(self) -> None:
        super().__init__()
        self.hints: Mapping[str, str] = {}
        self.selection = ""
        self.progress: float | None = None

    def draw(self, width: int, height: int) -> list[Line]:
        ink = self.ink
        right: Line = []
        if self.progress is not None:
            right += [Segment(" reading ", ink.dim)]
            right += [Segment(bar(self.progress, 6), pen(ink.accent, ink.chosen)), Segment(" ")]
        if self.selection:
            right.append(Segment(f" {self.selection} ", pen(ink.caution, None, "reverse")))
        left: Line = []
        for keys, meaning in {"?": "help", **self.hints}.items():
            hint = [
                Segment(f" {keys}", pen(ink.accent, None, "bold")),
                Segment(f" {meaning} ", ink.dim),
            ]
            if width_of(left + hint + right) <= width:
                left += hint
        return [[*left, Segment(" " * (width - width_of(left + right))), *right]]
