"""Every stream, copy, range and call over time, with memory, power and activity beneath."""

from collections.abc import Iterable
from functools import partial
from typing import ClassVar, NamedTuple

import polars as pl
from textual.widget import Widget

from gpuscope import GpuscopeError, MissingDataError, Trace
from gpuscope.reports import host, text
from gpuscope.reports.section import Row, Section
from gpuscope.reports.time import HOW_TO_RECORD
from gpuscope.tui import curves, jobs
from gpuscope.tui.dialogs import Prompt, Sheet, tell
from gpuscope.tui.keys import key
from gpuscope.tui.scope import Scope, Span, gpus_in
from gpuscope.tui.stall import StallSheet
from gpuscope.tui.time_page import TimePage
from gpuscope.tui.widgets.drawing import Paragraphs
from gpuscope.tui.widgets.lanes import PATH, Bucket, Lane, Lanes, Search, by_lane, in_order
from gpuscope.tui.widgets.plot import Chart

_EXTENT_BUCKETS = 256
_FRAME_ROWS = 6
_CHART_ROWS = 4


class _Extent(NamedTuple):
    lanes: list[Lane]
    active: Span
    """From the first event to the last. Sensors often run for much longer."""
    middle_ns: int
    """Half of the events' time lies on each side of it."""
    middle_lane: Lane
    """The lane that has an event at that time."""


def _extent(scope: Scope, table: str | None) -> _Extent | None:
    """The lanes of the whole run. Finding them also indexes it."""
    timeline = scope.trace.timeline(_EXTENT_BUCKETS, table=table)
    if timeline.is_empty():
        if table is None:
            raise MissingDataError(f"There are no kernels, copies or ranges. {HOW_TO_RECORD}")
        return None
    busy = pl.col("busy_ns").cast(pl.Float64)
    later = timeline.sort("start_ns").filter(busy.cum_sum() >= busy.sum() / 2)
    active = timeline.select(pl.min("start_ns"), pl.max("end_ns")).row(0)
    middle_ns = sum(later["event_start_ns", "event_end_ns"].row(0)) // 2
    lane = Lane(*later.select(Lane._fields).row(0))
    return _Extent(in_order(by_lane(timeline)), Span(*active), middle_ns, lane)


def _with_power(scope: Scope) -> Scope:
    return scope.on_first(gpus_in(scope.ask(Trace.power_timeline, 1)))


# For each chart, how to narrow a rank to one GPU, and how to read its curves.
_CHARTS = {
    "Memory": (Scope.on_fullest_gpu, curves.memory),
    "Power": (_with_power, curves.power),
    "Active units": (_with_power, curves.activity),
}


def _about(bucket: Bucket | None) -> list[tuple[str, str]]:
    if bucket is None:
        return [("Nothing in this lane here.", "quiet")]
    name = text.shown("name", bucket.name)
    more = bucket.name if name != bucket.name else ""
    if bucket.events > 1:
        width = text.duration(bucket.end_ns - bucket.start_ns)
        more = f"The longest of {bucket.events:,} here, which fill {bucket.share:.0%} of {width}."
    return [(f"{text.duration(bucket.event.length_ns)}  {name}", "foreground"), (more, "quiet")]


def _path_buckets(path: pl.DataFrame, columns: list[Span]) -> pl.DataFrame:
    """The part of a critical path that is at the middle of each column."""
    parts = path.select(
        name=pl.coalesce("name", "kind"), event_start_ns="start_ns", event_end_ns="end_ns"
    )
    middle = pl.col("start_ns") + (pl.col("end_ns") - pl.col("start_ns")) // 2
    return (
        pl.DataFrame(columns, ["start_ns", "end_ns"], orient="row")
        .with_columns(middle=middle, busy_ns=pl.col("end_ns") - pl.col("start_ns"), events=1)
        .join_asof(parts, left_on="middle", right_on="event_start_ns")
        .filter(pl.col("middle") < pl.col("event_end_ns"))
        .select(Bucket._fields)
    )


