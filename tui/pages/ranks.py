"""The ranks side by side: who waited for whom, and each one's totals."""

from collections.abc import Iterable
from typing import ClassVar

from textual.widget import Widget

from gpuscope import Trace
from gpuscope.reports import catalog, ranks
from gpuscope.reports.section import Row, Section
from gpuscope.tui.keys import key
from gpuscope.tui.page import Page
from gpuscope.tui.scope import Gpu, Scope, Span
from gpuscope.tui.widgets.drawing import Paragraphs
from gpuscope.tui.widgets.heatmap import HeatMap, binned
from gpuscope.tui.widgets.listing import Listing
from gpuscope.tui.widgets.views import SectionViews


class RanksPage(Page):
    TITLE = "Ranks"
    HINTS = "hjkl move, ⏎ to this rank, x select step, tab table, s sort"
    BINDINGS: ClassVar = [key("x", "select_step", "Select the span of the step under the cursor")]

    def __init__(self) -> None:
        super().__init__()
        self._verdict = Paragraphs(id="verdict")
        self._waits = HeatMap()
        self._views = SectionViews(catalog.RANKS)

    def body(self) -> Iterable[Widget]:
        return self._verdict, self._waits, self._views

    @property
    def _all_ranks(self) -> Scope:
        return self.scope.narrowed(self.scope.span, None)

    def load(self) -> None:
        scope = self._all_ranks
        self.require(lambda: scope.ask(ranks.summary), self._show)

    def _show(self, totals: Section) -> None:
        self._verdict.show([(self.scope.briefly(note), "foreground") for note in totals.notes[:1]])
        self._waits.display = totals.frame["wait_ns"].count() > 0
        if totals.frame.is_empty():
            self._views.turn_to("Hang")
        self.on_views_turned()
        self.on_resize()

    def show_evidence(self, finding: Row) -> None:
        self._views.turn_to("Hang")

    def on_views_turned(self) -> None:
        self.fill_table(
            self._views.table, self._views.builders[self._views.current], self._all_ranks
        )

    def on_resize(self) -> None:
        if self.loaded and self._waits.display and not self._verdict.notice:
            scope, (width, height) = self._all_ranks, self.app.size
            self._waits.most_rows = height * 3 // 5
            self.fill(
                self._waits, lambda: binned(scope.ask(Trace.rank_steps), width), self._waits.show
            )

    def action_select_step(self) -> None:
        if cell := self._waits.cell:
            self.post_message(self.Narrow(Span(cell["start_ns"], cell["end_ns"]), self.scope.gpu))

    def on_listing_chosen(self, event: Listing.Chosen) -> None:
        row = (self._waits.cell if event.listing is self._waits else event.listing.row) or {}
        if (rank := row.get("rank", row.get("late_rank"))) in self._all_ranks.trace.ranks:
            self.post_message(self.Narrow(self.scope.span, Gpu(rank, None)))
            self.post_message(self.Jump("Timeline"))
