"""The tree of call sites, and the source beside it."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import ClassVar

import polars as pl
from rich.segment import Segment
from rich.style import Style

from gpuscope.reports import text
from gpuscope.reports.section import Section
from gpuscope.tui import jobs
from gpuscope.tui.keys import key
from gpuscope.tui.pages.memory.tree import Node, file_and_line
from gpuscope.tui.source import Excerpt, excerpt
from gpuscope.tui.widgets.drawing import Drawing, Line, bar, padded, width_of
from gpuscope.tui.widgets.listing import Listing

_DEEPEST_INDENT = 8


class Sites(Listing):
    BINDINGS: ClassVar = [key("enter", "choose", "Show or hide what the row called")]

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

    def exported(self) -> Section:
        rows = [(n.path[-1], len(n.path) - 1, n.size_bytes, n.blocks) for n in self._rows]
        names = ["call_site", "depth", "size_bytes", "blocks"]
        return Section("call_sites", "", pl.DataFrame(rows, names, orient="row"))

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
        lines = []
        bar_width = 10 if width >= 60 else 4
        for index in self.in_view(height):
            node = self._rows[index]
            share = node.size_bytes / (self._root.size_bytes or 1)
            indent = "  " * min(len(node.path) - 1, _DEEPEST_INDENT)
            handle = " " if not node.children else "▾" if node.path in self._opened else "▸"
            line = [
                Segment(f"{text.size(node.size_bytes):>9} "),
                self.styled(bar(share, bar_width), "memory"),
                self.styled(f"{f'{node.blocks:,}×':>7}" if width >= 60 else "", "quiet"),
                self.styled(f" {indent}{handle} ", "quiet"),
            ]
            room = width - width_of(line)
            line.append(Segment(text.cut(text.short_site(node.path[-1]), room - 1)))
            cursor = self.palette.cursor(self.has_focus) if index == self.cursor else None
            lines.append(padded(line, width, cursor))
        return lines


class Source(Drawing):
    """The lines around a call site."""

    def __init__(self) -> None:
        super().__init__(id="source")
        self._excerpt: Excerpt | None = None

    def open(self, frame: str, traces: Sequence[Path], otherwise: str) -> None:
        """Show a frame's source, which may lie beside the traces, or else say `otherwise`."""
        if not (place := file_and_line(frame)):
            self.workers.cancel_node(self)
            self.say(otherwise)
            return
        folders = [Path.cwd(), *(path.parent for path in traces[:1])]
        theme = "github-dark" if self.app.current_theme.dark else "default"
        read = partial(excerpt, *place, folders, theme)
        jobs.start(self, read, self._show, lambda error: self.say(str(error)))

    def _show(self, found: Excerpt) -> None:
        self._excerpt = found
        self.say(None)

    def say(self, notice: str | None) -> None:
        self.set_class(notice is not None, "absent")
        super().say(notice)

    def draw(self, width: int, height: int) -> list[Line]:
        if (excerpt := self._excerpt) is None:
            return []
        palette, height = self.palette, height - 1
        first = excerpt.line - excerpt.first_line - height // 2
        first = max(0, min(first, len(excerpt.lines) - height))
        shown = excerpt.lines[first : first + height]
        plain = [line.plain for line in shown if line.plain.strip()]
        indent = min((len(line) - len(line.lstrip()) for line in plain), default=0)
        digits = len(str(excerpt.first_line + first + height))
        path = text.printable(str(excerpt.path))
        path = path if len(path) < width - 4 else f"…{path[5 - width :]}"
        lines = [[self.styled(f" {path} ", "quiet"), self.styled("─" * width, "rule")]]
        for number, code in enumerate(shown, excerpt.first_line + first):
            here = number == excerpt.line
            margin = f"{'▶' if here else ' '}{number:>{digits}} "
            line = [self.styled(margin, "accent" if here else "quiet")]
            for words, style, _ in code[indent:].render(self.app.console):
                color = (
                    style.color if style and style.color and not style.color.is_default else None
                )
                line.append(Segment(words, Style(color=color)))
            chosen = palette.style(None, "bold", on="panel") if here else None
            lines.append(padded(line, width, chosen))
        return lines
