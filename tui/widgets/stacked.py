"""A section's stacked bar, with its legend."""

from rich.segment import Segment

from gpuscope.reports import text
from gpuscope.reports.section import Section, StackedBar
from gpuscope.tui.widgets.drawing import Drawing, Line, width_of

_GLYPHS = "█▓▒▚░"


class Stacked(Drawing):
    def __init__(self, heading: str = "") -> None:
        super().__init__(heading, most_rows=5)
        self._stack = StackedBar("", "", [])

    def show(self, section: Section) -> None:
        self._stack = section.stacks[0] if section.stacks else self._stack
        self.say(None if section.stacks else " ".join(section.notes))

    def remark(self) -> Line:
        return [self.styled(self._stack.title, "quiet")]

    def draw(self, width: int, height: int) -> list[Line]:
        _, unit, parts = self._stack
        total, so_far = sum(max(size, 0) for _, size, _ in parts) or 1, 0.0
        bar: Line = [Segment(" ")]
        legend: list[Line] = [[]]
        for index, (label, size, color) in enumerate(parts):
            glyph = "▆" if self.palette.colored else _GLYPHS[index % len(_GLYPHS)]
            so_far += max(size, 0)
            cells = round(so_far * (width - 2) / total) + 1 - width_of(bar)
            bar.append(self.styled(glyph * cells, color))
            entry = [self.styled(f" {glyph}", color), Segment(f" {text.cell(unit, size)}")]
            entry.append(self.styled(f" {text.printable(label)} ", "quiet"))
            if width_of(legend[-1] + entry) > width:
                legend.append([])
            legend[-1] += entry
        return [bar, *filter(None, legend)][:height]
