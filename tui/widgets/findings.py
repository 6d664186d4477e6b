"""The findings, with the evidence and the fix of the one under the cursor."""

from typing import Any, ClassVar

from rich.cells import cell_len
from rich.segment import Segment
from textual.binding import BindingType

from gpuscope.reports import cells, findings, text
from gpuscope.reports.formats import fit
from gpuscope.reports.section import Section
from gpuscope.tui.dialogs import Sheet
from gpuscope.tui.ink import pen
from gpuscope.tui.keys import key
from gpuscope.tui.widgets.drawing import Line, cut, padded, wrap
from gpuscope.tui.widgets.listing import Listing

_MARKS = {"error": ("✕", "alarm"), "warning": ("▲", "caution"), "info": ("·", "quiet")}
_WIDE = 120
_WIDEST_PROSE = 140


class Findings(Listing):
    BINDINGS: ClassVar[list[BindingType]] = [
        key("enter", "choose", "Show the finding's evidence"),
        key("i", "inspect", "Show the finding in full"),
    ]

    def __init__(self) -> None:
        super().__init__("Findings")
        self.section = Section("findings", "")
        self._rows: list[dict[str, Any]] = []
        self._remark = ""

    @property
    def row_count(self) -> int:
        return len(self._rows)

    @property
    def row(self) -> dict[str, Any] | None:
        return self._rows[self.cursor] if self.notice is None and self._rows else None

    def show(self, section: Section, remark: str) -> None:
        self.section, self._rows, self._remark = section, section.frame.to_dicts(), remark
        self.notice = None if self._rows else " ".join(section.notes)
        self.move_to(self.cursor)

    def wanted_height(self, width: int, most_rows: int, most_lines: int) -> int:
        """Enough for the longest explanation, so that nothing moves with the cursor."""
        if self.notice is not None:
            return 1 + len(wrap(self.notice, min(width - 2, 100), 2))
        prose = max(len(self._prose(row, width, most_lines)) for row in self._rows)
        return 1 + min(self.row_count, most_rows) + prose

    def remark(self) -> Line:
        return [Segment(f"{self._remark} · {self.cursor + 1}/{self.row_count}", self.ink.dim)]

    async def action_inspect(self) -> None:
        if row := self.row:
            terms = [(name, row[name]) for name in ("severity", "subject")]
            terms += [("evidence", row["message"]), ("fix", row["fix"])]
            terms += [("estimated saving", row["saving"])]
            terms += [("share of the run", text.percent(row["saving_share"]))]
            await self.app.push_screen(Sheet({row["rule"]: terms}))

    def _prose(self, row: dict[str, Any], width: int, most_lines: int) -> list[Line]:
        room = max(min(width, _WIDEST_PROSE) - 4, 1)
        fix = wrap(f"Fix: {row['fix']}", room, most_lines // 2)
        evidence = wrap(row["message"], room, most_lines - len(fix))
        lines = [[Segment(f"   {line}")] for line in evidence]
        return lines + [[Segment(f"   {line}", pen(self.ink.good))] for line in fix]

    def draw(self, width: int, height: int) -> list[Line]:
        most_lines = max(height - min(self.row_count, max(height - 5, 3)), 0)
        tallest = max(len(self._prose(row, width, most_lines)) for row in self._rows)
        rule_width = max(len(row["rule"]) for row in self._rows)
        savings = [findings.saving(row, interval=width >= _WIDE) for row in self._rows]
        saving_width = max(map(cell_len, savings)) + 1
        lines = []
        for index in self.in_view(max(height - tallest, 1)):
            row = self._rows[index]
            mark, color = _MARKS[row["severity"]]
            saving = savings[index] if savings[index] == text.UNKNOWN else f"≈{savings[index]}"
            share = "" if row["saving_share"] is None else f"{row['saving_share']:.0%}"
            line = [
                Segment(f" {mark} ", pen(getattr(self.ink, color), None, "bold")),
                Segment(fit(row["rule"], rule_width), pen(None, None, "bold")),
                Segment(f" {share:>4}  {fit(saving, saving_width)}  "),
            ]
            room = width - sum(segment.cell_length for segment in line) - 1
            line.append(Segment(cut(cells.shown("subject", row["subject"]), room), self.ink.dim))
            style = self.ink.cursor(self.has_focus) if index == self.cursor else None
            lines.append(padded(line, width, style))
        return lines + self._prose(self._rows[self.cursor], width, most_lines)
