"""Wasted memory by call site, and the accesses of the object under the cursor."""

from dataclasses import replace

from textual.containers import Vertical

from gpuscope.reports import text
from gpuscope.reports.memory import waste
from gpuscope.reports.memory.paths import NO_STACK
from gpuscope.reports.section import Row, Section
from gpuscope.tui.page import Page
from gpuscope.tui.pages.memory.heat import AccessMap
from gpuscope.tui.scope import Scope
from gpuscope.tui.widgets.drawing import Paragraphs
from gpuscope.tui.widgets.listing import Listing
from gpuscope.tui.widgets.table import Table

_CELLS = 256


def _findings(scope: Scope) -> Section:
    section = scope.ask(waste.findings)
    prose = {"evidence": "evidence", "advice": "fix"}
    return replace(section, prose=prose, notes=section.notes * section.frame.is_empty())


def _peaks(scope: Scope) -> str:
    needed = scope.ask_if_recorded(waste.needed)
    if needed is None or needed.frame.is_empty():
        return "Leaks only: `gpuscope record --accesses objects` finds nine more kinds."
    row = needed.frame.row(0, named=True)
    about = "≈" * (row["likely"] or row["sampled"])
    peak, trimmed, mended, bound = (
        text.size(row[f"{name}_bytes"])
        for name in ("peak", "trimmed_peak", "mended_peak", "kernel")
    )
    stopped_ns = row["stopped_time_ns"]
    until = "" if stopped_ns is None else f"Up to {scope.clock.instant(stopped_ns)}: "
    lower = f"first to last use {about}{trimmed} · all fixed {about}{mended} · bound {bound}"
    return f"{until}Peak {peak} · {lower}"


class Waste(Vertical):
    def __init__(self, page: Page) -> None:
        self._peaks = Paragraphs(id="peaks")
        self._table, self.map = Table(color="memory"), AccessMap()
        super().__init__(self._peaks, self._table, self.map, id="waste")
        self._page = page
        self._scope: Scope | None = None
        self._wanted: Row | None = None
        self._block: Row | None = None
        """An object that was chosen elsewhere. It stays until the table's cursor moves on."""
        self._row: Row | None = None

    def load(self, scope: Scope) -> None:
        if scope is self._scope and self._table.notice is None:
            self._point_at_wanted()
            return
        self._scope = scope
        self._page.fill(self._table, lambda: _findings(scope), self._show)

    def _show(self, section: Section) -> None:
        self._table.show(section)
        if scope := self._scope:
            self._page.fill(self._peaks, lambda: [(_peaks(scope), "foreground")], self._peaks.show)
        self._point_at_wanted()

    def want(self, finding: Row) -> None:
        """Put the cursor on a row of `Trace.findings`, at the next `load`."""
        self._wanted, self._block = finding, None

    def want_block(self, block: Row) -> None:
        """Draw the accesses of a row of `Trace.memory_at`, at the next `load`."""
        self._wanted, self._block = None, block

    def _point_at_wanted(self) -> None:
        if wanted := self._wanted:
            self._table.filter("")
            rows = self._table.frame.select("rule", "call_site").rows()
            named = wanted["rule"], wanted["subject"]
            self._table.move_to(rows.index(named) if named in rows else 0)
        self._wanted, self._row = None, self._table.row
        self._describe()

    def on_listing_moved(self, event: Listing.Moved) -> None:
        if event.listing is self._table and self._table.row != self._row:
            self._row, self._block = self._table.row, None
            self._describe()

    def _describe(self) -> None:
        row = None if self._block else self._row
        if not (scope := self._scope) or not (shown := self._block or row):
            self.workers.cancel_node(self.map)
            self.map.heading = "Accesses"
            self.map.say("In Lifetimes, a shows those of any block.")
            return
        site = text.short_site(shown["call_site"] or NO_STACK).partition(" (")[0] or NO_STACK
        self.map.heading = f"{text.size(shown['size_bytes'])} from {site}"
        place, layer = (shown["address"], shown["start_ns"]), shown["layer"]
        self._page.fill(
            self.map,
            lambda: scope.trace.memory_heatmap(*place, buckets=_CELLS, steps=_CELLS, layer=layer),
            self.map.show,
        )
