"""Streams, copies, ranges and calls as lanes of events."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import groupby
from typing import ClassVar, NamedTuple

import polars as pl
from rich.cells import cell_len, set_cell_size
from rich.segment import Segment
from rich.style import Style
from textual import events

from gpuscope.reports import text
from gpuscope.tui.keys import key
from gpuscope.tui.palette import Palette, hue
from gpuscope.tui.scope import Span
from gpuscope.tui.viewport import Viewport
from gpuscope.tui.widgets.drawing import GUTTER, Cell, Line, upright
from gpuscope.tui.widgets.plot import Plot

THICKEST = 3
_NAMED_COLUMNS = 3
_SHARED = re.compile(r"^(\w+::)+(evaluate_function: )?")
_KINDS = {None: "ranges", "annotation": "ranges", "operator": "ops"}


class Search(NamedTuple):
    """A part of a name as the user typed it, or the whole of one that another screen gave."""

    text: str
    exact: bool = False

    def matches(self, name: str) -> bool:
        return name == self.text if self.exact else self.text.lower() in name.lower()


class Lane(NamedTuple):
    table: str
    kind: str | None
    stream: int | None
    thread: int | None
    depth: int | None
    device: int | None

    def label(self, among: list["Lane"]) -> str:
        """A name that tells it from the other lanes. Threads are numbered as they come."""
        devices = {lane.device for lane in among} - {None}
        gpu = f"{self.device}: " if len(devices) > 1 and self.device is not None else ""
        threads = list(dict.fromkeys(lane.thread for lane in among if lane.thread is not None))
        thread = ""
        if len(threads) > 1 and self.thread is not None:
            thread = f" t{threads.index(self.thread) + 1}"
        match self.table:
            case "kernels":
                stream = "stream" if len(f"{gpu}{self.stream}") <= 3 else "s"
                return gpu + ("kernels" if self.stream is None else f"{stream} {self.stream}")
            case "path":
                return "critical"
            case "copies":
                return gpu + (
                    "memset" if self.kind == "set" else text.printable(f"copy {self.kind}")
                )
            case "ranges" if self.depth:
                return f"depth {self.depth}"
            case "ranges":
                return text.printable(_KINDS.get(self.kind) or str(self.kind)) + thread
        return f"calls{thread}"

    def describe(self) -> str:
        parts = {"GPU": self.device, "stream": self.stream, "thread": self.thread}
        return ", ".join(f"{name} {value}" for name, value in parts.items() if value is not None)


PATH = Lane("path", None, None, None, None, None)
"""The critical path of one step."""


class Bucket(NamedTuple):
    """A row of `Trace.timeline`, without its lane."""

    start_ns: int
    end_ns: int
    busy_ns: int
    events: int
    name: str
    event_start_ns: int
    event_end_ns: int

    @property
    def event(self) -> Span:
        return Span(self.event_start_ns, self.event_end_ns)

    @property
    def share(self) -> float:
        return min(1, self.busy_ns / (self.end_ns - self.start_ns))


def in_order(lanes: Iterable[Lane]) -> list[Lane]:
    """Python's frames come last, and last of all those of threads that do nothing else."""
    every = list(lanes)
    working = {lane.thread for lane in every if lane.kind != "python"}
    return sorted(every, key=lambda it: (it.kind == "python", it.thread not in working))


def by_lane(timeline: pl.DataFrame) -> dict[Lane, pl.DataFrame]:
    parts = timeline.rename({"count": "events"}).partition_by(Lane._fields, as_dict=True)
    return {Lane(*lane): frame[Bucket._fields] for lane, frame in parts.items()}


@lru_cache(maxsize=4096)
def _label(name: str) -> str:
    """A block is narrow, so its name begins after what all operators share."""
    return _SHARED.sub("", text.shown("name", name)) or "::"


def _written(words: str, width: int, style: Style) -> list[Cell]:
    """A cell for each column, so a wide character is followed by an empty one."""
    glyphs = set_cell_size(f"▏{words}", width)
    cells: list[Cell] = [(part, style) for g in glyphs for part in (g, "")[: cell_len(g)]]
    return (cells + [(" ", style)] * width)[:width]


def _paint(
    placed: list[Bucket | None], rows: int, search: Search | None, palette: Palette
) -> Iterator[Sequence[Cell]]:
    """The cells of each column of a lane, from the top down."""
    # A lane at its full height would run into the one above.
    tallest = 7 if rows == 1 else 8 * rows - 4
    for _, group in groupby(placed, lambda bucket: bucket and (bucket.name, bucket.event_start_ns)):
        run = list(group)
        if (first := run[0]) is None:
            yield from [[(" ", None)] * rows] * len(run)
            continue
        wanted = not search or search.matches(first.name)
        color = hue(first.name) if wanted else "rule"
        if len(run) < _NAMED_COLUMNS:
            for bucket in filter(None, run):
                height = max(1, round(bucket.share * tallest))
                yield [(glyph, palette.style(color)) for glyph in upright(height, rows)]
            continue
        style = palette.style(color, "reverse bold" if wanted and search else "reverse")
        if not wanted and palette.colored:
            style = palette.style("foreground", on=color)
        length = text.duration(first.event.length_ns)
        texts = [_label(first.name), length if len(length) < len(run) else ""][: max(1, rows - 1)]
        block = [[("▄", palette.style(color))] * len(run)] if rows > 1 else []
        yield from zip(*block, *(_written(t, len(run), style) for t in texts), strict=True)


