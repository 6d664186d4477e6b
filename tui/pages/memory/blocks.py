"""The blocks of one instant: what they add up to, how long they live, and where they lie."""

from typing import Any

import polars as pl
from rich.segment import Segment

from gpuscope.reports import text
from gpuscope.reports.cells import short_site
from gpuscope.reports.memory.paths import NO_STACK
from gpuscope.tui.ink import pen
from gpuscope.tui.viewport import Viewport
from gpuscope.tui.widgets.drawing import Cell, Drawing, Line, cut, joined, padded, width_of
from gpuscope.tui.widgets.listing import Listing
from gpuscope.tui.widgets.plot import GUTTER, columns_in

# A column of the ledger, its label, its colour, and its glyph where there is no colour.
_PARTS = (
    ("requested_bytes", "requested", "memory", "█"),
    ("rounding_bytes", "rounding", "caution", "▓"),
    ("allocated_bytes", "allocated", "memory", "█"),
    ("free_bytes", "cached", "memory_behind", "▒"),
    ("other_bytes", "other libraries", "time", "▚"),
    ("remainder_bytes", "context etc.", "quiet", "░"),
)


def _site(row: dict[str, Any]) -> str:
    return short_site(row["call_site"] or NO_STACK)


class Ledger(Drawing):
    """One bar for the whole device, and what makes it up."""

    def __init__(self) -> None:
        super().__init__("", id="ledger")
        self._row: dict[str, Any] = {}

    def show(self, heading: str, row: dict[str, Any]) -> None:
        self.heading = heading
        self._row = row if row.get("requested_bytes") is None else {**row, "allocated_bytes": None}
        self.say(None)

    def remark(self) -> Line:
        used, total = (self._row.get(f"device_{name}_bytes") for name in ("used", "total"))
        words = [used and f"{text.size(used)} used", total and f"{text.size(total)} on the GPU"]
        return [Segment(" of ".join(filter(None, words)), self.ink.dim)] if any(words) else []

    def draw(self, width: int, height: int) -> list[Line]:
        parts = [part for part in _PARTS if self._row.get(part[0])]
        total, columns = sum(max(self._row[part[0]], 0) for part in parts), width - 2
        stack: Line = [Segment(" ")]
        legend: list[Line] = [[]]
        so_far = 0
        for name, label, color, glyph in parts:
            size = self._row[name]
            style, so_far = pen(getattr(self.ink, color)), so_far + max(size, 0)
            cells = round(so_far * columns / (total or 1)) + 1 - width_of(stack)
            stack.append(Segment(("▆" if self.ink.colored else glyph) * cells, style))
            entry = [
                Segment(" ■" if self.ink.colored else f" {glyph}", style),
                Segment(f" {text.size(size)}"),
                Segment(f" {label} ", self.ink.dim),
            ]
            if width_of(legend[-1] + entry) > width:
                legend.append([])
            legend[-1] += entry
        if height != 1 + len(legend):
            self.styles.height = 2 + len(legend)
        return [stack, *legend]


class Rows(Listing):
    """A row for each row of a frame."""

    def __init__(self) -> None:
        super().__init__()
        self.frame = pl.DataFrame()

    @property
    def row_count(self) -> int:
        return self.frame.height

    @property
    def row(self) -> dict[str, Any] | None:
        return self.frame.row(self.cursor, named=True) if self.notice is None else None

    def show(self, frame: pl.DataFrame, if_empty: str) -> None:
        self.frame, self.notice = frame, if_empty if frame.is_empty() else None
        self.move_to(self.cursor)

    def labelled(self, index: int, size_bytes: int) -> Line:
        style = pen(self.ink.accent, None, "reverse") if index == self.cursor else None
        return [Segment(f"{text.size(size_bytes):>{GUTTER - 1}}", style), Segment(" ")]


