"""Kernels, copies, calls and ranges by the time they took, and how one kernel's runs differ."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, ClassVar

import polars as pl
from textual.containers import Horizontal, Vertical
from textual.widget import Widget

from gpuscope import Trace
from gpuscope.reports import text, time
from gpuscope.reports.names import short_name
from gpuscope.reports.section import Section
from gpuscope.tui import answers
from gpuscope.tui.jobs import Jobs
from gpuscope.tui.page import Page
from gpuscope.tui.scope import Scope
from gpuscope.tui.widgets.drawing import Paragraphs
from gpuscope.tui.widgets.histogram import Histogram
from gpuscope.tui.widgets.listing import Listing
from gpuscope.tui.widgets.table import Table
from gpuscope.tui.widgets.views import Views

_TOTALS = {"share": "share", "total_ns": "total", "energy_j": "≈energy", "count": "count"}
_SPREAD = {"median_ns": "median", "max_ns": "max", "mean_power_w": "≈power", "min_ns": "min"}


def _kernels(scope: Scope) -> Section:
    return replace(scope.ask(time.kernels, 0), columns={**_TOTALS, **_SPREAD, "name": "kernel"})


def _functions(scope: Scope) -> Section:
    """Kernels grouped across their template arguments."""
    kernels = scope.ask(time.kernels, 0)
    frame = answers.with_energy(scope, kernels.frame)
    functions = pl.Series(
        [short_name(name).partition("<")[0] or name for name in frame["name"]], dtype=pl.String
    )
    frame = (
        frame.with_columns(function=functions)
        .group_by("function", maintain_order=True)
        .agg(
            pl.sum("count", "total_ns", "share"),
            pl.when(pl.col("energy_j").null_count() == 0).then(pl.sum("energy_j")),
            pl.max("max_ns"),
            kernels=pl.len(),
        )
        .sort("total_ns", descending=True, maintain_order=True)
    )
    columns = {**_TOTALS, "kernels": "kernels", "max_ns": "max", "function": "function"}
    return Section("functions", "Functions", frame, columns, notes=kernels.notes)


_SECTIONS: dict[str, Callable[[Scope], Section]] = {
    "Kernels": _kernels,
    "Functions": _functions,
    "Copies": lambda scope: scope.ask(time.copies, 0),
    "API calls": lambda scope: scope.ask(time.api_calls, 0),
    "Ranges": lambda scope: scope.ask(time.ranges, 0),
}


def _shapes(scope: Scope, name: str) -> Section:
    def sides(of: str) -> pl.Expr:
        joined = pl.concat_str(f"{of}_x", f"{of}_y", f"{of}_z", separator="×")
        return joined.str.replace("(×1)+$", "").alias(of)

    shapes = scope.ask(Trace.launch_shapes).filter(name=name)
    shapes = shapes.with_columns(
        sides("grid"), sides("block"), mean_ns=pl.col("total_ns") / pl.col("count")
    )
    columns = {"grid": "grid", "block": "block", "count": "count", "mean_ns": "mean"}
    columns |= {"registers": "regs", "shared_memory_bytes": "shared"}
    return Section("launch_shapes", "Launch shapes", shapes, columns)


def _energy(row: dict[str, Any]) -> list[tuple[str, str]]:
    if row.get("energy_j") is None:
        return []
    estimate, low, high = (text.energy(row[f"energy{end}_j"]) for end in ("", "_low", "_high"))
    words = f"About {estimate} (95%: {low} to {high})"
    if row["resolved"]:
        return [(f"{words}, at {text.power(row['mean_power_w'])}.", "energy")]
    return [(f"{words}, not resolved by the readings.", "quiet")]


class KernelsPage(Page):
    TITLE = "Kernels"
    HINTS: ClassVar = {
        "s": "sort",
        "/": "filter",
        "t": "view",
        "⏎": "to timeline",
        "i": "details",
        "e": "export",
    }

    def __init__(self, jobs: Jobs) -> None:
        super().__init__(jobs)
        self._tables = {name: Table() for name in _SECTIONS}
        self._kernels = self._tables["Kernels"]
        self._views = Views(self._tables)
        self._about = Paragraphs("", id="about")
        self._histogram = Histogram()
        self._shapes = Table("Launch shapes")
        self._detail = Vertical(self._about, Horizontal(self._histogram, self._shapes), id="detail")
        self._wanted: str | None = None
        self._spread_known = False

    def body(self) -> Iterable[Widget]:
        return self._views, self._detail

    def load(self) -> None:
        self._spread_known = False
        self.on_views_turned()

    def on_views_turned(self) -> None:
        if not self.loaded:
            return
        scope, name = self.scope, self._views.current
        table = self._tables[name]
        self._detail.display = table is self._kernels
        done = self._show_kernels if table is self._kernels else table.show
        self.fill(table, lambda: _SECTIONS[name](scope), done)

    def _show_kernels(self, section: Section) -> None:
        scope, table = self.scope, self._kernels
        if table.notice or "energy_j" not in table.frame.columns:
            table.show(section)
        self._detail.display = table.display and not section.frame.is_empty()
        self._point()
        self.fill(
            table,
            lambda: replace(section, frame=answers.with_energy(scope, section.frame)),
            table.show,
        )
        self.fill(
            self._histogram,
            lambda: (scope.ask(Trace.duration_histogram), scope.ask(Trace.launch_shapes)),
            self._note_spread,
        )

    def _note_spread(self, _: object) -> None:
        self._spread_known = True
        self._describe()

    def reveal(self, subject: str) -> None:
        self._wanted = subject
        self._views.turn_to("Kernels")
        self._kernels.filter("")
        self._point()

    def _point(self) -> None:
        if self._wanted and not self._kernels.notice:
            self._kernels.point_at("name", self._wanted)
            self._wanted = None

    def on_listing_moved(self, event: Listing.Moved) -> None:
        if event.listing is self._kernels:
            self._describe()

    def _describe(self) -> None:
        if (row := self._kernels.row) is None:
            self._about.heading = ""
            for drawing in (self._about, self._histogram, self._shapes):
                drawing.say("")
            return
        scope, name = self.scope, row["name"]
        self._about.heading = short_name(name[:4096])
        self._about.show([(name, "quiet"), *_energy(row)])
        if self._spread_known:
            self._histogram.show(scope.ask(Trace.duration_histogram).filter(name=name))
            self._shapes.show(_shapes(scope, name))

    def on_listing_chosen(self, event: Listing.Chosen) -> None:
        table = self._tables[self._views.current]
        if (row := table.row) is None:
            return
        if "function" in row:
            self._views.turn_to("Kernels")
            self._kernels.filter(row["function"])
        else:
            self.post_message(self.Jump("Timeline", row.get("name") or row["kind"]))
