"""The ranks side by side: who waited for whom, and each one's totals."""

from collections.abc import Iterable
from dataclasses import replace
from typing import ClassVar

from textual.binding import BindingType
from textual.widget import Widget

from gpuscope import Trace
from gpuscope.reports import ranks
from gpuscope.reports.section import Section
from gpuscope.tui.jobs import Jobs
from gpuscope.tui.keys import key
from gpuscope.tui.page import Page
from gpuscope.tui.scope import Gpu, Scope, Span
from gpuscope.tui.widgets.drawing import Paragraphs
from gpuscope.tui.widgets.heatmap import HeatMap, Waits
from gpuscope.tui.widgets.listing import Listing
from gpuscope.tui.widgets.table import Table


class RanksPage(Page):
    TITLE = "Ranks"
    HINTS: ClassVar = {
        "hjkl": "move",
        "⏎": "to this rank",
        "x": "select step",
        "tab": "table",
        "s": "sort",
    }
    BINDINGS: ClassVar[list[BindingType]] = [
        key("x", "select_step", "Select the span of the step under the cursor")
    ]

    def __init__(self, jobs: Jobs) -> None:
        super().__init__(jobs)
        self._verdict = Paragraphs(id="verdict")
        self._waits = HeatMap()
        self._table = Table("Ranks")

    def body(self) -> Iterable[Widget]:
        return self._verdict, self._waits, self._table

    @property
    def _all_ranks(self) -> Scope:
        return self.scope.narrowed(self.scope.span, None)

    def load(self) -> None:
        scope = self._all_ranks
        self.require(lambda: scope.ask(ranks.overview), self._show)

    def _show(self, sections: list[Section]) -> None:
        totals, *steps = sections
        self._table.show(replace(totals, notes=()))
        self._verdict.show([(self.scope.briefly(note), "text") for note in totals.notes[:1]])
        self._waits.display = bool(steps)
        self.on_resize()

    def on_resize(self) -> None:
        if self.loaded and self._waits.display and not self._table.notice:
            scope, (width, height) = self._all_ranks, self.app.size
            self._waits.styles.height = min(self._table.section.frame.height + 2, height * 3 // 5)
            self.fill(
                self._waits, lambda: Waits.of(scope.ask(Trace.rank_steps), width), self._waits.show
            )

    def action_select_step(self) -> None:
        if cell := self._waits.cell:
            self.post_message(self.Narrow(Span(cell["start_ns"], cell["end_ns"]), self.scope.gpu))

    def on_listing_chosen(self, event: Listing.Chosen) -> None:
        if row := self._table.row if event.listing is self._table else self._waits.cell:
            self.post_message(self.Narrow(self.scope.span, Gpu(row["rank"], None)))
            self.post_message(self.Jump("Timeline"))