class Lanes(Plot, can_focus=True):
    """An event that is wide enough is a named block. Elsewhere, height is the share of time."""

    BINDINGS: ClassVar = [
        key("j,down", "move(1)", "Next lane"),
        key("k,up", "move(-1)", "Previous lane"),
        key("d,ctrl+d,pagedown", "move(8)", "Eight lanes down"),
        key("u,ctrl+u,pageup", "move(-8)", "Eight lanes up"),
    ]

    def __init__(self, view: Viewport) -> None:
        super().__init__(view)
        self.lanes: list[Lane] = []
        self._frames: dict[Lane, pl.DataFrame] = {}
        self.current = 0
        self.search: Search | None = None
        self._first = 0
        self._painted: dict[Lane, list[tuple[Cell, ...]]] = {}
        self._painted_for: object = None
        self._looked_for: tuple[Lane, Span] | None = None

    @property
    def lane(self) -> Lane | None:
        return self.lanes[self.current] if self.lanes else None

    def set_lanes(self, lanes: list[Lane]) -> None:
        self.current = lanes.index(self.lane) if self.lane in lanes else 0
        self.lanes = lanes

    def _buckets(self, lane: Lane | None) -> Iterator[Bucket]:
        """A lane's rows become Python objects only when they are needed."""
        return map(Bucket._make, self._frames[lane].rows() if lane and lane in self._frames else ())

    def show(self, frames: dict[Lane, pl.DataFrame]) -> None:
        self._frames, self._painted = frames, {}
        self._find_lane()
        self.say(None)

    def look_for(self, lane: Lane, event: Span) -> None:
        """Move to the lane of an event, at whatever depth, as soon as it is among the buckets."""
        self._looked_for = lane, event
        self._find_lane()

    def _find_lane(self) -> None:
        if self._looked_for is None:
            return
        for index, lane in enumerate(self.lanes):
            places = ((lane._replace(depth=None), bucket.event) for bucket in self._buckets(lane))
            if self._looked_for in places:
                self.current, self._looked_for = index, None
                return

    def by_column(self, lane: Lane | None) -> list[Bucket | None]:
        """Buckets of an earlier view are stretched to this one, until its own arrive."""
        count = self.columns
        placed: list[Bucket | None] = [None] * count
        for bucket in self._buckets(lane):
            first, end = (self.view.edge(time_ns, count) for time_ns in bucket[:2])
            placed[first:end] = [bucket] * (end - first)
        return placed

    def action_move(self, lanes: int) -> None:
        self.current = max(0, min(self.current + lanes, len(self.lanes) - 1))
        self._looked_for = None
        self.post_message(self.Pointed("press", self.view.cursor_ns))

    def on_mouse_down(self, event: events.MouseDown) -> None:
        self.action_move(self._first + event.y // self.thickness(self.size.height) - self.current)

    def on_mouse_scroll_up(self, event: events.MouseScrollUp) -> None:
        if event.x < GUTTER:
            self.action_move(-1)

    def on_mouse_scroll_down(self, event: events.MouseScrollDown) -> None:
        if event.x < GUTTER:
            self.action_move(1)

    def thickness(self, height: int) -> int:
        return max(1, min(height // max(len(self.lanes), 1), THICKEST))

    def draw(self, width: int, height: int) -> list[Line]:
        rows = self.thickness(height)
        count = height // rows
        first = max(min(self._first, self.current), self.current - count + 1)
        self._first = first = max(0, min(first, len(self.lanes) - count))
        # A move of the cursor leaves the lanes as they are.
        state = self.view.span, width, rows, self.search, self.palette
        if state != self._painted_for:
            self._painted_for, self._painted = state, {}
        lines: list[tuple[Segment, Sequence[Cell]]] = []
        for index, lane in enumerate(self.lanes[first : first + count], first):
            if lane not in self._painted:
                cells = _paint(self.by_column(lane), rows, self.search, self.palette)
                self._painted[lane] = list(zip(*cells, strict=True))
            above, below = index == first > 0, index == first + count - 1 < len(self.lanes) - 1
            label = text.fit(lane.label(self.lanes), GUTTER - 2, right=True)
            style = self.palette.style("accent", "reverse") if index == self.current else None
            labels = [Segment("")] * (rows - 1)
            labels.append(Segment(("↑" if above else "↓" if below else " ") + label, style))
            lines += zip(labels, self._painted[lane], strict=True)
        return self.overlaid(lines)
