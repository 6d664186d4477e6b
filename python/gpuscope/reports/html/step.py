"""The events of one step, as lanes for the page's timeline."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import polars as pl

from gpuscope import Trace
from gpuscope.reports import steps, text
from gpuscope.reports.names import distinct_names
from gpuscope.reports.section import Row

_MOST_EVENTS = 10_000
_MOST_LANES = 24
_MOST_LEVELS = 3
_LONGEST_NAME = 160
_AHEAD = "The host's lanes show what it did meanwhile, which may be ahead of the GPU."


def _window(trace: Trace) -> tuple[str, str, Row] | None:
    """A title, a note and a span: the median step of the main phase, or else a short run."""
    for phase in steps.phases(trace)[:1]:
        main = pl.col("phase").eq_missing(phase["phase"])
        every = trace.iterations().filter(~pl.col("warmup"), main)
        every = every.filter(pl.col("rank") == pl.min("rank")).sort("duration_ns", "start_ns")
        if every.height:
            step = every.row(every.height // 2, named=True)
            note = f"This is step {step['iteration']:,}" + ", of median length" * (every.height > 2)
            return "Timeline of a step", note, step
    if 0 < int(trace.kernel_summary()["count"].sum()) <= _MOST_EVENTS:
        return "Timeline", "This is the whole run", trace.gpu_time().row(0, named=True)
    return None


def _events(trace: Trace, part: Trace) -> Iterator[pl.DataFrame]:
    """The first rows of each table. The GPU's have a `category`, and the host's a `thread`."""
    categories = trace.kernel_summary().lazy().select("name", "category")
    kind, thread = pl.col("kind").fill_null("annotation"), pl.col("thread").fill_null(0)
    stream = pl.format("stream {}", "stream").fill_null("kernels")
    for table in (
        part.kernels.join(categories, "name", "left").with_columns(lane=stream),
        part.copies.with_columns(name="kind", lane=pl.lit("copies"), category=pl.lit("copy")),
        part.ranges.filter(kind != "python").with_columns(thread, lane=kind + "s"),
        part.api_calls.with_columns(thread, lane=pl.lit("CUDA calls")),
    ):
        columns = table.select("^(start_ns|end_ns|name|category|lane|thread)$")
        first = columns.bottom_k(_MOST_EVENTS, by="start_ns").collect(engine="streaming")
        yield first.sort("^thread$", "lane", "start_ns", -pl.col("end_ns"))


def _lanes(events: pl.DataFrame) -> dict[str, list[Row]]:
    """On the host, an event that lies within another goes in the lane under it."""
    threads = events["thread"].drop_nulls().unique(maintain_order=True).to_list()
    lanes = defaultdict(list)
    for (label, thread), rows in events.group_by("lane", "thread", maintain_order=True):
        if len(threads) > 1 and thread is not None:
            label = f"{label}, thread {threads.index(thread) + 1}"
        ends: list[int] = []
        for row in rows.iter_rows(named=True):
            ends = [end_ns for end_ns in ends if end_ns > row["start_ns"] and thread is not None]
            if len(ends) < _MOST_LEVELS:
                lanes[f"{'· ' * len(ends)}{label}"].append(row)
                ends.append(row["end_ns"])
    return lanes


def data(trace: Trace) -> dict[str, Any] | None:
    """An event is its start and length in seconds, and the numbers of its name and its key."""
    if not (window := _window(trace)):
        return None
    title, note, span = window
    note += f", on rank {span['rank']}" * (len(trace.ranks) > 1)
    start_ns, end_ns = span["start_ns"], span["end_ns"]
    part = trace.select(start_ns=start_ns, end_ns=end_ns, rank=span["rank"], device=span["device"])
    tables = list(_events(trace, part))
    full = (rows.select(pl.max("start_ns")).item() for rows in tables if len(rows) == _MOST_EVENTS)
    if start_ns < (cut_ns := min(full, default=end_ns)) < end_ns:
        note += f". Only its first {text.duration(cut_ns - start_ns)} is drawn"
        end_ns = cut_ns
    events = pl.concat(tables, how="diagonal").filter(pl.col("start_ns") <= end_ns)
    events = events.with_columns(pl.col("name").str.head(text.LONGEST))
    names = distinct_names(events["name"].unique().sort())
    numbers = {name: number for number, name in enumerate(names)}
    # The colours are those of the step's bar, which has only the larger categories.
    bar = (part for stack in steps.breakdown(trace).stacks[:1] for part in stack.parts)
    hues = {name: hue for name, _, hue in bar if not name.startswith("waiting")}
    hues["other"] = "quiet"
    keys = {None: -1} | {name: number for number, name in enumerate(hues)}

    def drawn(row: Row) -> tuple[float, float, int, int]:
        start, length = row["start_ns"] - start_ns, row["end_ns"] - row["start_ns"]
        key = keys.get(row["category"], keys["other"])
        return start / 1e9, length / 1e9, numbers[row["name"]], key

    lanes = list(_lanes(events).items())
    if len(lanes) > _MOST_LANES:
        note += f". {len(lanes) - _MOST_LANES:,} more lanes are left out"
    return {
        "title": title,
        "note": f"{note}." + f" {_AHEAD}" * bool(events["thread"].count()),
        "span": [0, max(end_ns - start_ns, 1) / 1e9],
        "names": [text.cut(name, _LONGEST_NAME) for name in names.values()],
        "keys": [[hue, text.printable(name)] for name, hue in hues.items()],
        "lanes": [
            {"label": text.cut(label, 40), "events": list(map(drawn, rows))}
            for label, rows in lanes[:_MOST_LANES]
        ],
    }
