"""Power over time, and the energy of each kernel and range."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import ClassVar

import polars as pl
from textual.widget import Widget

from gpuscope import Trace
from gpuscope.reports import energy, text
from gpuscope.reports.section import Section
from gpuscope.tui import answers, curves
from gpuscope.tui.jobs import Jobs
from gpuscope.tui.scope import Scope, Span, gpus_in
from gpuscope.tui.time_page import TimePage
from gpuscope.tui.widgets.drawing import Paragraphs
from gpuscope.tui.widgets.listing import Listing
from gpuscope.tui.widgets.plot import Chart
from gpuscope.tui.widgets.table import Table
from gpuscope.tui.widgets.views import Views

_ESTIMATE = {"energy_j": "≈energy", "energy_low_j": "95% from", "energy_high_j": "to"}


def _kernels(scope: Scope) -> Section:
    columns = {"share": "share", **_ESTIMATE, "resolved": "resolved", "mean_power_w": "≈power"}
    columns |= {"total_ns": "time", "count": "count", "group": "group", "name": "kernel"}
    return replace(scope.ask(energy.kernels, 0), columns=columns)


def _ranges(scope: Scope) -> Section:
    columns = {**_ESTIMATE, "gpu_ns": "GPU time", "count": "count", "name": "range"}
    return replace(scope.ask(energy.ranges, 0), columns=columns)


def _iterations(scope: Scope) -> Section:
    # A short span would look aperiodic, so iterations are found in the whole run.
    usual, every = scope.narrowed(None, scope.gpu).ask(energy.iterations, 0)
    start_ns, end_ns = scope.bounds
    frame = every.frame.filter(pl.col("end_ns") > start_ns, pl.col("start_ns") < end_ns)
    return replace(every, frame=frame, notes=usual.notes)


def _gpus(scope: Scope) -> Section:
    columns = {"rank": "rank", "device": "GPU", "total_j": "total", "kernel_j": "≈kernels"}
    columns |= {"idle_j": "≈idle", "mean_power_w": "mean", "max_power_w": "max"}
    columns |= {"idle_power_w": "idle power", "sensor": "sensor"}
    return Section("energy_summary", "Energy by GPU", scope.ask(Trace.energy_summary), columns)


_SECTIONS: dict[str, Callable[[Scope], Section]] = {
    "Kernels": _kernels,
    "Ranges": _ranges,
    "Iterations": _iterations,
    "GPUs": _gpus,
    "Sensors": lambda scope: scope.ask(energy.sensors, 0),
}


def _totals(summary: pl.DataFrame) -> str:
    words = f"{text.energy(float(summary['total_j'].sum()))} measured"
    words += f" on {summary.height:,} GPUs" if summary.height > 1 else ""
    if summary["kernel_j"].has_nulls():
        return f"{words}."
    kernels, idle = (text.energy(float(summary[name].sum())) for name in ("kernel_j", "idle_j"))
    return f"{words}: about {kernels} while kernels ran, and {idle} while none did."


class EnergyPage(TimePage):
    TITLE = "Energy"
    HINTS: ClassVar = {
        "h l": "move",
        "+-0": "zoom",
        "v": "select",
        "s": "sort",
        "t": "view",
        "⏎": "to timeline",
    }

    def __init__(self, jobs: Jobs) -> None:
        super().__init__(jobs)
        self._chart = Chart(self.view, "Power")
        self._totals = Paragraphs(id="totals")
        self._tables = {name: Table(color="energy") for name in _SECTIONS}
        self._views = Views(self._tables)
        self._charted: Scope | None = None
        self._opened = False

    def body(self) -> Iterable[Widget]:
        return self._chart, self.axis, self._totals, self._views

    def load(self) -> None:
        scope, self._charted = self.scope, None
        self.set_view(scope)
        self.require(lambda: answers.metered(scope), self._show_summary)

    def _show_summary(self, summary: pl.DataFrame) -> None:
        gpus = gpus_in(summary)
        self._charted = self.scope.on_first(gpus)
        self._chart.heading = f"Power of {gpus[0]}" if len(gpus) > 1 else "Power"
        self._totals.show([(_totals(summary), "text")])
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
        if self._charted:
            scope, name = self.scope, self._views.current
            self.fill(self._tables[name], lambda: _SECTIONS[name](scope), self._tables[name].show)

    def on_listing_chosen(self, event: Listing.Chosen) -> None:
        row = self._tables[self._views.current].row or {}
        if "name" in row:
            self.post_message(self.Jump("Timeline", row["name"]))
        elif "iteration" in row:
            self.post_message(self.Narrow(Span(row["start_ns"], row["end_ns"]), self.scope.gpu))
