"""Memory over time, and what holds it at the cursor. It opens at the failure, or the peak."""

from collections.abc import Iterable
from dataclasses import replace
from typing import ClassVar, NamedTuple

import polars as pl
from textual.containers import Container
from textual.widget import Widget

from gpuscope import Trace
from gpuscope.reports import headlines, text
from gpuscope.reports.memory import instant, replay, run
from gpuscope.reports.memory.paths import NO_STACK
from gpuscope.reports.section import Row, Section
from gpuscope.tui import curves
from gpuscope.tui.dialogs import Sheet, fields
from gpuscope.tui.keys import key
from gpuscope.tui.pages.memory import tree
from gpuscope.tui.pages.memory.blocks import AddressMap, Lifetimes, segments
from gpuscope.tui.pages.memory.sites import Sites, Source
from gpuscope.tui.pages.memory.waste import Waste
from gpuscope.tui.scope import Scope, Span
from gpuscope.tui.time_page import TimePage
from gpuscope.tui.widgets.drawing import Paragraphs
from gpuscope.tui.widgets.listing import Listing
from gpuscope.tui.widgets.plot import Chart
from gpuscope.tui.widgets.stacked import Stacked
from gpuscope.tui.widgets.table import Table
from gpuscope.tui.widgets.views import Views

_MOST_FAILURES = 20


class _GpuMemory(NamedTuple):
    scope: Scope
    """On one GPU."""
    summary: Row
    failures: list[Row]

    @property
    def failure(self) -> Row | None:
        return self.failures[0] if self.failures else None


def _gpu_memory(scope: Scope) -> _GpuMemory:
    scope = scope.on_fullest_gpu()
    summary = scope.ask(Trace.memory_summary).row(0, named=True)
    return _GpuMemory(scope, summary, scope.ask(headlines.failures))


def _live(scope: Scope, time_ns: int | None) -> pl.DataFrame:
    return scope.ask(Trace.memory_at) if time_ns is None else scope.trace.memory_at(time_ns)


def _growth(trace: Trace) -> Section:
    section = run.growth(trace)
    notes = ("No call site's live bytes climb as the run goes on.",) * section.frame.is_empty()
    return replace(section, notes=notes)


