"""The headline figures, what to fix, the largest causes, and how far the trace can be trusted."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from typing import ClassVar

import polars as pl
from textual.binding import BindingType
from textual.containers import Container, Horizontal
from textual.widget import Widget

from gpuscope import GpuscopeError, MissingDataError, Trace
from gpuscope.reports import findings, headlines, series, time
from gpuscope.reports.headlines import Headline
from gpuscope.reports.memory.paths import NO_STACK
from gpuscope.reports.section import Section
from gpuscope.tui import answers, curves
from gpuscope.tui.curves import Curves
from gpuscope.tui.dialogs import Sheet
from gpuscope.tui.jobs import Jobs
from gpuscope.tui.keys import key
from gpuscope.tui.page import Page
from gpuscope.tui.pages.kernels import show_with_energy
from gpuscope.tui.scope import Scope, Span, gpus_in
from gpuscope.tui.widgets.drawing import Paragraphs
from gpuscope.tui.widgets.findings import Findings
from gpuscope.tui.widgets.listing import Listing
from gpuscope.tui.widgets.table import Table
from gpuscope.tui.widgets.tile import Tile

_CURVE_COLUMNS = 100
_NO_DATA = "Not in this trace. `gpuscope record` collects it; Enter says more."
_BEFORE = "(from before the trace)"
_SEVERITIES = {"error": "alarm", "warning": "caution", "info": "quiet"}
_EVIDENCE = {"kernel": "Kernels", "time": "Timeline", "memory": "Memory", "energy": "Energy"}


def _time(scope: Scope) -> Headline:
    return scope.ask(headlines.time)


def _memory(scope: Scope) -> Headline:
    return scope.ask(headlines.memory, scope.clock.instant)


def _energy(scope: Scope) -> Headline:
    return scope.ask(headlines.energy)


def _job(scope: Scope) -> Span:
    # It reuses what the first tile works out.
    with suppress(MissingDataError):
        _time(scope)
    first_ns, last_ns = job = scope.ask(series.job_span)
    return scope.bounds if scope.trace.span_ns in (None, job) else Span(first_ns, last_ns + 1)


def _busy_curves(scope: Scope) -> tuple[Curves, Span]:
    return curves.busy(scope.on_one_rank(), span := _job(scope)), span


def _memory_curves(scope: Scope) -> tuple[Curves, Span]:
    return curves.memory(answers.fullest(scope), span := _job(scope), _CURVE_COLUMNS), span


def _power_curves(scope: Scope) -> tuple[Curves, Span]:
    metered = scope.on_first(gpus_in(answers.metered(scope)))
    return curves.power(metered, span := _job(scope), _CURVE_COLUMNS), span


def _kernels(scope: Scope) -> Section:
    columns = {"share": "share", "total_ns": "time", "energy_j": "≈energy", "name": "kernel"}
    return replace(scope.ask(time.kernels, 0), columns=columns)


def _call_sites(scope: Scope) -> Section:
    scope = answers.fullest(scope)
    sites = (
        scope.ask(Trace.memory_by_call_site)
        .group_by(pl.col("call_site").fill_null(NO_STACK), maintain_order=True)
        .agg(pl.sum("size_bytes", "blocks"))
    )
    # A profiler that starts late knows the total, but not the blocks that were live already.
    peak_bytes = scope.ask(Trace.memory_summary)["peak_allocated_bytes"][0] or 0
    if (older_bytes := peak_bytes - sites["size_bytes"].sum()) > 0:
        older = pl.DataFrame({"call_site": [_BEFORE], "size_bytes": [older_bytes]})
        sites = pl.concat([sites, older], how="diagonal")
    sites = sites.with_columns(share=(pl.col("size_bytes") / pl.sum("size_bytes")).fill_nan(None))
    sites = sites.sort("size_bytes", descending=True, maintain_order=True)
    columns = {"share": "share", "size_bytes": "size", "call_site": "call site"}
    notes = ("No block is known to be live at the peak.",) if sites.is_empty() else ()
    return Section("call_sites", "Memory at the peak", sites, columns, notes=notes)


def _findings(scope: Scope, every_rule: bool) -> tuple[Section, bool]:
    """With whether only the quick rules ran."""
    # The rules reuse what the tiles work out, so wait for those and do not do it twice.
    for headline in (_time, _memory, _energy):
        with suppress(MissingDataError):
            headline(scope)
    quick = not every_rule and scope.ask(findings.is_large)
    return scope.ask(_ranked, quick), quick


def _ranked(trace: Trace, quick: bool) -> Section:
    section = findings.ranked(trace, 0, quick=quick)
    notes = ("This trace is large, so only the quick rules ran: f runs all.",)
    return replace(section, notes=notes) if quick else section


def _identity(trace: Trace) -> str:
    facts = trace.devices.collect()["name"].drop_nulls().unique().sort().to_list()
    if len(trace.ranks) > 1:
        facts.append(f"{len(trace.ranks):,} ranks")
    commands = trace.metadata.filter(key="command").collect()["value"].drop_nulls()
    return " · ".join([*facts, *commands.head(1)])


def _diagnostics(scope: Scope) -> list[tuple[str, str]]:
    """What reading and analysis have met so far, the gravest first, as severity and message."""
    scopes = {scope, scope.whole}
    found = pl.concat(each.trace.known_diagnostics() for each in scopes)
    counts = (
        # The Energy tile already says that there are no readings, and a job need not have a loop.
        found.filter(~pl.col("code").is_in(["sensor-absent", "aperiodic"]))
        .group_by("severity", "message", "rank")
        .agg(pl.max("count"))
        .group_by("severity", "message")
        .agg(pl.sum("count"))
        .sort(pl.col("severity") == "info", "severity", "message")
    )
    return [(kind, words if n == 1 else f"{words} ({n:,})") for kind, words, n in counts.rows()]


class OverviewPage(Page):
    TITLE = "Overview"
    HINTS: ClassVar = {
        "1-7": "screens",
        "tab": "next",
        "⏎": "open",
        "i": "details",
        "w": "warnings",
        "q": "quit",
    }
    BINDINGS: ClassVar[list[BindingType]] = [
        key("l,right", "screen.focus_next", "Next panel"),
        key("h,left", "screen.focus_previous", "Previous panel"),
        key("w", "warnings", "List everything lost, skipped or assumed"),
        key("f", "find_all", "Run every rule, however large the trace"),
    ]

    def __init__(self, jobs: Jobs) -> None:
        super().__init__(jobs)
        self._tiles = {
            "Timeline": Tile("GPU time", "time"),
            "Memory": Tile("Memory", "memory"),
            "Energy": Tile("Energy", "energy"),
        }
        self._findings = Findings()
        self._every_rule = False
        self._kernels = Table("Kernels")
        self._sites = Table("Memory at the peak", color="memory")
        self._health = Paragraphs("Trace", id="health")
        self._found: list[tuple[str, str]] = []

    def body(self) -> Iterable[Widget]:
        yield Horizontal(*self._tiles.values(), id="tiles")
        yield self._findings
        yield Container(self._kernels, self._sites, id="causes")
        yield self._health

    def load(self) -> None:
        scope = self.scope
        self._check_health()
        self._fill_tile("Timeline", _time, _busy_curves)
        self._fill_tile("Memory", _memory, _memory_curves)
        self._fill_tile("Energy", _energy, _power_curves)
        self.fill(self._kernels, lambda: _kernels(scope), self._show_kernels)
        self.jobs.start(
            self._sites,
            lambda: _call_sites(scope),
            self._show_sites,
            lambda _: self._show_sites(None),
        )
        self._fill_findings()

    def _fill_findings(self) -> None:
        scope, every_rule = self.scope, self._every_rule

        def show(result: tuple[Section, bool]) -> None:
            section, quick = result
            first = self._findings.notice is not None
            self._findings.show(
                section, "quick rules only: f runs all" if quick else "estimated savings"
            )
            self.on_resize()
            if first:
                self._prefer_findings()

        self.fill(self._findings, lambda: _findings(scope, every_rule), show)

    def take_focus(self) -> None:
        super().take_focus()
        self._prefer_findings()

    def _prefer_findings(self) -> None:
        """Open on the answer, unless the focus has been moved."""
        if self.display and self._findings.row and self.screen.focused is self._tiles["Timeline"]:
            self.screen.set_focus(self._findings)

    def action_find_all(self) -> None:
        if self.loaded:
            self._every_rule = True
            self._findings.say("Running every rule…")
            self._fill_findings()

    def on_resize(self) -> None:
        width, height = self.app.size
        lonely = not (self._kernels.display or self._sites.display)
        self.set_class(self._findings.row is not None, "advised")
        self._findings.styles.height = self._findings.wanted_height(
            width, max(height // 8, 1), max(height // 5, 2) + 2 * lonely
        )

    def exported(self) -> Section | None:
        return self._findings.section if self._findings.has_focus else super().exported()

    def _fill_tile(
        self,
        title: str,
        headline: Callable[[Scope], Headline],
        shape: Callable[[Scope], tuple[Curves, Span]],
    ) -> None:
        scope, tile = self.scope, self._tiles[title]

        def show(found: Headline) -> None:
            first = tile.notice is not None
            tile.show(found)
            self._check_health()
            self.jobs.start(
                tile,
                lambda: shape(scope),
                lambda drawn: tile.show_curves(*drawn),
                lambda _: None,
            )
            untouched = not (self._kernels.cursor or self._sites.cursor)
            if found.alarming and untouched and self.display and first:
                self.screen.set_focus(tile)

        def fail(error: GpuscopeError) -> None:
            tile.say(_NO_DATA if isinstance(error, MissingDataError) else str(error))

        self.jobs.start(tile, lambda: headline(scope), show, fail)

    def _show_kernels(self, section: Section) -> None:
        self._kernels.display = not section.frame.is_empty()
        show_with_energy(self, self._kernels, section)
        self._check_health()

    def _show_sites(self, section: Section | None) -> None:
        self._sites.display = section is not None
        if section:
            self._sites.show(section)

    def _check_health(self) -> None:
        scope = self.scope

        def show(result: tuple[str, list[tuple[str, str]]]) -> None:
            identity, self._found = result
            lines = [
                (f"{kind}: {words}", _SEVERITIES.get(kind, "text")) for kind, words in self._found
            ]
            if all(kind == "info" for kind, _ in self._found):
                lines.insert(0, ("No loss or damage was found.", "good"))
            if len(lines) > (room := max(2, self.app.size.height // 8)):
                lines[room - 1 :] = [(f"{len(lines) - room + 1} more: w lists all.", "quiet")]
            self._health.styles.height = len(lines) + 1
            self._health.heading = identity or "Trace"
            self._health.show(lines)

        self.fill(self._health, lambda: (scope.ask(_identity), _diagnostics(scope)), show)

    async def action_warnings(self) -> None:
        found = self._found or [("", "Nothing so far. `gpuscope info` checks every chunk.")]
        await self.app.push_screen(Sheet({"Lost, skipped or assumed": found}))

    def on_tile_chosen(self, event: Tile.Chosen) -> None:
        title = next(title for title, tile in self._tiles.items() if tile is event.tile)
        self.post_message(self.Jump(title))

    def on_listing_chosen(self, event: Listing.Chosen) -> None:
        if event.listing is self._findings and (finding := self._findings.row):
            self.post_message(self.Explain(_EVIDENCE[finding["topic"]], finding))
        elif event.listing is self._kernels and (row := self._kernels.row):
            self.post_message(self.Jump("Kernels", row["name"]))
        elif row := self._sites.row:
            self.post_message(self.Jump("Memory", row["call_site"]))
