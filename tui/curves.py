"""Memory, power and activity over time, ready to be drawn at any zoom."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from statistics import fmean

import polars as pl

from gpuscope import MissingDataError, Trace
from gpuscope.reports import text
from gpuscope.tui.scope import Scope, Span, gpus_in

# One pass at this resolution serves the first several steps of a zoom.
_FINE_BUCKETS = 1 << 14
_BUSY_BUCKETS = 400
# No power sensor is faster.
_FINEST_POWER_NS = 5_000_000


@dataclass(frozen=True)
class Curve:
    label: str
    color: str
    """A field of `Ink`."""
    starts_ns: list[int]
    step_ns: int
    values: list[float]
    reduce: Callable[[list[float]], float] = max

    def _touching(self, span: Span) -> slice:
        first = bisect_right(self.starts_ns, span.start_ns - self.step_ns)
        return slice(first, bisect_left(self.starts_ns, span.end_ns))

    def over(self, span: Span) -> float | None:
        values = self.values[self._touching(span)]
        return self.reduce(values) if values else None

    def highest_at(self, span: Span) -> int | None:
        """A time in `span` that is close to its highest value."""
        touching = self._touching(span)
        if not (values := self.values[touching]):
            return None
        start_ns = self.starts_ns[touching.start + values.index(max(values))]
        return max(span.start_ns, min(start_ns + self.step_ns, span.end_ns) - 1)


@dataclass(frozen=True)
class Curves:
    """Curves in one unit. Each is drawn in front of those after it."""

    layers: list[Curve]
    unit: Callable[[float], str]
    least_top: float = 0


def _curves(
    frame: pl.DataFrame, columns: dict[str, tuple[str, str]], span: Span, buckets: int
) -> list[Curve]:
    """The known columns of a timeline's first GPU."""
    if frame.is_empty():
        return []
    frame = gpus_in(frame)[0].rows(frame)
    step_ns = -(-span.length_ns // buckets)
    curves: list[Curve] = []
    for column, (label, color) in columns.items():
        known = frame.select("time_ns", column).drop_nulls()
        times, values = (series.to_list() for series in known.iter_columns())
        if values and not any(values == curve.values for curve in curves):
            reduce = fmean if column.startswith("mean") else max
            curves.append(Curve(label, color, times, step_ns, values, reduce))
    return curves


def _memory(trace: Trace, span: Span, buckets: int) -> Curves:
    columns = {
        "allocated_bytes": ("allocated", "memory"),
        "reserved_bytes": ("reserved", "memory_behind"),
        "driver_bytes": ("driver", "memory_far"),
    }
    layers = _curves(trace.memory_timeline(buckets=buckets), columns, span, buckets)
    return Curves(layers, lambda size: text.size(round(size)))


def _power(trace: Trace, span: Span, buckets: int) -> Curves:
    columns = {"mean_power_w": ("mean", "energy"), "max_power_w": ("highest", "energy_behind")}
    return Curves(
        _curves(trace.power_timeline(buckets=buckets), columns, span, buckets), text.power
    )


def _at_zoom(
    read: Callable[[Trace, Span, int], Curves], scope: Scope, span: Span, columns: int
) -> Curves:
    if span.length_ns * _FINE_BUCKETS < 2 * columns * scope.bounds.length_ns:
        narrow = scope.trace.select(start_ns=span.start_ns, end_ns=span.end_ns)
        # A span before the first reading has none, though the run has.
        with suppress(MissingDataError):
            return read(narrow, span, 4 * columns)
    return scope.ask(read, scope.bounds, _FINE_BUCKETS)


def memory(scope: Scope, span: Span, columns: int) -> Curves:
    return _at_zoom(_memory, scope, span, columns)


def power(scope: Scope, span: Span, columns: int) -> Curves:
    margin_ns = max(0, columns * _FINEST_POWER_NS - span.length_ns) // 2
    return _at_zoom(
        _power, scope, Span(span.start_ns - margin_ns, span.end_ns + margin_ns), columns
    )


def busy_share(timeline: pl.DataFrame) -> pl.DataFrame:
    """The share of each bucket that kernels took on each GPU. Streams add up, to 100% at most."""
    length = pl.col("end_ns") - pl.col("start_ns")
    return (
        timeline.filter(table="kernels")
        .group_by("rank", "device", "start_ns", "end_ns")
        .agg(pl.col("busy_ns").cast(pl.Float64).sum())
        .with_columns(share=(pl.col("busy_ns") / length).clip(upper_bound=1))
        .sort("rank", "device", "start_ns")
    )


def busy(scope: Scope) -> Curves:
    # The whole run's index serves every span of it.
    whole, (start_ns, end_ns) = scope.narrowed(None, scope.gpu).trace, scope.bounds
    shares = busy_share(
        whole.timeline(_BUSY_BUCKETS, start_ns=start_ns, end_ns=end_ns, table="kernels")
    )
    step_ns = -(-scope.bounds.length_ns // _BUSY_BUCKETS)
    values = [0.0] * _BUSY_BUCKETS
    if not shares.is_empty():
        for start, end, share in (
            gpus_in(shares)[0].rows(shares)["start_ns", "end_ns", "share"].rows()
        ):
            bucket = ((start + end) // 2 - start_ns) * _BUSY_BUCKETS // scope.bounds.length_ns
            values[max(0, min(bucket, _BUSY_BUCKETS - 1))] = share
    starts = [start_ns + scope.bounds.length_ns * n // _BUSY_BUCKETS for n in range(_BUSY_BUCKETS)]
    curve = Curve("kernels running", "time", starts, step_ns, values, fmean)
    return Curves([curve], lambda share: f"{share:.0%}", least_top=1)