class MemoryPage(TimePage):
    TITLE = "Memory"
    HINTS = "hl time, jk row, ⏎ unfold, t view, p peak, c group, a waste, +-0 zoom"
    BINDINGS: ClassVar = [
        key("p", "peak", "Go to the peak"),
        key("o", "failure", "Go to the failed allocation"),
        key("w", "why", "Explain each failed allocation in full"),
        key("c", "group", "Group by call site, whole stack, kind or range"),
        key("a", "accesses", "Show the waste, or in Lifetimes the block's accesses"),
    ]

    def __init__(self) -> None:
        super().__init__()
        self._chart = Chart(self.view, "Memory")
        self._failure = Paragraphs(id="failure")
        self._ledger = Stacked()
        self._sites, self._source = Sites(), Source()
        self._lifetimes, self._map = Lifetimes(self.view), AddressMap()
        self._settings, self._growth = Table(color="memory"), Table(color="memory")
        self._waste = Waste(self)
        views = {"Call sites": Container(self._sites, self._source, id="holders")}
        over_time = {"Lifetimes": self._lifetimes, "Address map": self._map}
        tables = {"Settings": self._settings, "Growth": self._growth}
        self._views = Views({**views, **over_time, **tables, "Waste": self._waste})
        self._failure.display = False
        self._found: _GpuMemory | None = None
        self._time_ns: int | None = None
        """The instant that is described. `None` is the peak, which may lie between tied events."""
        self._opened = False
        self._cursor_moved = False
        self._grouping = 0
        self._wanted: str | None = None

    def body(self) -> Iterable[Widget]:
        return self._chart, self.axis, self._failure, self._ledger, self._views

    def load(self) -> None:
        scope, before, self._found = self.scope, self._found, None
        self._cursor_moved &= before is not None and before.scope.whole is not scope.whole
        self.set_view(scope)
        self.require(lambda: _gpu_memory(scope), self._show_gpu)

    def _show_gpu(self, found: _GpuMemory) -> None:
        self._found = found
        gpu = f", {found.scope.gpu}" if found.scope.gpu else ""
        self._chart.heading = f"{found.summary['layer']}{gpu}"
        self.axis.marks = marks = [(found.summary["peak_time_ns"], "▲", "accent")]
        self._failure.display = found.failure is not None
        if failure := found.failure:
            marks.append((failure["time_ns"], "✕", "error"))
            request, cause = text.size(failure["request_bytes"]), failure["cause"].replace("_", " ")
            words = f"✕ A request for {request} failed: {cause} (w says why)."
            self._failure.show([(f"{words} {failure['advice'] or ''}", "error")])
        self.read_view()
        if self._cursor_moved:
            self._read_instant()
        elif failure and (failure["fatal"] or not self._wanted):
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
        fatal = self._found and self._found.failure and self._found.failure["fatal"]
        (self.action_failure if fatal else self.action_peak)()

    def show_evidence(self, finding: Row) -> None:
        if finding["rule"] == "out-of-memory":
            self._views.turn_to("Call sites")
            self.action_failure()
        elif finding["rule"] == "allocator-settings":
            self._views.turn_to("Settings")
        else:
            self._waste.want(finding)
            self._views.turn_to("Waste")
            self.on_views_turned()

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
        self._time_ns, self._cursor_moved = time_ns, False
        self.view.point(cursor_ns)
        self.changed()
        self._read_instant()

    def action_group(self) -> None:
        self._grouping = (self._grouping + 1) % len(tree.GROUPINGS)
        self._views.turn_to("Call sites")
        self.on_views_turned()

    def action_accesses(self) -> None:
        block = self._lifetimes.row if self._views.current == "Lifetimes" else None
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
            self._cursor_moved = True
            self._read_instant()

    def _read_instant(self) -> None:
        if not (found := self._found):
            return
        time_ns = self._time_ns
        at_ns = found.summary["peak_time_ns"] if time_ns is None else time_ns
        what = "the peak, " if time_ns is None else "" if self._cursor_moved else "the failure, "
        when = self.view.clock.instant(at_ns, min(1e6, self.cursor_span.length_ns))
        focus = instant.Focus(found.scope.trace, None, time_ns, at_ns, "")

        def show(ledger: Section) -> None:
            self._ledger.heading = f"At {what}{when}"
            self._ledger.show(ledger)

        self.fill(self._ledger, lambda: instant.ledger(focus), show)
        self.on_views_turned()

    def on_views_turned(self) -> None:
        if not self._found:
            return
        scope, time_ns, grouping = self._found.scope, self._time_ns, tree.GROUPINGS[self._grouping]
        view = self._views.current
        self._views.tabs.set_caption(f"by {grouping}" * (view == "Call sites"))
        self.set_class(view == "Waste", "waste")
        match view:
            case "Waste":
                self._waste.load(scope)
            case "Lifetimes":
                self.fill(self._lifetimes, lambda: _live(scope, time_ns), self._lifetimes.show)
            case "Address map":
                self.fill(
                    self._map, lambda: segments(scope.trace.memory_map(time_ns)), self._map.show
                )
            case "Settings":
                self.fill_table(self._settings, replay.advice, scope)
            case "Growth":
                self.fill_table(self._growth, _growth, scope)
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
        if event.listing is self._sites:
            frame = node.path[-1] if (node := self._sites.node) else ""
            hint = "`gpuscope record` keeps the stack of each allocation." * (frame == NO_STACK)
            self._source.open(frame, self.scope.trace.paths, hint)

    def on_listing_chosen(self, event: Listing.Chosen) -> None:
        if call_site := (event.listing.row or {}).get("call_site"):
            self._wanted, self._grouping = call_site, 0
            self._views.turn_to("Call sites")
