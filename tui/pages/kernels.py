"""Kernels, copies, calls and ranges by their time, and how well each kernel uses the GPU."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import polars as pl
from textual.containers import Horizontal, Vertical
from textual.widget import Widget

from gpuscope import Trace
from gpuscope.reports import catalog, performance, text, time
from gpuscope.reports.section import Row, Section
from gpuscope.tui.page import Page
from gpuscope.tui.scope import Scope
from gpuscope.tui.widgets.drawing import Paragraphs
from gpuscope.tui.widgets.histogram import Histogram
from gpuscope.tui.widgets.listing import Listing
from gpuscope.tui.widgets.roofline import Roofline
from gpuscope.tui.widgets.table import Table
from gpuscope.tui.widgets.views import SectionViews

_SHAPE_RULES = ("too-few-blocks", "low-occupancy")
_SHAPES = {"grid": "grid", "block": "block", "occupancy_pct": "occ.", "waves": "waves"}
_SHAPES |= {
    "count": "count",
    "mean_ns": "mean",
    "registers": "regs",
    "shared_memory_bytes": "shared",
}


def _details(scope: Scope) -> list[pl.DataFrame]:
    """The durations, the launch shapes and the roofline of every kernel."""
    shapes = scope.ask(performance.occupancy).frame.with_columns(
        mean_ns=pl.col("total_ns") / pl.col("count")
    )
    return [scope.ask(Trace.duration_histogram), shapes, scope.ask(performance.roofline).frame]


def _roofs(roofline: pl.DataFrame) -> list[tuple[str, str]]:
    row = roofline.row(0, named=True) if roofline.height else {}
    shares = {"DRAM": row.get("bandwidth_share"), "FLOP": row.get("compute_share")}
    reached = [
        f"{text.percent(s)} of the {roof} roof" for roof, s in shares.items() if s is not None
    ]
    return [(f"It reaches {' and '.join(reached)}.", "time")] * bool(reached)


def _energy(row: Row) -> list[tuple[str, str]]:
    if row.get("energy_j") is None:
        return []
    estimate, low, high = (text.energy(row[f"energy{end}_j"]) for end in ("", "_low", "_high"))
    words = f"About {estimate} (95%: {low} to {high})"
    words += f", at {text.power(row['mean_power_w'])}, from its {row['basis']}."
    return [(words, "quiet" if row["basis"] == "time" else "energy")]


def show_kernels(
    page: Page, table: Table, done: Callable[[], None], columns: dict[str, str] | None = None
) -> None:
    """Times come long before energies, so show them first, unless that would take energies away."""
    scope = page.scope

    def show(section: Section) -> None:
        table.show(replace(section, columns=columns or section.columns))

    def show_times(section: Section) -> None:
        if table.notice or "energy_j" not in table.frame.columns:
            show(section)
        done()
        page.fill(table, lambda: scope.ask(time.kernels_with_energy), show)

    page.fill(table, lambda: scope.ask(time.kernels), show_times)


class KernelsPage(Page):
    TITLE = "Kernels"
    HINTS = "s sort, / filter, t view, ⏎ to timeline, i details, e export"

    def __init__(self) -> None:
        super().__init__()
        self._views = SectionViews(catalog.TIME)
        self._kernels = self._views.tables["Kernels"]
        self._about = Paragraphs("", id="about")
        self._histogram = Histogram()
        self._shapes = Table("Launch shapes")
        self._detail = Vertical(self._about, Horizontal(self._histogram, self._shapes), id="detail")
        self._turned = False
        self._chart = Roofline()
        self._chart.display = False
        self._wanted: str | None = None
        self._details: list[pl.DataFrame] = []

    def body(self) -> Iterable[Widget]:
        return self._views, self._detail, self._chart

    def load(self) -> None:
        self._details = []
        self.on_views_turned()

    def on_views_turned(self) -> None:
        if not self.loaded:
            return
        scope, table = self.scope, self._views.table
        build = self._views.builders[self._views.current]
        self._turned |= table is not self._kernels
        self._detail.display = table is self._kernels
        self._chart.display = False

        def show(section: Section) -> None:
            table.show(section)
            self._point()

        if table is self._kernels:
            show_kernels(self, table, self._kernels_shown)
        else:
            self.fill(table, lambda: scope.ask(build), show)

    def _kernels_shown(self) -> None:
        scope, table = self.scope, self._kernels
        self._detail.display = table.display and not table.section.frame.is_empty()
        self._point()
        self.fill(self._histogram, lambda: _details(scope), self._show_details)

    def _show_details(self, details: list[pl.DataFrame]) -> None:
        # A file from Nsight Compute has kernels, but no timeline.
        if self._kernels.section.frame.is_empty() and details[2].height and not self._turned:
            self._views.turn_to("Roofline")
        self._details = details
        self._describe()

    def reveal(self, subject: str, view: str = "Kernels") -> None:
        self._wanted = subject
        self._views.turn_to(view)
        self._views.table.filter("")
        self._point()

    def show_evidence(self, finding: Row) -> None:
        self.reveal(
            finding["subject"], "Occupancy" if finding["rule"] in _SHAPE_RULES else "Roofline"
        )

    def _point(self) -> None:
        table = self._views.table
        if self._wanted is not None and not table.notice:
            table.point_at(self._wanted)
            self._wanted = None

    def on_listing_moved(self, event: Listing.Moved) -> None:
        if event.listing is self._kernels:
            self._describe()
        elif event.listing is (table := self._views.tables["Roofline"]):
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
        self._about.heading = self._kernels.section.cell("name", name)
        self._about.show([(name, "quiet"), *_energy(row)])
        if self._details:
            durations, shapes, roofline = (frame.filter(name=name) for frame in self._details)
            # The full name is left out in a short window.
            about = [(name, "quiet"), *_energy(row), *_roofs(roofline)]
            self._about.show(about[-max(self._about.size.height - 1, 2) :])
            self._histogram.show(durations)
            self._shapes.show(Section("launch_shapes", "Launch shapes", shapes, _SHAPES))

    def on_listing_chosen(self, event: Listing.Chosen) -> None:
        if (row := self._views.table.row) is None:
            return
        if "longest_start_ns" in row:
            start_ns = row["longest_start_ns"]
            gap = {"start_ns": start_ns, "end_ns": start_ns and start_ns + row["longest_ns"]}
            self.post_message(
                self.Jump("Timeline", finding=row | gap | {"subject": row["call_site"]})
            )
        elif "function" in row:
            self._views.turn_to("Kernels")
            self._kernels.filter(row["function"])
        elif "cause" in row:
            start_ns = row["max_start_ns"]
            gap = {"start_ns": start_ns, "end_ns": start_ns + row["max_ns"]}
            self.post_message(self.Jump("Timeline", finding=row | gap))
        else:
            self.post_message(self.Jump("Timeline", row.get("name", row.get("kind"))))
