"""The base of every widget: lines of styled text. Nothing here is ever read as markup."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import groupby
from operator import itemgetter

from rich.cells import cell_len
from rich.segment import Segment
from rich.style import Style
from textual.strip import Strip
from textual.widget import Widget

from gpuscope.reports.text import cut, wrap
from gpuscope.tui.palette import Palette

Line = list[Segment]
Cell = tuple[str, Style | None]

READING = "Reading…"
GUTTER = 12
"""The columns of labels at the left of whatever is drawn against time."""
_RISING = " ▁▂▃▄▅▆▇█"
_GROWING = " ▏▎▍▌▋▊▉█"


def width_of(line: Line) -> int:
    return sum(segment.cell_length for segment in line)


def bar(share: float, width: int) -> str:
    full, part = divmod(round(max(0, min(share, 1)) * width * 8), 8)
    return ("█" * full + _GROWING[part])[:width].ljust(width)


def eighths(share: float, rows: int) -> int:
    """The height of an upright bar. Nothing above zero vanishes."""
    return max(round(share * rows * 8), share > 0)


@lru_cache(maxsize=4096)
def upright(height: int, rows: int) -> str:
    """The glyphs of a bar that is `height` eighths of a row high, from the top down."""
    return "".join(_RISING[max(0, min(height - 8 * row, 8))] for row in reversed(range(rows)))


def joined(cells: Iterable[Cell]) -> Line:
    runs = groupby(cells, itemgetter(1))
    return [Segment("".join(map(itemgetter(0), run)), style) for style, run in runs]


def padded(line: Line, width: int, style: Style | None = None) -> Line:
    """A line of exactly this width, with `style` beneath its own styles."""
    line = Segment.adjust_line_length(line, width)
    return line if style is None else [Segment(words, style + own) for words, own, _ in line]


class Drawing(Widget):
    """A widget that `draw` fills, under a heading if it has one.

    A notice takes the place of the drawing while there is nothing to draw.
    """

    ALLOW_SELECT = False
    SHOWS_DATA = True
    """Whether what it draws goes out of date with the scope."""

    def __init__(
        self, heading: str | None = None, *, id: str | None = None, most_rows: int = 0
    ) -> None:
        super().__init__(id=id)
        self.heading = heading
        self.most_rows = most_rows
        """If it is set, the height follows what is drawn, up to this many rows."""
        self.notice: str | None = None
        self._strips: list[Strip] | None = None
        self._drawn_for: object = None

    @property
    def palette(self) -> Palette:
        return Palette(self.app.theme)

    def styled(
        self, words: str, color: str | None, attributes: str = "none", on: str | None = None
    ) -> Segment:
        return Segment(words, self.palette.style(color, attributes, on))

    @property
    def top(self) -> int:
        """The first row below the heading."""
        return int(self.heading is not None)

    def draw(self, width: int, height: int) -> list[Line]:
        raise NotImplementedError

    def remark(self) -> Line:
        """What stands at the right of the heading."""
        return []

    def redraw(self) -> None:
        self._strips = None
        self.refresh()

    def say(self, notice: str | None) -> None:
        self.notice = notice
        self.redraw()

    def render_line(self, y: int) -> Strip:
        state = self.size, self.app.theme, self.has_focus, self.most_rows
        if self._strips is None or state != self._drawn_for:
            width, height = self.size.width, self.most_rows or self.size.height
            lines = [self._heading(width)] if self.top else []
            if width > 2 and height > self.top:
                draw = self.draw if self.notice is None else self._notice
                lines += draw(width, height - self.top)
            if self.most_rows:
                self.styles.height = max(len(lines), 1)
            style = self.rich_style
            self._strips = [Strip(padded(line, width, style), width) for line in lines]
            self._drawn_for = state
        if y < len(self._strips):
            return self._strips[y]
        return Strip.blank(self.size.width, self.rich_style)

    def _notice(self, width: int, height: int) -> list[Line]:
        lines = wrap(self.notice or "", min(width - 2, 100), height)
        return [[self.styled(f" {line}", "quiet")] for line in lines]

    def _heading(self, width: int) -> Line:
        title = f" {cut(self.heading or '', width - 2)} "
        remark = [] if self.notice else self.remark()
        accent = "accent" if self.has_focus else None
        bold = "bold reverse" if self.has_focus and not self.palette.colored else "bold"
        room = width - cell_len(title) - 1
        remark = [Segment(" "), *remark] if 0 < width_of(remark) < room else []
        rule = self.styled("─" * (room - width_of(remark)), accent or "rule")
        return [self.styled(title, accent, bold), rule, *remark]


class Paragraphs(Drawing):
    """Wrapped text. Each paragraph comes with its colour's role."""

    _paragraphs: Sequence[tuple[str, str]] = ()

    def show(self, paragraphs: Iterable[tuple[str, str]]) -> None:
        self._paragraphs = list(paragraphs)
        self.say(None)

    def draw(self, width: int, height: int) -> list[Line]:
        lines: list[Line] = []
        for index, (words, color) in enumerate(self._paragraphs):
            # Leave a line for each paragraph to come.
            room = max(1, height - len(lines) - (len(self._paragraphs) - index - 1))
            lines += [[self.styled(f" {line}", color)] for line in wrap(words, width - 2, room)]
        return lines
