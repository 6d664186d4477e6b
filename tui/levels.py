"""One GPU's memory levels at any zoom, at a cost that does not grow with the trace.

`Trace.memory_timeline` on a span must first rebuild the live blocks at its start, which takes
longer the larger the trace is. So wide views come from one fine timeline of the whole run, and
close ones from adding up the sizes of the events in view.
"""

import polars as pl

from gpuscope import Trace
from gpuscope.reports import series
from gpuscope.tui.scope import Span, gpus_in

_FEWEST_BUCKETS, _MOST_BUCKETS = 1 << 15, 1 << 19
# A bucket for this much of the files leaves few events in a view that is too close for them.
_BUCKET_BYTES = 4096
# Sums are checked on this many buckets beyond each end of a view.
_MARGIN = 2


def step_ns(span: Span, buckets: int) -> int:
    return -(-span.length_ns // buckets)


def _buckets_for(trace: Trace) -> int:
    size_bytes = sum(path.stat().st_size for path in trace.paths if path.is_file())
    gpus: int = max(1, trace.devices.select(pl.len()).collect().item())
    return max(_FEWEST_BUCKETS, min(size_bytes // _BUCKET_BYTES, _MOST_BUCKETS // gpus))


class Levels:
    """Its methods give `time_ns` and the columns of `series.LEVELS`, and the length of a row."""

    def __init__(self, trace: Trace, bounds: Span) -> None:
        buckets = _buckets_for(trace)
        frame = trace.memory_timeline(buckets)
        gpu, *others = gpus_in(frame)
        frame = gpu.rows(frame)
        self._events = trace.memory_events.filter(
            pl.col("layer").fill_null("driver") == frame["layer"][0]
        )
        if others:
            self._events = self._events.filter(gpu.owns)
        self._rows = frame.select("time_ns", *series.LEVELS)
        self._edges = frame["time_ns"].append(pl.Series([bounds.end_ns])).rechunk()
        self.step_ns = step_ns(bounds, buckets)

    def _touching(self, span: Span, margin: int) -> slice:
        first, end = self._edges.search_sorted(pl.Series([span.start_ns + 1, span.end_ns]))
        return slice(max(0, first - 1 - margin), min(end + margin, self._rows.height))

    def merged(self, span: Span, buckets: int) -> tuple[pl.DataFrame, int]:
        """The rows that touch `span`, merged until there are no more than `buckets`."""
        rows = self._rows[self._touching(span, 0)]
        each = max(1, -(-rows.height // buckets))
        groups = rows.group_by(bucket=pl.int_range(pl.len()) // each, maintain_order=True)
        return groups.agg(pl.min("time_ns"), pl.max(*series.LEVELS)), self.step_ns * each

    def summed(self, span: Span, buckets: int) -> tuple[pl.DataFrame, int] | None:
        """Rows from the sizes of allocations and frees, if those repeat every known peak nearby.

        They do not where the pool grew, a free waited for a stream, or a free has no size.
        """
        place = self._touching(span, _MARGIN)
        known, edges = self._rows[place], self._edges[place.start : place.stop + 1]
        steady = [name for name in series.LEVELS if name != "allocated_bytes"]
        if known["allocated_bytes"].has_nulls() or known.n_unique(steady) != 1:
            return None
        time, action, size = pl.col("time_ns"), pl.col("action"), pl.col("size_bytes")
        change = pl.when(action == "alloc").then(size).when(action == "free").then(-size)
        events = self._events.filter(time >= edges[0], time < edges[-1])
        changes = events.select(time, change=change).collect()
        if changes["change"].has_nulls():
            return None
        if not changes["time_ns"].is_sorted():
            changes = changes.sort(time, maintain_order=True)
        times, levels = changes["time_ns"], pl.Series([0]).append(changes["change"].cum_sum())
        before = (known["allocated_bytes"] - _peaks(times, levels, edges)).unique()
        if len(before) != 1:
            return None
        step = step_ns(span, buckets)
        fine = pl.int_range(span.start_ns, span.end_ns + step, step, eager=True)
        peaks = _peaks(times, levels, fine) + before[0]
        rows = pl.DataFrame({"time_ns": fine[:-1], "allocated_bytes": peaks})
        return rows.join(known[:1, steady], how="cross"), step


def _peaks(times: pl.Series, levels: pl.Series, edges: pl.Series) -> pl.Series:
    """The highest level between each two edges. `levels[n]` is the level after `n` events."""
    counts = times.search_sorted(edges, side="left").cast(pl.Int64)
    spans = pl.DataFrame({"first": counts[:-1], "last": counts[1:]})
    within = pl.lit(levels).implode().list.slice("first", pl.col("last") - pl.col("first") + 1)
    return spans.select(within.list.max()).to_series()
