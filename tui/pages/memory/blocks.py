"""The blocks of one instant: how long they live, and where they lie."""

import polars as pl
from rich.segment import Segment

from gpuscope.reports import text
from gpuscope.reports.memory.paths import NO_STACK, stackless_name
from gpuscope.reports.section import Row, Section
from gpuscope.tui.palette import hue
from gpuscope.tui.viewport import Viewport
from gpuscope.tui.widgets.drawing import Cell, Line, joined
from gpuscope.tui.widgets.listing import CaptionedRows
from gpuscope.tui.widgets.plot import columns_in

_FREE_COLUMNS = 14
_NO_SEGMENTS = "No segment is known here. The map needs a pool's addresses, as `record` gives."


def _site(row: Row, stackless: str = NO_STACK) -> str:
    return text.short_site(row["call_site"] or stackless)


class Lifetimes(CaptionedRows):
    """Each live block from its allocation to its free, on the chart's own axis."""

    def __init__(self, view: Viewport) -> None:
        super().__init__(id="live_blocks")
        self._view, self._stackless = view, NO_STACK

    def show(self, live: pl.DataFrame) -> None:
        self._stackless = stackless_name(live)
        self.show_rows(live, "No block is known to be live here.")

    def draw_row(self, row: Row, here: bool, width: int) -> Line:
        view, columns = self._view, columns_in(width)
        first = min(view.edge(row["start_ns"], columns), columns - 1)
        end = columns if row["end_ns"] is None else view.edge(row["end_ns"], columns)
        length, site = max(1, end - first), _site(row, self._stackless)
        life = self.styled("━" * (length - 1) + ("▶" if row["end_ns"] is None else "━"), hue(site))
        before, after = first, columns - first - length
        if max(before, after) < min(len(site), length) + 2:
            label = Segment(f" {text.cut(site, length - 4)} ")
            rest = Segment(life.text[label.cell_length + 1 :], life.style)
            line = [Segment(" " * before), Segment("━", life.style), label, rest]
        elif before > after:
            label = Segment(f"{text.cut(site, before - 1)} ")
            line = [Segment(" " * (before - label.cell_length)), label, life]
        else:
            line = [Segment(" " * before), life, Segment(f" {text.cut(site, after - 1)}")]
        return self.row_label(text.size(row["size_bytes"]), here) + line

    def caption(self, row: Row) -> str:
        clock = self._view.clock
        life = "never freed"
        if row["end_ns"] is not None:
            length = row["end_ns"] - row["start_ns"]
            life = f"{length:,} events" if clock.counts_events else text.duration(length)
            life = f"lives for {life}"
        facts = [f"from {clock.instant(row['start_ns'])}, {life}", row["kind"], row["range"]]
        return " · ".join(filter(None, facts))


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


class AddressMap(CaptionedRows):
    """Each segment across the width, with its blocks in the colours of their call sites."""

    def exported(self) -> Section:
        return Section("segments", "", self.frame.drop("spans"))

    def show(self, segments: pl.DataFrame) -> None:
        self.show_rows(segments, _NO_SEGMENTS)

    def draw_row(self, row: Row, here: bool, width: int) -> Line:
        cells = joined(self._cells(row, max(1, columns_in(width) - _FREE_COLUMNS)))
        free = f"{text.size(row['free_bytes'])} free" if row["free_bytes"] else ""
        return [
            *self.row_label(text.size(row["segment_bytes"]), here),
            *cells,
            self.styled(f"{free:>{_FREE_COLUMNS}}", "quiet"),
        ]

    def _cells(self, row: Row, columns: int) -> list[Cell]:
        """A block of any size takes a cell, since the smallest can pin a segment."""
        cells: list[Cell] = [("·", self.palette.style("rule"))] * columns
        scale = columns / max(row["segment_bytes"], 1)
        for span in row["spans"]:
            if span["state"] != "free":
                start = (span["address"] - row["segment_address"]) * scale
                first = max(0, min(round(start), columns - 1))
                end = max(first + 1, min(round(start + span["size_bytes"] * scale), columns))
                glyph = "▆" if span["state"] == "live" else "▂"
                cells[first:end] = [(glyph, self.palette.style(hue(_site(span))))] * (end - first)
        return cells

    def caption(self, row: Row) -> str:
        more = f" and {row['blocks'] - 1:,} more" * (row["blocks"] > 1)
        held = f"held by {_site(row)}{more}" if row["blocks"] else "empty"
        gap = row["largest_free_bytes"] and f"largest gap {text.size(row['largest_free_bytes'])}"
        return " · ".join(filter(None, [gap, held, text.cell("address", row["segment_address"])]))
