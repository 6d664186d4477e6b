"""The help and the command palette. Both list the bindings that apply where the user is."""

from collections.abc import Callable, Iterator
from functools import partial

from textual.binding import Binding
from textual.command import DiscoveryHit, Hit, Hits, Provider
from textual.content import Content
from textual.dom import DOMNode
from textual.screen import Screen

from gpuscope.tui.dialogs import Chapters
from gpuscope.tui.keys import bindings_of, shown
from gpuscope.tui.page import Page

_MOUSE = [
    ("click", "Choose a tab or a row, sort by a heading, or put the cursor at a time"),
    ("wheel", "Scroll rows, or zoom a chart"),
    ("drag", "Select a span of a chart"),
]


def _in_reach(screen: Screen[object]) -> Iterator[tuple[DOMNode, Binding]]:
    """The page's bindings first, then those of the widgets in it, then the app's."""
    chain = list((screen.focused or screen).ancestors_with_self)
    for node in sorted(chain, key=lambda node: not isinstance(node, Page)):
        yield from ((node, binding) for binding in bindings_of(node))


def help_for(screen: Screen[object], page: Page) -> Chapters:
    chapters: dict[str, list[tuple[str, str]]] = {page.TITLE: [], "Everywhere": []}
    for node, binding in _in_reach(screen):
        title = "Everywhere" if node is screen.app else page.TITLE
        chapters[title].append((shown(binding), binding.description))
    return {**chapters, "Mouse": _MOUSE}


class Commands(Provider):
    def _commands(self) -> Iterator[tuple[str, Callable[[], object]]]:
        for node, binding in _in_reach(self.screen):
            if not binding.action.startswith(("move", "page", "go(", "step", "command_palette")):
                run = partial(self.app.run_action, binding.action, node)
                yield f"{binding.description}  ({shown(binding)})", run

    async def discover(self) -> Hits:
        for name, run in self._commands():
            yield DiscoveryHit(Content(name), run, text=name)

    async def search(self, query: str) -> Hits:
        matcher = self.matcher(query)
        for name, run in self._commands():
            if score := matcher.match(name):
                yield Hit(score, Content(name), run, text=name)
