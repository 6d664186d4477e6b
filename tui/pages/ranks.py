"""Every GPU side by side: when each was computing, and its totals."""

from collections.abc import Iterable
from typing import ClassVar

import polars as pl
from textual.widget import Widget

from gpuscope import Trace
from gpuscope.reports import time
from gpuscope.reports.section import Section
from gpuscope.tui.jobs import Jobs
from gpuscope.tui.page import Page
from gpuscope.tui.scope import Gpu, Scope
from gpuscope.tui.widgets.listing import Listing
from gpuscope.tui.widgets.table import Table


def _totals(scope: Scope) -> Section:
    busy = (pl.col("busy_ns") / pl.col("span_ns")).fill_nan(None)
    frame = scope.ask(Trace.gpu_time).with_columns(busy_share=busy)
    extras = {Trace.memory_summary: "peak_allocated_bytes", Trace.energy_summary: "total_j"}
    keys = ["rank", "device"]
    for analysis, column in extras.items():
        if (more := scope.ask_if_recorded(analysis)) is not None:
            more = more.select(*keys, column)
            frame = frame.join(more, keys, "full", coalesce=True, nulls_equal=True)
    columns = {"rank": "rank", "device": "GPU", "busy_share": "busy", "compute_ns": "compute"}
    columns |= {"comm_ns": "comm", "idle_ns": "idle", "peak_allocated_bytes": "peak"}
    columns |= {"total_j": "energy", "overlap_ns": "overlap", "copy_ns": "copies"}
    notes = () if frame.height else (f"No GPU did any work here. {time.HOW_TO_RECORD}",)
    return Section("ranks", "Ranks", frame.sort(keys), columns, notes=notes)


class RanksPage(Page):
    TITLE = "Ranks"
    HINTS: ClassVar = {"⏎": "look at this GPU", "s": "sort", "[ ]": "GPU", "e": "export"}

    def __init__(self, jobs: Jobs) -> None:
        super().__init__(jobs)
        self._table = Table("GPUs")

    def body(self) -> Iterable[Widget]:
        yield self._table

    def load(self) -> None:
        scope = self.scope.narrowed(self.scope.span, None)
        self.fill(self._table, lambda: _totals(scope), self._table.show)

    def on_listing_chosen(self, event: Listing.Chosen) -> None:
        if row := self._table.row:
            self.post_message(self.Narrow(self.scope.span, Gpu(row["rank"], row["device"])))
            self.post_message(self.Jump("Timeline"))