def _about_path(path: pl.DataFrame) -> tuple[str, str]:
    kinds = path.group_by("kind").agg(ns=(pl.col("end_ns") - pl.col("start_ns")).sum())
    parts = (f"{kind} {text.duration(ns)}" for kind, ns in kinds.sort("ns").reverse().rows())
    return f"The step's critical path: {', '.join(parts)}.", "quiet"


class TimelinePage(TimePage):
    TITLE = "Timeline"
    HINTS = "hjkl move, +-0 zoom, ⏎ to event, v select, / search, wb next event, i details"
    BINDINGS: ClassVar = [
        key("enter", "frame", "Zoom to the lane's nearest event"),
        key("w", "hop(1)", "Next event in the lane"),
        key("b", "hop(-1)", "Previous event in the lane"),
        key("g,home", "end(0)", "Start of the run"),
        key("G,end", "end(1)", "End of the run"),
        key("x", "select_event", "Select the span of the event under the cursor"),
        key("slash", "search", "Search for an event by name"),
        key("n", "find(False)", "Next match"),
        key("N", "find(True)", "Previous match"),
        key("i", "inspect", "Show the event in full"),
        key("c", "critical_path", "Show or hide the critical path of the step at the cursor"),
        key("escape", "unmark", "Stop selecting, or clear the search"),
    ]

    _shown: Scope
    """The whole run of one rank. A selected span is marked on it."""

    def __init__(self) -> None:
        super().__init__()
        self._lanes = Lanes(self.view)
        self._charts = {Chart(self.view, title): title for title in _CHARTS}
        self._detail = Paragraphs("", id="event")
        self._indexed: str | None = ""
        """The table that can be drawn without a pass: none, one, or with `None` all."""
        self._charted: dict[Chart, Scope] = {}
        self._timeline = pl.DataFrame()
        self._match: Span | None = None
        self._path = pl.DataFrame()

    def body(self) -> Iterable[Widget]:
        return self.axis, self._lanes, *self._charts, self._detail

    def load(self) -> None:
        shown = self.scope.narrowed(None, self.scope.gpu).on_one_rank()
        if shown is not getattr(self, "_shown", None):
            self._shown, self._indexed, self._charted = shown, "", {}
            self._set_path(pl.DataFrame())
        self.set_view(shown)
        self.view.selected = self.scope.span
        if self._indexed is not None:
            self._index("kernels")
        for chart in self._charts.keys() - self._charted.keys():
            self._first_fill(chart, shown)
        self.changed()

    def _index(self, table: str | None) -> None:
        """Kernels come first, so that they can be explored while the other tables are read."""
        shown = self._shown

        def show(found: _Extent | None) -> None:
            if found and not self._lanes.lanes and not self._lanes.search:
                self._open_on(found)
            if found and (table is None or self._lanes.notice):
                self._lanes.set_lanes([PATH] * bool(self._path.height) + found.lanes)
                self._share_height()
                self._indexed = table
                self._read_lanes()
            if table is not None:
                self._index(None)

        def fail(error: GpuscopeError) -> None:
            self._lanes.say(str(error))
            self._detail.say("")

        jobs.start(self, lambda: _extent(shown, table), show, fail)

    def _open_on(self, found: _Extent) -> None:
        if self.view.span == self.view.bounds:
            # With no kernels, as in a memory snapshot, the charts matter more than the lanes.
            if found.middle_lane.table == "kernels":
                self.view.open_on(found.active)
            self.view.point(found.middle_ns)
            self._lanes.set_lanes(found.lanes)
            self._lanes.current = found.lanes.index(found.middle_lane)
            self.changed()

    def _first_fill(self, chart: Chart, shown: Scope) -> None:
        """Panning must not cancel the one long pass that each chart needs."""
        title = self._charts[chart]
        choose, read = _CHARTS[title]

        def first_pass() -> Scope | None:
            scope = choose(shown)
            return scope if read(scope, scope.bounds, 1).layers else None

        def show(scope: Scope | None) -> None:
            chart.display = scope is not None
            self._share_height()
            if scope:
                chart.heading = title if scope is shown else f"{title}, {scope.gpu}"
                self._charted[chart] = scope
                self.fill_chart(chart, read, scope)

        jobs.start(chart, first_pass, show, lambda _: show(None))

    def _share_height(self) -> None:
        """Lanes take what the charts can spare, and grow thicker where there are few."""
        height = self.app.size.height - _FRAME_ROWS
        charts = sum(chart.display for chart in self._charts)
        room = max(2, height - charts * max(_CHART_ROWS, height // 6))
        rows = len(self._lanes.lanes) * self._lanes.thickness(room)
        self._lanes.styles.height = min(rows or 2, room)

    def on_resize(self) -> None:
        self._share_height()

    def read_view(self) -> None:
        self._read_lanes()
        for chart, scope in self._charted.items():
            self.fill_chart(chart, _CHARTS[self._charts[chart]][1], scope)

    def _read_lanes(self) -> None:
        if (table := self._indexed) == "":
            return
        trace, columns, (start_ns, end_ns) = self._shown.trace, self.columns, self.view.span

        def show(timeline: pl.DataFrame) -> None:
            self._timeline = timeline
            edges = [self.view.span_of(column, columns) for column in range(columns)]
            path = {PATH: _path_buckets(self._path, edges)} if self._path.height else {}
            self._lanes.show(by_lane(timeline) | path)
            self.read_cursor(False)

        read = partial(trace.timeline, columns, start_ns=start_ns, end_ns=end_ns, table=table)
        self.fill(self._lanes, read, show)

    @property
    def _bucket(self) -> Bucket | None:
        return self._lanes.by_column(self._lanes.lane)[self._lanes.cursor_column]

    def read_cursor(self, moved: bool) -> None:
        if moved:
            self._match = None
        if (lane := self._lanes.lane) is None or self._lanes.notice:
            return
        column = self.cursor_span
        gpu = self._shown.gpu
        place = [self.view.clock.instant(self.view.cursor_ns, column.length_ns), lane.describe()]
        self._detail.heading = " · ".join(filter(None, [*place, gpu and f"rank {gpu.rank}"]))
        about = _about(self._bucket)
        self._detail.show([about[0], _about_path(self._path)] if lane == PATH else about)

    def exported(self) -> Section | None:
        return None if self._lanes.notice else Section("timeline", "Timeline", self._timeline)

    def show_evidence(self, finding: Row) -> None:
        """A stall also has a stack, which opens over its gap."""
        super().show_evidence(finding)
        scope = self.scope

        def show(section: Section) -> None:
            rows = section.frame.filter(call_site=finding["subject"], rank=finding["rank"])
            stall = finding if "stack" in finding else next(rows.iter_rows(named=True), None)
            if stall and self.app.screen is self.screen:
                self.app.push_screen(StallSheet(stall, scope.trace.paths))

        if finding.get("stack") or finding.get("rule") in ("waiting-on-host", "needless-syncs"):
            jobs.start(self, lambda: scope.ask(host.stalls), show, lambda _: None, "stall")

    def action_frame(self) -> None:
        placed, cursor = self._lanes.by_column(self._lanes.lane), self._lanes.cursor_column
        near = [(abs(column - cursor), bucket) for column, bucket in enumerate(placed) if bucket]
        if near:
            self.view.frame(min(near)[1].event, 1)
            self.changed()

    def _set_path(self, path: pl.DataFrame) -> None:
        self._path = path
        others = [lane for lane in self._lanes.lanes if lane != PATH]
        self._lanes.set_lanes([PATH] * bool(path.height) + others)
        self._share_height()

    def action_critical_path(self) -> None:
        cursor_ns = self.view.cursor_ns
        find = partial(self._shown.trace.critical_path, cursor_ns)

        def show(path: pl.DataFrame) -> None:
            self._set_path(path)
            if path.height:
                self._lanes.current = 0
                self.view.show(Span(path["start_ns"][0], path["end_ns"][-1]))
            self.changed()

        if self._path.height and self._path["start_ns"][0] <= cursor_ns < self._path["end_ns"][-1]:
            show(pl.DataFrame())
        else:
            jobs.start(self, find, show, lambda error: tell(self, str(error), "warning"), "path")

    def action_select_event(self) -> None:
        if (bucket := self._bucket) and bucket.event.length_ns:
            self.post_message(self.Narrow(bucket.event, self.scope.gpu))

    def action_hop(self, step: int) -> None:
        placed, here = self._lanes.by_column(self._lanes.lane), self._bucket
        ahead = range(self._lanes.cursor_column, len(placed) if step > 0 else -1, step)
        others = (c for c in ahead if (b := placed[c]) and not (here and b.event == here.event))
        self.action_step(next(others, ahead.stop) - ahead.start)

    def action_end(self, last: int) -> None:
        self.view.point(self.view.bounds[last])
        self.changed(moved=True)

    async def action_inspect(self) -> None:
        if (bucket := self._bucket) and (lane := self._lanes.lane):
            fields = {
                "name": bucket.name,
                "start": self.view.clock.instant(bucket.event_start_ns, 1),
                "duration": text.duration(bucket.event.length_ns),
                "start_ns": str(bucket.event_start_ns),
                "where": lane.describe() or text.UNKNOWN,
            }
            title = "On the critical path" if lane == PATH else f"One of the {lane.table}"
            await self.app.push_screen(Sheet({title: list(fields.items())}))

    async def action_search(self) -> None:
        def search(words: str | None) -> None:
            if words:
                self._lanes.search = Search(words)
                self._find(self.view.cursor_ns, backward=False)

        await self.app.push_screen(Prompt("Search:"), search)

    def reveal(self, subject: str) -> None:
        self._lanes.search = Search(subject, exact=True)
        self._find(self.scope.bounds.start_ns, backward=False)

    def action_find(self, backward: bool) -> None:
        from_ns = self._match.start_ns + (not backward) if self._match else self.view.cursor_ns
        self._find(from_ns, backward=backward)

    def _find(self, from_ns: int, *, backward: bool) -> None:
        """Go to the next match, from the other end of the run if need be."""
        if not (search := self._lanes.search):
            return
        shown = self._shown
        nearest = partial(
            shown.trace.find_event, search.text, backward=backward, exact=search.exact
        )

        def find() -> pl.DataFrame:
            return nearest() if (found := nearest(from_ns)).is_empty() else found

        def show(found: pl.DataFrame) -> None:
            if found.height:
                self._show_match(found)
                return
            where = f" on {shown.gpu}" if shown.gpu else ""
            others = " Choose another GPU with ], then press n." if shown.gpu else ""
            tell(self, f"No event{where} matches “{text.cut(search.text, 60)}”.{others}", "warning")
            if not shown.gpu:
                self._lanes.search = None
                self._lanes.redraw()

        self.fill(self._detail, find, show)

    def _show_match(self, found: pl.DataFrame) -> None:
        row = found.row(0, named=True)
        self._match = event = Span(row["start_ns"], row["end_ns"])
        self._lanes.look_for(Lane(*map(row.get, Lane._fields)), event)  # type: ignore[arg-type]
        if not 3 <= event.length_ns * self.columns // self.view.span.length_ns <= self.columns:
            self.view.frame(event, 3)
        self.view.point(event.start_ns + event.length_ns // 2)
        self.changed()

    def action_unmark(self) -> None:
        if self.view.anchor_ns is None:
            self._lanes.search = None
        super().action_unmark()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        searching = action == "unmark" and bool(self._lanes.search)
        return searching or super().check_action(action, parameters)
