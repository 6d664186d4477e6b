"""Power over time, and the energy of each kernel and range."""

from collections.abc import Iterable
from dataclasses import replace

import polars as pl
from textual.widget import Widget

from gpuscope.reports import catalog, energy
from gpuscope.reports.section import Section
from gpuscope.tui import curves
from gpuscope.tui.scope import Scope, Span
from gpuscope.tui.time_page import TimePage
from gpuscope.tui.widgets.drawing import Paragraphs
from gpuscope.tui.widgets.listing import Listing
from gpuscope.tui.widgets.plot import Chart
from gpuscope.tui.widgets.views import SectionViews


def _iterations(scope: Scope) -> Section:
    # A short span would look aperiodic, so iterations are found in the whole run.
    every = scope.narrowed(None, scope.gpu).ask(energy.iterations)
    start_ns, end_ns = scope.bounds
    frame = every.frame.filter(pl.col("end_ns") > start_ns, pl.col("start_ns") < end_ns)
    return replace(every, frame=frame)


class EnergyPage(TimePage):
    TITLE = "Energy"
    HINTS = "hl move, +-0 zoom, v select, s sort, t view, ⏎ to timeline"

    def __init__(self) -> None:
        super().__init__()
        self._chart = Chart(self.view, "Power")
        self._totals = Paragraphs(id="totals")
        self._views = SectionViews(catalog.ENERGY, "energy")
        self._charted: Scope | None = None
        self._opened = False

    def body(self) -> Iterable[Widget]:
        return self._chart, self.axis, self._totals, self._views

    def load(self) -> None:
        scope, self._charted = self.scope, None
        self.set_view(scope)
        self.require(lambda: scope.ask(energy.summary), self._show_summary)

    def _show_summary(self, totals: Section) -> None:
        summary = totals.frame.drop_nulls("total_j")
        self._charted = self.scope.on_metered_gpu()
        self._chart.heading = f"Power of {self._charted.gpu}" if summary.height > 1 else "Power"
        self._totals.show([(totals.notes[0], "foreground")])
        if not self._opened:
            self._opened = True
            measured = Span(*summary.select(pl.min("start_ns"), pl.max("end_ns")).row(0))
            self.view.open_on(measured)
            self.view.point(sum(measured) // 2)
        self.changed()
        self.read_view()
        self.on_views_turned()

    def read_view(self) -> None:
        if self._charted:
            self.fill_chart(self._chart, curves.power, self._charted)

    def on_views_turned(self) -> None:
        scope, table = self.scope, self._views.table
        if self._charted and self._views.current == "Iterations":
            self.fill(table, lambda: _iterations(scope), table.show)
        elif self._charted:
            self.fill_table(table, self._views.builders[self._views.current], scope)

    def on_listing_chosen(self, event: Listing.Chosen) -> None:
        row = self._views.table.row or {}
        if "name" in row:
            self.post_message(self.Jump("Timeline", row["name"]))
        elif "iteration" in row:
            self.post_message(self.Narrow(Span(row["start_ns"], row["end_ns"]), self.scope.gpu))
