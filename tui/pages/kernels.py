"""Kernels, copies, calls and ranges by their time, and how well each kernel uses the GPU."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, ClassVar

import polars as pl
from textual.containers import Horizontal, Vertical
from textual.widget import Widget

from gpuscope import Trace
from gpuscope.reports import performance, text, time
from gpuscope.reports.cells import shown
from gpuscope.reports.section import Section
from gpuscope.tui.jobs import Jobs
from gpuscope.tui.page import Page
from gpuscope.tui.scope import Scope
from gpuscope.tui.widgets.drawing import Paragraphs
from gpuscope.tui.widgets.histogram import Histogram
from gpuscope.tui.widgets.listing import Listing
from gpuscope.tui.widgets.roofline import Roofline
from gpuscope.tui.widgets.table import Table
from gpuscope.tui.widgets.views import Views

_TOTALS = {"share": "share", "total_ns": "total", "energy_j": "≈energy", "count": "count"}
_SPREAD = {"median_ns": "median", "max_ns": "max", "mean_power_w": "≈power", "min_ns": "min"}
_OF_SHAPES = ("too-few-blocks", "low-occupancy")


def _with_energy(scope: Scope, kernels: pl.DataFrame) -> pl.DataFrame:
    energy = scope.ask(Trace.kernel_energy).drop("count", "total_ns")
    return kernels.join(energy, on="name", how="left", maintain_order="left")


def _kernels(scope: Scope) -> Section:
    return replace(scope.ask(time.kernels, 0), columns={**_TOTALS, **_SPREAD, "name": "kernel"})


def _functions(scope: Scope) -> Section:
    """Kernels grouped across their template arguments."""
    kernels = scope.ask(time.kernels, 0)
    frame = _with_energy(scope, kernels.frame)
    functions = pl.Series(
        [shown("name", name).partition("<")[0] or name for name in frame["name"]], dtype=pl.String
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


def _occupancy(scope: Scope) -> Section:
    """With sizes as numbers, which give way in a narrow window."""
    columns = {"total_ns": "total", "occupancy_pct": "occ.", "waves": "waves", "limiter": "limiter"}
    columns |= {"achieved_occupancy_pct": "achieved", "blocks": "blocks", "threads": "threads"}
    columns |= {"registers": "regs", "shared_memory_bytes": "shared", "name": "kernel"}
    return replace(scope.ask(performance.occupancy, 0), columns=columns)


def _roofline(scope: Scope) -> Section:
    section = scope.ask(performance.roofline, 0)
    return section if section.frame.is_empty() else replace(section, notes=())


def _spread(scope: Scope) -> tuple[pl.DataFrame, pl.DataFrame, pl.DataFrame]:
    return scope.ask(Trace.duration_histogram), _occupancy(scope).frame, _roofline(scope).frame


_SECTIONS: dict[str, Callable[[Scope], Section]] = {
    "Kernels": _kernels,
    "Functions": _functions,
    "Copies": lambda scope: scope.ask(time.copies, 0),
    "API calls": lambda scope: scope.ask(time.api_calls, 0),
    "Ranges": lambda scope: scope.ask(time.ranges, 0),
    "Occupancy": _occupancy,
    "Roofline": _roofline,
    "Idle": lambda scope: scope.ask(performance.idle, 0),
}


def _shapes(occupancy: pl.DataFrame) -> Section:
    shapes = occupancy.with_columns(mean_ns=pl.col("total_ns") / pl.col("count"))
    columns = {"grid": "grid", "block": "block", "occupancy_pct": "occ.", "waves": "waves"}
    columns |= {"count": "count", "mean_ns": "mean"}
    columns |= {"registers": "regs", "shared_memory_bytes": "shared"}
    return Section("launch_shapes", "Launch shapes", shapes, columns)


def _roofs(roofline: pl.DataFrame) -> list[tuple[str, str]]:
    shares = {"bandwidth_share": "DRAM", "compute_share": "FLOP"}
    return [
        (f"It reaches {' and '.join(reached)}.", "time")
        for row in roofline.head(1).iter_rows(named=True)
        if (
            reached := [
                f"{text.percent(row[share])} of the {roof} roof"
                for share, roof in shares.items()
                if row[share] is not None
            ]
        )
    ]


def _energy(row: dict[str, Any]) -> list[tuple[str, str]]:
    if row.get("energy_j") is None:
        return []
    estimate, low, high = (text.energy(row[f"energy{end}_j"]) for end in ("", "_low", "_high"))
    words = f"About {estimate} (95%: {low} to {high})"
    if row["resolved"]:
        return [(f"{words}, at {text.power(row['mean_power_w'])}.", "energy")]
    return [(f"{words}, not resolved by the readings.", "quiet")]


def show_with_energy(page: Page, table: Table, kernels: Section) -> None:
    """Times come long before energies, so show them first, unless that would take energies away."""
    scope = page.scope
    if table.notice or "energy_j" not in table.frame.columns:
        table.show(kernels)
    page.fill(table, lambda: replace(kernels, frame=_with_energy(scope, kernels.frame)), table.show)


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
        self._turned = False
        self._chart = Roofline(id="roofline")
        self._chart.display = False
        self._wanted: str | None = None
        self._spread: tuple[pl.DataFrame, pl.DataFrame, pl.DataFrame] | None = None
        """The durations, the launch shapes and the roofline of every kernel."""

    def body(self) -> Iterable[Widget]:
        return self._views, self._detail, self._chart

    def load(self) -> None:
        self._spread = None
        self.on_views_turned()

    def on_views_turned(self) -> None:
        if not self.loaded:
            return
        scope, name = self.scope, self._views.current
        table = self._tables[name]
        self._turned |= table is not self._kernels
        self._detail.display = table is self._kernels
        self._chart.display = False

        def show(section: Section) -> None:
            table.show(section)
            self._point()

        done = self._show_kernels if table is self._kernels else show
        self.fill(table, lambda: _SECTIONS[name](scope), done)

    def _show_kernels(self, section: Section) -> None:
        scope, table = self.scope, self._kernels
        show_with_energy(self, table, section)
        self._detail.display = table.display and not section.frame.is_empty()
        self._point()
        self.fill(self._histogram, lambda: _spread(scope), self._note_spread)

    def _note_spread(self, spread: tuple[pl.DataFrame, pl.DataFrame, pl.DataFrame]) -> None:
        # A file from Nsight Compute has kernels, but no timeline.
        if self._kernels.section.frame.is_empty() and spread[2].height and not self._turned:
            self._views.turn_to("Roofline")
        self._spread = spread
        self._describe()

    def reveal(self, subject: str) -> None:
        self._wanted = subject
        self._views.turn_to("Kernels")
        self._kernels.filter("")
        self._point()

    def show_evidence(self, finding: Mapping[str, Any]) -> None:
        self._wanted = finding["subject"]
        self._views.turn_to("Occupancy" if finding["rule"] in _OF_SHAPES else "Roofline")
        self._tables[self._views.current].filter("")
        self._point()

    def _point(self) -> None:
        table = self._tables[self._views.current]
        if self._wanted is not None and not table.notice:
            table.point_at("name", self._wanted)
            self._wanted = None

    def on_listing_moved(self, event: Listing.Moved) -> None:
        if event.listing is self._kernels:
            self._describe()
        elif event.listing is (table := self._tables["Roofline"]):
            self._chart.display = table.display and table.row is not None
            if table.row:
                self._chart.show(table.section.frame, table.row)

    def _describe(self) -> None:
        if (row := self._kernels.row) is None:
            self._about.heading = ""
            for drawing in (self._about, self._histogram, self._shapes):
                drawing.say("")
            return
        name = row["name"]
        self._about.heading = shown("name", name)
        self._about.show([(name, "quiet"), *_energy(row)])
        if self._spread:
            durations, shapes, roofline = (frame.filter(name=name) for frame in self._spread)
            # The full name gives way in a low window.
            about = [(name, "quiet"), *_energy(row), *_roofs(roofline)]
            self._about.show(about[-max(self._about.size.height - 1, 2) :])
            self._histogram.show(durations)
            self._shapes.show(_shapes(shapes))

    def on_listing_chosen(self, event: Listing.Chosen) -> None:
        table = self._tables[self._views.current]
        if (row := table.row) is None:
            return
        if "function" in row:
            self._views.turn_to("Kernels")
            self._kernels.filter(row["function"])
        elif "cause" in row:
            start_ns = row["max_start_ns"]
            gap = {"start_ns": start_ns, "end_ns": start_ns + row["max_ns"]}
            self.post_message(self.Explain("Timeline", row | gap))
        else:
            self.post_message(self.Jump("Timeline", row["name" if "name" in row else "kind"]))
