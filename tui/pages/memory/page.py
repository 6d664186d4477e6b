"""Memory over time, and what holds it at the cursor. It opens at the failure, or the peak."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import polars as pl
from textual.binding import BindingType
from textual.containers import Container
from textual.widget import Widget

from gpuscope import Trace
from gpuscope.reports import headlines, text
from gpuscope.reports.memory import replay, run
from gpuscope.reports.memory.paths import NO_STACK
from gpuscope.reports.section import Section
from gpuscope.tui import answers, curves, source
from gpuscope.tui.dialogs import Sheet, fields
from gpuscope.tui.jobs import Jobs
from gpuscope.tui.keys import key
from gpuscope.tui.pages.memory import tree
from gpuscope.tui.pages.memory.blocks import AddressMap, Ledger, Lifetimes, segments
from gpuscope.tui.pages.memory.sites import Sites, Source
from gpuscope.tui.pages.memory.waste import Waste
from gpuscope.tui.scope import Scope, Span
from gpuscope.tui.time_page import TimePage
from gpuscope.tui.widgets.drawing import Paragraphs
from gpuscope.tui.widgets.listing import Listing
from gpuscope.tui.widgets.plot import Chart
from gpuscope.tui.widgets.table import Table
from gpuscope.tui.widgets.views import Views

_MOST_FAILURES = 20
_NO_BLOCKS = "No block is known to be live here."
_NO_SEGMENTS = "No segment is known here. The map needs a pool's addresses, as `record` gives."


@dataclass(frozen=True)
class _Survey:
    scope: Scope
    """On one GPU."""
    summary: dict[str, Any]
    failures: list[dict[str, Any]]

    @property
    def failure(self) -> dict[str, Any] | None:
        return self.failures[0] if self.failures else None


def _survey(scope: Scope) -> _Survey:
    scope = answers.fullest(scope)
    summary = scope.ask(Trace.memory_summary).row(0, named=True)
    return _Survey(scope, summary, scope.ask(headlines.failures))


def _live(scope: Scope, time_ns: int | None) -> pl.DataFrame:
    return scope.ask(Trace.memory_at) if time_ns is None else scope.trace.memory_at(time_ns)


def _settings(scope: Scope) -> Section:
    return scope.ask(replay.advice, None, None)


def _growth(scope: Scope) -> Section:
    section = scope.ask(run.growth)
    quiet = ("No call site's live bytes climb as the run goes on.",)
    return replace(section, notes=quiet) if section.frame.is_empty() else section


class MemoryPage(TimePage):
    TITLE = "Memory"
    HINTS: ClassVar = {
        "h l": "time",
        "j k": "row",
        "⏎": "unfold",
        "t": "view",
        "p": "peak",
        "c": "group",
        "a": "waste",
        "+-0": "zoom",
    }
    BINDINGS: ClassVar[list[BindingType]] = [
        key("p", "peak", "Go to the peak"),
        key("o", "failure", "Go to the failed allocation"),
        key("w", "why", "Explain each failed allocation in full"),
        key("c", "group", "Group by call site, whole stack, kind or range"),
        key("a", "accesses", "Show the waste, or in Lifetimes the block's accesses"),
    ]

    def __init__(self, jobs: Jobs) -> None:
        super().__init__(jobs)
        self._chart = Chart(self.view, "Memory")
        self._failure = Paragraphs(id="failure")
        self._ledger = Ledger()
        self._sites, self._source = Sites(), Source()
        self._lifetimes, self._map = Lifetimes(self.view), AddressMap()
        self._settings, self._growth = Table(color="memory"), Table(color="memory")
        self._waste = Waste(self)
        self._views = Views(
            {
                "Call sites": Container(self._sites, self._source, id="holders"),
                "Lifetimes": self._lifetimes,
                "Address map": self._map,
                "Settings": self._settings,
                "Growth": self._growth,
                "Waste": self._waste,
            }
        )
        self._failure.display = False
        self._found: _Survey | None = None
        self._time_ns: int | None = None
        """The instant that is described. `None` is the peak, which may lie between tied events."""
        self._opened = False
        self._roaming = False
        self._grouping = 0
        self._wanted: str | None = None

    def body(self) -> Iterable[Widget]:
        return self._chart, self.axis, self._failure, self._ledger, self._views

    def load(self) -> None:
        scope, before, self._found = self.scope, self._found, None
        self._roaming &= before is not None and before.scope.whole is not scope.whole
        self.set_view(scope)
        self.require(lambda: _survey(scope), self._show_survey)

    def _show_survey(self, found: _Survey) -> None:
        self._found = found
        gpu = f", {found.scope.gpu}" if found.scope.gpu else ""
        self._chart.heading = f"{found.summary['layer']}{gpu}"
        self.axis.marks = [(found.summary["peak_time_ns"], "▲", "accent")]
        self._failure.display = found.failure is not None
        if failure := found.failure:
            self.axis.marks.append((failure["time_ns"], "✕", "alarm"))
            request, cause = text.size(failure["request_bytes"]), failure["cause"].replace("_", " ")
            words = (
                f"✕ A request for {request} failed: {cause} (w says why). {failure['advice'] or ''}"
            )
            self._failure.show([(words, "alarm")])
        self.read_view()
        if self._roaming:
            self._read_instant()
        elif failure and not self._wanted:
            self.action_failure()
        else:
            self.action_peak()

    def chart_shown(self, found: curves.Curves) -> None:
        if not self._opened and found.layers:
            self._opened = True
            (start_ns, end_ns), at_ns = found.layers[0].changing(), self.view.cursor_ns
            self.view.open_on(Span(min(start_ns, at_ns), max(end_ns, at_ns + 1)))
            self.changed()

    def reveal(self, subject: str) -> None:
        self._wanted, self._grouping = subject, 0
        self._views.turn_to("Call sites")
        self.action_peak()

    def show_evidence(self, finding: Mapping[str, Any]) -> None:
        if finding["rule"] == "out-of-memory":
            self._views.turn_to("Call sites")
            self.action_failure()
        elif finding["rule"] == "allocator-settings":
            self._views.turn_to("Settings")
        else:
            self._waste.want(finding)
            self._views.turn_to("Waste")
            self._read_view_below()

    def action_peak(self) -> None:
        if self._found:
            self._go(None, self._found.summary["peak_time_ns"])

    def action_failure(self) -> None:
        if self._found and (failure := self._found.failure):
            self._go(failure["time_ns"], failure["time_ns"])

    async def action_why(self) -> None:
        if not (self._found and self._found.failure):
            return
        failures = self._found.failures
        chapters = {
            f"Failure {number:,} of {len(failures):,}": fields(row, self.view.clock.origin_ns)
            for number, row in enumerate(failures[:_MOST_FAILURES], 1)
        }
        await self.app.push_screen(Sheet(chapters))

    def _go(self, time_ns: int | None, cursor_ns: int) -> None:
        self._time_ns, self._roaming = time_ns, False
        self.view.point(cursor_ns)
        self.changed()
        self._read_instant()

    def action_group(self) -> None:
        self._grouping = (self._grouping + 1) % len(tree.GROUPINGS)
        self._views.turn_to("Call sites")
        self._read_view_below()

    def action_accesses(self) -> None:
        block = self._lifetimes.row if self._views.widget is self._lifetimes else None
        self._views.turn_to("Waste")
        if block:
            self._waste.want_block(block)
            self.screen.set_focus(self._waste.map)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        """The heat map has its own use for the keys that move in time."""
        yields = action == "step" and self._waste.map.has_focus
        return not yields and super().check_action(action, parameters)

    def read_view(self) -> None:
        self._lifetimes.redraw()
        if self._found:
            self.fill_chart(self._chart, curves.memory, self._found.scope)

    def read_cursor(self, moved: bool) -> None:
        if moved:
            # A column shows its highest level, so describe that, and not its middle.
            layers = self._chart.curves.layers
            highest_ns = layers[0].highest_at(self.cursor_span) if layers else None
            self._time_ns = self.view.cursor_ns if highest_ns is None else highest_ns
            self._roaming = True
            self._read_instant()

    def _read_instant(self) -> None:
        if not (found := self._found):
            return
        time_ns = self._time_ns
        at_ns = found.summary["peak_time_ns"] if time_ns is None else time_ns
        heading = "At " + (
            "the peak, " if time_ns is None else "" if self._roaming else "the failure, "
        )
        heading += self.view.clock.instant(at_ns, min(1e6, self.cursor_span.length_ns))

        def show(ledger: pl.DataFrame) -> None:
            self._ledger.show(heading, ledger.row(0, named=True) if ledger.height else {})

        self.fill(self._ledger, lambda: found.scope.trace.memory_ledger(time_ns), show)
        self._read_view_below()

    def on_views_turned(self) -> None:
        self._read_view_below()

    def _read_view_below(self) -> None:
        if not self._found:
            return
        scope, time_ns, grouping = self._found.scope, self._time_ns, tree.GROUPINGS[self._grouping]
        self._views.tabs.caption = f"by {grouping}" * (self._views.current == "Call sites")
        self._views.tabs.redraw()
        self.set_class(self._views.widget is self._waste, "wasting")
        match self._views.widget:
            case self._waste:
                self._waste.load(scope)
            case self._lifetimes:
                self.fill(
                    self._lifetimes,
                    lambda: _live(scope, time_ns),
                    lambda live: self._lifetimes.show(live, _NO_BLOCKS),
                )
            case self._map:
                self.fill(
                    self._map,
                    lambda: segments(scope.trace.memory_map(time_ns)),
                    lambda found: self._map.show(found, _NO_SEGMENTS),
                )
            case self._settings:
                self.fill(self._settings, lambda: _settings(scope), self._settings.show)
            case self._growth:
                self.fill(self._growth, lambda: _growth(scope), self._growth.show)
            case _:
                self.fill(
                    self._sites,
                    lambda: tree.build(scope.trace, _live(scope, time_ns), grouping),
                    self._show_tree,
                )

    def _show_tree(self, root: tree.Node) -> None:
        self._sites.show(root, self._wanted)
        self._wanted = None

    def on_listing_moved(self, event: Listing.Moved) -> None:
        if event.listing is not self._sites:
            return
        node = self._sites.node
        if not (place := node and tree.place(node.path[-1])):
            self.jobs.cancel(self._source)
            unknown = node and node.path[-1] == NO_STACK
            self._source.say(
                "`gpuscope record` keeps the stack of each allocation." if unknown else ""
            )
            return
        folders = [Path.cwd(), *(path.parent for path in self.scope.trace.paths[:1])]
        theme = "github-dark" if self.app.current_theme.dark else "default"
        self.fill(self._source, lambda: source.excerpt(*place, folders, theme), self._source.show)

    def on_listing_chosen(self, event: Listing.Chosen) -> None:
        if isinstance(event.listing, Table | Lifetimes | AddressMap):
            row = event.listing.row or {}
            if call_site := row.get("call_site"):
                self._wanted, self._grouping = call_site, 0
                self._views.turn_to("Call sites")

    def exported(self) -> Section | None:
        widget = self._views.widget
        if widget is self._lifetimes and self._lifetimes.row:
            return Section("live_blocks", "Live blocks", self._lifetimes.frame)
        if self._waste.map.has_focus and self._waste.map.notice is None:
            return Section("heatmap", "Accesses", self._waste.map.cells)
        if widget is self._map and self._map.row:
            return Section("segments", "Segments", self._map.frame.drop("spans"))
        if self._views.current == "Call sites" and self._sites.node:
            return Section("call_sites", "Call sites", self._sites.table())
        return super().exported()