class Lifetimes(Rows):
    """Each live block from its allocation to its free, on the chart's own axis."""

    def __init__(self, view: Viewport) -> None:
        super().__init__()
        self._view = view

    def draw(self, width: int, height: int) -> list[Line]:
        view, columns, lines = self._view, columns_in(width), []
        for index in self.in_view(height - 1):
            row = self.frame.row(index, named=True)
            first = min(view.edge(row["start_ns"], columns), columns - 1)
            end = columns if row["end_ns"] is None else view.edge(row["end_ns"], columns)
            length, site = max(1, end - first), _site(row)
            color = pen(self.ink.hue(site))
            life = [Segment("━" * (length - 1) + ("▶" if row["end_ns"] is None else "━"), color)]
            before, after = first, columns - first - length
            if max(before, after) < min(len(site), length) + 2:
                label = Segment(f" {cut(site, length - 4)} ")
                rest = life[0].text[label.cell_length + 1 :]
                life = [Segment(" " * before), Segment("━", color), label, Segment(rest, color)]
            elif before > after:
                label = Segment(f"{cut(site, before - 1)} ")
                life = [Segment(" " * (before - label.cell_length)), label, *life]
            else:
                life = [Segment(" " * before), *life, Segment(f" {cut(site, after - 1)}")]
            lines.append(self.labelled(index, row["size_bytes"]) + life)
        lines += [[]] * (height - 1 - len(lines))
        return [*lines, [Segment(f" {cut(self._caption(), width - 2)}", self.ink.dim)]]

    def _caption(self) -> str:
        row, clock = self.frame.row(self.cursor, named=True), self._view.clock
        life = "never freed"
        if row["end_ns"] is not None:
            length = row["end_ns"] - row["start_ns"]
            life = f"{length:,} events" if clock.counts_events else text.duration(length)
            life = f"lives for {life}"
        facts = [f"from {clock.instant(row['start_ns'])}, {life}", row["kind"], row["range"]]
        return " · ".join(filter(None, [f"{self.cursor + 1:,}/{self.row_count:,}", *facts]))


def segments(spans: pl.DataFrame) -> pl.DataFrame:
    """A row for each segment of a `memory_map`, with the most free bytes first."""
    free = pl.col("size_bytes").filter(pl.col("state") == "free")
    pins = pl.col("call_site").filter(pl.col("state") != "free")
    return (
        spans.group_by("segment_address", "segment_bytes", "stream", "pool", maintain_order=True)
        .agg(
            spans=pl.struct("address", "size_bytes", "state", "call_site"),
            free_bytes=free.sum(),
            largest_free_bytes=free.max(),
            blocks=pins.len(),
            call_site=pins.first(),
        )
        .sort("free_bytes", "segment_bytes", descending=True, maintain_order=True)
    )


class AddressMap(Rows):
    """Each segment across the width, with its blocks in the colours of their call sites."""

    _FREE_COLUMNS = 14

    def draw(self, width: int, height: int) -> list[Line]:
        columns, lines = max(1, columns_in(width) - self._FREE_COLUMNS), []
        for index in self.in_view(height - 1):
            row = self.frame.row(index, named=True)
            free = f"{text.size(row['free_bytes'])} free" if row["free_bytes"] else ""
            line = self.labelled(index, row["segment_bytes"]) + joined(self._cells(row, columns))
            lines.append([*line, Segment(f"{free:>{self._FREE_COLUMNS}}", self.ink.dim)])
        lines += [[]] * (height - 1 - len(lines))
        return [
            *lines,
            padded([Segment(f" {cut(self._caption(), width - 2)}", self.ink.dim)], width),
        ]

    def _cells(self, row: dict[str, Any], columns: int) -> list[Cell]:
        """A block of any size takes a cell, since the smallest can pin a segment."""
        cells: list[Cell] = [("·", pen(self.ink.rule))] * columns
        scale = columns / max(row["segment_bytes"], 1)
        for span in row["spans"]:
            if span["state"] != "free":
                start = (span["address"] - row["segment_address"]) * scale
                first = max(0, min(round(start), columns - 1))
                end = max(first + 1, min(round(start + span["size_bytes"] * scale), columns))
                glyph = "▆" if span["state"] == "live" else "▂"
                cells[first:end] = [(glyph, pen(self.ink.hue(_site(span))))] * (end - first)
        return cells

    def _caption(self) -> str:
        row = self.frame.row(self.cursor, named=True)
        held = "empty"
        if row["blocks"]:
            held = f"held by {_site(row)}" + f" and {row['blocks'] - 1:,} more" * (
                row["blocks"] > 1
            )
        gap = row["largest_free_bytes"] and f"largest gap {text.size(row['largest_free_bytes'])}"
        address = text.cell("address", row["segment_address"])
        return " · ".join(
            filter(None, [f"{self.cursor + 1:,}/{self.row_count:,}", gap, held, address])
        )
