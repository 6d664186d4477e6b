"""The steps, the headline figures, what to fix, the largest causes, and any loss or damage."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import ClassVar

import polars as pl
from textual.containers import Container, Horizontal
from textual.widget import Widget

from gpuscope import GpuscopeError, MissingDataError, Trace
from gpuscope.reports import findings, headlines, history, info, series, steps
from gpuscope.reports.memory import instant
from gpuscope.reports.memory.paths import NO_STACK
from gpuscope.reports.section import Section, with_share
from gpuscope.tui import curves, jobs
from gpuscope.tui.dialogs import Sheet
from gpuscope.tui.keys import key
from gpuscope.tui.page import Page
from gpuscope.tui.pages.kernels import show_kernels
from gpuscope.tui.scope import Scope, Span
from gpuscope.tui.widgets.drawing import Paragraphs
from gpuscope.tui.widgets.listing import Listing
from gpuscope.tui.widgets.stacked import Stacked
from gpuscope.tui.widgets.table import Table
from gpuscope.tui.widgets.tile import Tile

_CURVE_COLUMNS, _WIDE, _HISTORY_ROWS = 100, 120, 10
_NO_DATA = "Not in this trace. `gpuscope record` collects it; Enter says more."
_PAGES = {"kernel": "Kernels", "time": "Timeline", "memory": "Memory", "energy": "Energy"}
_PAGES |= {"operator": "Model"}
_KERNELS = {"share": "share", "total_ns": "time", "energy_j": "≈energy", "name": "kernel"}


def _curves(scope: Scope, topic: str) -> tuple[curves.Curves, Span]:
    first_ns, last_ns = job = scope.ask(series.job_span)
    span = scope.bounds if scope.trace.span_ns in (None, job) else Span(first_ns, last_ns + 1)
    if topic == "time":
        return curves.busy(scope.on_one_rank(), span), span
    if topic == "memory":
        return curves.memory(scope.on_fullest_gpu(), span, _CURVE_COLUMNS), span
    return curves.power(scope.on_metered_gpu(), span, _CURVE_COLUMNS), span


def _call_sites(trace: Trace) -> Section:
    focus = instant.Focus.on(trace)
    section = instant.call_sites(focus)
    sites = section.frame.group_by("site", "call_site", maintain_order=True).agg(
        pl.sum("size_bytes")
    )
    # A profiler that starts late knows the total, but not the blocks that were live already.
    held_bytes = trace.memory_ledger(focus.time_ns)["allocated_bytes"].sum()
    if sites.is_empty():
        sites = pl.DataFrame({"site": [NO_STACK], "size_bytes": [focus.live["size_bytes"].sum()]})
    if (older_bytes := int(held_bytes) - int(sites["size_bytes"].sum())) > 0:
        older = pl.DataFrame({"site": ["(from before the trace)"], "size_bytes": [older_bytes]})
        sites = pl.concat([sites, older], how="diagonal")
    sites = sites.filter(pl.col("size_bytes") > 0).sort("size_bytes", descending=True)
    title = f"Memory {focus.label}"
    return replace(section, title=title, frame=with_share(sites, "size_bytes"))


def _health(scope: Scope) -> tuple[str, list[tuple[str, str]]]:
    """What the trace is of, and what reading and analysis have met so far."""
    run = scope.ask(info.run).frame.row(0, named=True)
    facts = run["gpu"], run["rank_count"] > 1 and f"{run['rank_count']:,} ranks", run["command"]
    found = pl.concat(each.trace.known_diagnostics() for each in (scope.whole, scope))
    found = found.unique(["message", "rank"], keep="first", maintain_order=True)
    # The Energy tile already says that there are no readings, and a job need not have a loop.
    found = found.filter(~pl.col("code").is_in(["sensor-absent", "aperiodic"]))
    return " · ".join(filter(None, facts)), info.messages(found)


class OverviewPage(Page):
    TITLE = "Overview"
    HINTS = "1-8 screens, tab next, ⏎ open, i details, w warnings, q quit"
    BINDINGS: ClassVar = [
        key("l,right", "screen.focus_next", "Next panel"),
        key("h,left", "screen.focus_previous", "Previous panel"),
        key("w", "warnings", "List everything lost, skipped or assumed"),
    ]

    def __init__(self) -> None:
        super().__init__()
        self._steps, self._breakdown = Paragraphs(most_rows=3), Stacked("A step")
        self._history = Paragraphs("Whole run", most_rows=_HISTORY_ROWS)
        self._history.display = False
        self._tiles = {topic: Tile(topic) for topic in headlines.BY_TOPIC}
        self._findings = Table("Fix first", id="findings")
        self._kernels = Table("Kernels")
        self._sites = Table("Memory", color="memory")
        self._health = Paragraphs("Trace")
        self._found: list[tuple[str, str]] = []

    def body(self) -> Iterable[Widget]:
        tiles = Horizontal(*self._tiles.values(), id="tiles")
        causes = Container(self._kernels, self._sites, id="causes")
        steps = self._history, self._steps, self._breakdown
        return *steps, tiles, self._findings, causes, self._health

    def load(self) -> None:
        scope = self.scope

        def ranked() -> Section:
            # The rules reuse the tiles' analyses, so wait for those and do not run them twice.
            for headline in headlines.BY_TOPIC.values():
                with suppress(MissingDataError):
                    scope.ask(headline)
            return scope.ask(findings.ranked)

        def sites() -> Section | None:
            with suppress(MissingDataError):
                return scope.on_fullest_gpu().ask(_call_sites)
            return None

        self._check_health()
        self.fill(
            self._steps,
            lambda: [scope.ask(steps.summary), scope.ask(steps.breakdown)],
            self._show_steps,
        )
        jobs.start(self._history, lambda: scope.ask(history.of), self._show_history, lambda _: None)
        for tile in self._tiles.values():
            self._fill_tile(tile)
        show_kernels(self, self._kernels, self._kernels_shown, _KERNELS)
        self.fill(self._sites, sites, self._show_sites)
        self.fill(self._findings, ranked, self._show_findings)

    def _show_steps(self, sections: list[Section]) -> None:
        summary, breakdown = sections
        self._steps.display = self._breakdown.display = bool(breakdown.stacks)
        self._steps.show([(f"Steps  {' '.join(summary.summary)}", "foreground")])
        self._breakdown.heading = breakdown.title
        self._breakdown.show(breakdown)

    def _show_history(self, section: Section | None) -> None:
        self._history.display = section is not None
        self._history.show([(line, "foreground") for line in (section.summary if section else ())])

    def _show_findings(self, section: Section) -> None:
        first = self._findings.notice is not None
        narrow = {name: heading for name, heading in section.headings.items() if name != "interval"}
        self._findings.show(
            replace(section, columns=narrow) if self.size.width < _WIDE else section
        )
        self._check_health()
        if first:
            self.take_focus()

    def take_focus(self) -> None:
        """Open on the findings, unless the focus has been moved."""
        super().take_focus()
        if self.display and self._findings.row and self.screen.focused is self._tiles["time"]:
            self.screen.set_focus(self._findings)

    def on_resize(self) -> None:
        self._findings.most_rows = max(self.app.size.height // 3 - 1, 5)
        self._steps.most_rows = max(self.app.size.height // 13, 1)
        self._health.most_rows = 1 + max(self.app.size.height // 8, 2)

    def _fill_tile(self, tile: Tile) -> None:
        scope = self.scope

        def show(found: headlines.Headline) -> None:
            if found.alarming and tile.notice and self.display:
                self.screen.set_focus(tile)
            tile.show(found)
            self._check_health()
            jobs.start(tile, lambda: _curves(scope, tile.topic), tile.show_curves, lambda _: None)

        def fail(error: GpuscopeError) -> None:
            tile.say(_NO_DATA if isinstance(error, MissingDataError) else str(error))

        jobs.start(tile, lambda: scope.ask(headlines.BY_TOPIC[tile.topic]), show, fail)

    def _kernels_shown(self) -> None:
        self._kernels.display = not self._kernels.section.frame.is_empty()

    def _show_sites(self, section: Section | None) -> None:
        self._sites.display = section is not None
        if section:
            self._sites.heading = section.title
            self._sites.show(section)

    def _check_health(self) -> None:
        scope = self.scope

        def show(result: tuple[str, list[tuple[str, str]]]) -> None:
            identity, self._found = result
            lines = [(f"{kind}: {words}", kind) for kind, words in self._found]
            if all(kind == "info" for kind, _ in self._found):
                lines.insert(0, ("No loss or damage was found.", "success"))
            if len(lines) > (room := max(2, self.app.size.height // 8)):
                lines[room - 1 :] = [(f"{len(lines) - room + 1} more: w lists all.", "quiet")]
            self._health.heading = identity or "Trace"
            self._health.show(lines)

        self.fill(self._health, lambda: _health(scope), show)

    async def action_warnings(self) -> None:
        found = self._found or [("", "Nothing so far. `gpuscope info` checks every chunk.")]
        await self.app.push_screen(Sheet({"Lost, skipped or assumed": found}))

    def on_tile_chosen(self, event: Tile.Chosen) -> None:
        self.post_message(self.Jump(_PAGES[event.topic]))

    def on_listing_chosen(self, event: Listing.Chosen) -> None:
        row = event.listing.row or {}
        if event.listing is self._findings:
            title = "Ranks" if row["rule"] == "hang" else _PAGES[row["topic"]]
            self.post_message(self.Jump(title, finding=row))
        elif event.listing is self._kernels:
            self.post_message(self.Jump("Kernels", row["name"]))
        else:
            self.post_message(self.Jump("Memory", row.get("call_site") or row["site"]))
