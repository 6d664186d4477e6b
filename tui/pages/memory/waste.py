"""Wasted memory by call site, and the accesses of the object under the cursor."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from textual.containers import Vertical

from gpuscope.reports import text
from gpuscope.reports.cells import short_site
from gpuscope.reports.memory import waste
from gpuscope.reports.memory.paths import NO_STACK
from gpuscope.reports.section import Section
from gpuscope.tui.page import Page
from gpuscope.tui.pages.memory.heat import AccessMap
from gpuscope.tui.scope import Scope
from gpuscope.tui.widgets.drawing import Paragraphs
from gpuscope.tui.widgets.listing import Listing
from gpuscope.tui.widgets.table import Table

_CELLS = 256


def _findings(scope: Scope) -> Section:
    section = scope.ask(waste.findings)
    columns = {"saving_bytes": "off the peak", "rule": "rule", "count": "objects"}
    columns |= {"affected_bytes": "largest", "distance": "distance", "call_site": "call site"}
    return replace(section, columns=columns, notes=section.notes * section.frame.is_empty())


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
    until = (
        ""
        if row["stopped_time_ns"] is None
        else f"Up to {scope.clock.instant(row['stopped_time_ns'])}: "
    )
    lower = f"first to last use {about}{trimmed} · all fixed {about}{mended} · bound {bound}"
    return f"{until}Peak {peak} · {lower}"


class Waste(Vertical):
    def __init__(self, page: Page) -> None:
        self._peaks, self._advice = Paragraphs(id="peaks"), Paragraphs(id="advice")
        self._table, self.map = Table(color="memory"), AccessMap()
        super().__init__(self._peaks, self._table, self._advice, self.map, id="waste")
        self._page = page
        self._scope: Scope | None = None
        self._wanted: Mapping[str, Any] | None = None
        self._block: Mapping[str, Any] | None = None
        """An object that was chosen elsewhere. It stays until the table's cursor moves on."""
        self._row: dict[str, Any] | None = None

    def load(self, scope: Scope) -> None:
        if scope is self._scope and self._table.notice is None:
            self._arrive()
            return
        self._scope = scope
        self._page.fill(self._table, lambda: _findings(scope), self._show)

    def _show(self, section: Section) -> None:
        self._table.show(section)
        if scope := self._scope:
            self._page.fill(self._peaks, lambda: [(_peaks(scope), "text")], self._peaks.show)
        self._arrive()

    def want(self, finding: Mapping[str, Any]) -> None:
        """Put the cursor on a row of `Trace.findings`, at the next `load`."""
        self._wanted, self._block = finding, None

    def want_block(self, block: Mapping[str, Any]) -> None:
        """Draw the accesses of a row of `Trace.memory_at`, at the next `load`."""
        self._wanted, self._block = None, block

    def _arrive(self) -> None:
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
        self._advice.show([(row["evidence"], "text"), (row["advice"], "good")] if row else [])
        if not (scope := self._scope) or not (shown := self._block or row):
            self._page.jobs.cancel(self.map)
            self.map.heading = "Accesses"
            self.map.say("In Lifetimes, a shows those of any block.")
            return
        site = short_site(shown["call_site"] or NO_STACK).partition(" (")[0] or NO_STACK
        self.map.heading = f"{text.size(shown['size_bytes'])} from {site}"
        place, layer = (shown["address"], shown["start_ns"]), shown["layer"]
        self._page.fill(
            self.map,
            lambda: scope.trace.memory_heatmap(*place, buckets=_CELLS, steps=_CELLS, layer=layer),
            self.map.show,
        )
