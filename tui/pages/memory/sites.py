"""The tree of call sites, and the source beside it."""

from typing import ClassVar

import polars as pl
from rich.segment import Segment
from rich.style import Style
from textual.binding import BindingType

from gpuscope.reports import text
from gpuscope.reports.cells import short_site
from gpuscope.tui.ink import pen
from gpuscope.tui.keys import key
from gpuscope.tui.pages.memory.tree import Node
from gpuscope.tui.source import Excerpt
from gpuscope.tui.widgets.drawing import Drawing, Line, bar, cut, padded
from gpuscope.tui.widgets.listing import Listing

_DEEPEST_INDENT = 8


class Sites(Listing):
    BINDINGS: ClassVar[list[BindingType]] = [
        key("enter", "choose", "Show or hide what the row called")
    ]

    def __init__(self) -> None:
        super().__init__(id="sites")
        self._root = Node((), [])
        self._opened: set[tuple[str, ...]] = set()
        self._rows: list[Node] = []

    @property
    def row_count(self) -> int:
        return len(self._rows)

    @property
    def node(self) -> Node | None:
        return self._rows[self.cursor] if self._rows and self.notice is None else None

    def show(self, root: Node, wanted: str | None) -> None:
        """The cursor goes to the call site `wanted`, or else stays on its row."""
        path = (wanted,) if wanted else self._rows[self.cursor].path if self.cursor else None
        self._root = root
        if len(root.children) == 1:
            self._opened.add(root.children[0].path)
        self._rows = list(root.unfolded(self._opened))
        self.notice = None if self._rows else "No block is known to be live here."
        self.move_to(next((n for n, node in enumerate(self._rows) if node.path == path), 0))

    def table(self) -> pl.DataFrame:
        rows = [(n.path[-1], len(n.path) - 1, n.size_bytes, n.blocks) for n in self._rows]
        return pl.DataFrame(rows, ["call_site", "depth", "size_bytes", "blocks"], orient="row")

    def action_choose(self) -> None:
        if (node := self.node) and node.children:
            self._opened ^= {node.path}
            # A frame with one callee holds no choice, so open on to where there is one.
            while node.path in self._opened and len(node.children) == 1:
                node = node.children[0]
                self._opened.add(node.path)
            self._rows = list(self._root.unfolded(self._opened))
            self.redraw()

    def draw(self, width: int, height: int) -> list[Line]:
        ink, lines = self.ink, []
        bar_width = 10 if width >= 60 else 4
        for index in self.in_view(height):
            node = self._rows[index]
            share = node.size_bytes / (self._root.size_bytes or 1)
            indent = "  " * min(len(node.path) - 1, _DEEPEST_INDENT)
            handle = " " if not node.children else "▾" if node.path in self._opened else "▸"
            line = [
                Segment(f"{text.size(node.size_bytes):>9} "),
                Segment(bar(share, bar_width), pen(ink.memory)),
                Segment(f"{f'{node.blocks:,}×':>7}" if width >= 60 else "", ink.dim),
                Segment(f" {indent}{handle} ", ink.dim),
            ]
            room = width - sum(segment.cell_length for segment in line)
            line.append(Segment(cut(short_site(node.path[-1]), room - 1)))
            cursor = ink.cursor(self.has_focus) if index == self.cursor else None
            lines.append(padded(line, width, cursor))
        return lines


class Source(Drawing):
    """The lines around a call site."""

    def __init__(self) -> None:
        super().__init__(id="source")
        self._excerpt: Excerpt | None = None

    def show(self, excerpt: Excerpt) -> None:
        self._excerpt = excerpt
        self.say(None)

    def say(self, notice: str | None) -> None:
        self.set_class(notice is not None, "absent")
        super().say(notice)

    def draw(self, width: int, height: int) -> list[Line]:
        if (excerpt := self._excerpt) is None:
            return []
        ink, height = self.ink, height - 1
        first = excerpt.line - excerpt.first_line - height // 2
        first = max(0, min(first, len(excerpt.lines) - height))
        shown = excerpt.lines[first : first + height]
        plain = [line.plain for line in shown if line.plain.strip()]
        indent = min((len(line) - len(line.lstrip()) for line in plain), default=0)
        digits = len(str(excerpt.first_line + first + height))
        path = text.printable(str(excerpt.path))
        path = path if len(path) < width - 4 else f"…{path[5 - width :]}"
        lines = [[Segment(f" {path} ", ink.dim), Segment("─" * width, pen(ink.rule))]]
        for number, code in enumerate(shown, excerpt.first_line + first):
            here = number == excerpt.line
            line = [
                Segment(
                    f"{'▶' if here else ' '}{number:>{digits}} ",
                    pen(ink.accent) if here else ink.dim,
                )
            ]
            for words, style, _ in code[indent:].render(self.app.console):
                color = (
                    style.color if style and style.color and not style.color.is_default else None
                )
                line.append(Segment(words, Style(color=color)))
            lines.append(padded(line, width, pen(None, ink.band, "bold") if here else None))
        return lines
