"""A headline figure, with a line or two about it and its shape over time."""

from dataclasses import dataclass
from typing import ClassVar

from rich.segment import Segment
from textual.message import Message

from gpuscope.reports.headlines import Headline
from gpuscope.reports.text import cut
from gpuscope.tui.curves import Curves
from gpuscope.tui.keys import key
from gpuscope.tui.scope import Span
from gpuscope.tui.viewport import Viewport
from gpuscope.tui.widgets.drawing import Drawing, Line, joined
from gpuscope.tui.widgets.plot import area


class Tile(Drawing, can_focus=True):
    BINDINGS: ClassVar = [
        key("enter", "choose", "Open the screen behind the figure"),
        key("j,down", "screen.focus_next('Listing')", "Down to the tables"),
    ]

    @dataclass
    class Chosen(Message):
        topic: str

    def __init__(self, topic: str) -> None:
        super().__init__(topic.capitalize())
        self.topic = topic
        self._headline = Headline("", "", [])
        self._curves: Curves | None = None
        self._view = Viewport()

    def show(self, headline: Headline) -> None:
        if self.notice is not None:
            self._curves = None
        self._headline = headline
        self.say(None)

    def show_curves(self, found: tuple[Curves, Span]) -> None:
        self._curves, self._view.span = found
        self.redraw()

    def action_choose(self) -> None:
        self.post_message(self.Chosen(self.topic))

    def on_click(self) -> None:
        self.action_choose()

    def draw(self, width: int, height: int) -> list[Line]:
        headline = self._headline
        figure = self.styled(
            f" {headline.figure} ", "error" if headline.alarming else self.topic, "bold"
        )
        lines = [[figure, Segment(cut(headline.meaning, width - figure.cell_length - 1))]]
        details = [*headline.details, "", ""][: min(2, height - 1 - bool(self._curves))]
        lines += [[self.styled(f" {cut(detail, width - 2)}", "quiet")] for detail in details]
        if self._curves and self._curves.layers and height > len(lines):
            lines += [[]] * (height > 8)
            _, rows = area(self._curves, self._view, width - 2, height - len(lines), self.palette)
            lines += [[Segment(" "), *joined(cells)] for cells in rows]
        return lines
