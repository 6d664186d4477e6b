"""The help and the command palette. Both list the bindings that apply where the user is."""

from collections.abc import Iterator
from functools import partial

from textual.app import SystemCommand
from textual.binding import Binding
from textual.dom import DOMNode
from textual.keys import format_key
from textual.screen import Screen

from gpuscope.tui.dialogs import Chapters
from gpuscope.tui.page import Page

_MOUSE = [
    ("click", "Choose a tab or a row, sort by a heading, or put the cursor at a time"),
    ("wheel", "Scroll rows, or zoom a chart"),
    ("drag", "Select a span of a chart"),
]


def _keys(binding: Binding) -> str:
    names = " ".join(map(format_key, binding.key.split(",")))
    return names.replace("ctrl+", "^").replace("escape", "esc")


def _in_reach(screen: Screen[object]) -> Iterator[tuple[DOMNode, Binding]]:
    """The page's bindings first, then those of the widgets in it, then the app's."""
    chain = list((screen.focused or screen).ancestors_with_self)
    for node in sorted(chain, key=lambda node: not isinstance(node, Page)):
        ours = (cls for cls in type(node).__mro__[::-1] if cls.__module__.startswith("gpuscope."))
        by_key = {each.key: each for cls in ours for each in vars(cls).get("BINDINGS", ())}
        yield from ((node, binding) for binding in by_key.values())


def help_for(screen: Screen[object], page: Page) -> Chapters:
    chapters: dict[str, list[tuple[str, str]]] = {page.TITLE: [], "Everywhere": []}
    for node, binding in _in_reach(screen):
        title = "Everywhere" if node is screen.app else page.TITLE
        chapters[title].append((_keys(binding), binding.description))
    return {**chapters, "Mouse": _MOUSE}


def commands(screen: Screen[object]) -> Iterator[SystemCommand]:
    for node, binding in _in_reach(screen):
        if not binding.action.startswith(("move", "page", "go(", "step", "command_palette")):
            run = partial(screen.app.run_action, binding.action, node)
            yield SystemCommand(
                f"{binding.description}  ({_keys(binding)})".replace("[", r"\["), "", run
            )
