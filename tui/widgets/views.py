"""Several widgets in one place, with tabs to choose among them."""

from collections.abc import Iterable, Mapping
from typing import ClassVar

from textual.app import ComposeResult
from textual.containers import Horizontal, Vertical
from textual.message import Message
from textual.widget import Widget
from textual.widgets import Label, Tab, Tabs

from gpuscope.reports.catalog import Entry
from gpuscope.reports.text import printable
from gpuscope.tui.keys import key
from gpuscope.tui.widgets.table import Table


class TabBar(Horizontal):
    """Textual's tabs in one line, with a caption at the right."""

    def __init__(self, names: Iterable[str], id: str | None = None) -> None:
        self.names = list(names)
        self._tabs = Tabs(*(Tab(name, id=f"tab{n}") for n, name in enumerate(self.names)))
        self._tabs.can_focus, self._caption = False, Label(markup=False)
        self._tabs.styles.width = sum(len(name) + 2 for name in self.names)
        super().__init__(self._tabs, self._caption, id=id)

    @property
    def index(self) -> int:
        return int(self._tabs.active.removeprefix("tab") or 0)

    def show(self, index: int) -> None:
        self._tabs.active = f"tab{index}"

    def set_caption(self, words: str) -> None:
        if self._caption.content != (words := printable(words)):
            self._caption.update(words)


class Views(Vertical):
    BINDINGS: ClassVar = [key("t", "turn(1)", "Next view"), key("T", "turn(-1)", "Previous view")]

    class Turned(Message):
        pass

    def __init__(self, views: Mapping[str, Widget]) -> None:
        super().__init__()
        self.views, self.tabs, self.current = views, TabBar(views), next(iter(views))
        for name, widget in views.items():
            widget.display = name == self.current

    def compose(self) -> ComposeResult:
        yield from (self.tabs, *self.views.values())

    def turn_to(self, name: str) -> None:
        if name != self.current:
            had_focus, before, widget = self.has_focus_within, self.current, self.views[name]
            self.current, self.views[before].display, widget.display = name, False, True
            self.tabs.show(self.tabs.names.index(name))
            if had_focus:
                inside = widget.walk_children(Widget, with_self=True)
                self.screen.set_focus(next(widget for widget in inside if widget.can_focus))
            self.post_message(self.Turned())

    def action_turn(self, step: int) -> None:
        self.turn_to(self.tabs.names[(self.tabs.index + step) % len(self.views)])

    def on_tabs_tab_activated(self, event: Tabs.TabActivated) -> None:
        event.stop()
        self.turn_to(self.tabs.names[self.tabs.index])


class SectionViews(Views):
    """A table for each entry of the catalog that has a tab."""

    def __init__(self, entries: Mapping[str, Entry], color: str = "time") -> None:
        self.builders = {entry.tab: entry.build for entry in entries.values() if entry.tab}
        self.tables = {tab: Table(color=color) for tab in self.builders}
        super().__init__(self.tables)

    @property
    def table(self) -> Table:
        return self.tables[self.current]
