"""Several widgets in one place, with tabs to choose among them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import BindingType
from textual.containers import Vertical
from textual.message import Message
from textual.widget import Widget

from gpuscope.tui.keys import key
from gpuscope.tui.widgets.bars import Tabs


class Views(Vertical):
    BINDINGS: ClassVar[list[BindingType]] = [
        key("t", "turn(1)", "Next view"),
        key("T", "turn(-1)", "Previous view"),
    ]

    @dataclass
    class Turned(Message):
        pass

    def __init__(self, views: Mapping[str, Widget]) -> None:
        super().__init__()
        self._views = views
        self.tabs = Tabs(list(views), ruled=True)
        for widget in list(views.values())[1:]:
            widget.display = False

    @property
    def current(self) -> str:
        return self.tabs.names[self.tabs.current]

    @property
    def widget(self) -> Widget:
        return self._views[self.current]

    def compose(self) -> ComposeResult:
        yield self.tabs
        yield from self._views.values()

    def turn_to(self, name: str) -> None:
        if name != self.current:
            had_focus = self.has_focus_within
            self.tabs.show(self.tabs.names.index(name))
            for widget in self._views.values():
                widget.display = widget is self.widget
            if had_focus:
                inside = self.widget.walk_children(Widget, with_self=True)
                self.screen.set_focus(next(widget for widget in inside if widget.can_focus))
            self.post_message(self.Turned())

    def action_turn(self, step: int) -> None:
        self.turn_to(self.tabs.names[(self.tabs.current + step) % len(self._views)])

    def on_tabs_picked(self, event: Tabs.Picked) -> None:
        event.stop()
        self.turn_to(self.tabs.names[event.index])
