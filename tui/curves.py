"""Memory, power and activity over time, ready to be drawn at any zoom."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from statistics import fmean

import polars as pl

from gpuscope import MissingDataError, Trace
from gpuscope.reports import series, text
from gpuscope.tui import levels
from gpuscope.tui.scope import Scope, Span, gpus_in

# One pass at this resolution serves the first several steps of a zoom.
_FINE_BUCKETS = 1 << 15
# A closer look reads half a view more on each side. This many buckets serve four more zooms.
_CLOSER_BUCKETS_PER_COLUMN = 2 * 32
_BUSY_BUCKETS = 400
_SHADES = ("", "_faint", "_faintest")
# No power sensor is faster.
_FINEST_POWER_NS = 5_000_000


def _resolves(step_ns: int, span: Span, columns: int) -> bool:
    return step_ns == 1 or 2 * columns * step_ns <= span.length_ns


@dataclass(frozen=True)
class Curve:
    label: str
    color: str
    """Its role in the palette."""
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

    def changing(self) -> Span:
        """From the first time that it is above zero to its last change."""
        steps = zip(self.starts_ns, self.values, [0, *self.values], strict=False)
        times = [start_ns for start_ns, value, before in steps if value != before] or self.starts_ns
        return Span(times[0], times[-1] + self.step_ns)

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
    """The scale is the same at every zoom, so that an idle period looks idle."""

    span: Span = Span(0, 0)  # noqa: RUF009
    """What was read."""
    finest: bool = False
    """Whether a closer reading would show no more."""

    def suffice(self, span: Span, columns: int) -> bool:
        """Whether a view can be drawn from these, with no further reading."""
        inside = self.span.start_ns <= span.start_ns and span.end_ns <= self.span.end_ns
        step_ns = max((curve.step_ns for curve in self.layers), default=1)
        return inside and (self.finest or _resolves(step_ns, span, columns))

    @classmethod
    def to_scale(cls, layers: list[Curve], unit: Callable[[float], str], span: Span) -> "Curves":
        return cls(layers, unit, max((max(curve.values) for curve in layers), default=0), span)


def _curves(frame: pl.DataFrame, kind: series.Series, step_ns: int) -> list[Curve]:
    """The known columns of a series' first GPU, each fainter than the one before."""
    if "rank" in frame.columns and frame.height:
        frame = gpus_in(frame)[0].rows(frame)
    curves = []
    for (name, label), shade in zip(kind.distinct(frame).items(), _SHADES, strict=False):
        times, values = map(pl.Series.to_list, frame["time_ns", name].drop_nulls().iter_columns())
        reduce = fmean if name.startswith("mean") else max
        curves.append(Curve(label, kind.topic + shade, times, step_ns, values, reduce))
    return curves


def _levels(frame: pl.DataFrame, step_ns: int, span: Span) -> Curves:
    layers = _curves(frame, series.MEMORY, step_ns)
    return Curves.to_scale(layers, lambda size: text.size(round(size)), span)


def _memory(trace: Trace, span: Span, buckets: int) -> Curves:
    return _levels(trace.memory_timeline(buckets), levels.step_ns(span, buckets), span)


def _power(trace: Trace, span: Span, buckets: int) -> Curves:
    layers = _curves(trace.power_timeline(buckets), series.POWER, levels.step_ns(span, buckets))
    return Curves.to_scale(layers, text.power, span)


def _index(trace: Trace, bounds: Span) -> tuple[levels.Levels, Curves]:
    index = levels.Levels(trace, bounds)
    return index, _levels(*index.merged(bounds, _FINE_BUCKETS), bounds)


def _around(scope: Scope, span: Span) -> Span:
    start_ns = max(span.start_ns - span.length_ns // 2, scope.bounds.start_ns)
    return Span(start_ns, min(span.end_ns + span.length_ns // 2, scope.bounds.end_ns))


def _at_zoom(
    read: Callable[[Trace, Span, int], Curves],
    known: Curves,
    scope: Scope,
    span: Span,
    columns: int,
) -> Curves:
    """What is `known`, if it is fine enough, or else a closer reading on the same scale."""
    if not known.suffice(span, columns) and (around := _around(scope, span)) != scope.bounds:
        narrow = scope.trace.select(start_ns=around.start_ns, end_ns=around.end_ns)
        # A span before the first reading has none, though the run has.
        with suppress(MissingDataError):
            found = read(narrow, around, columns * _CLOSER_BUCKETS_PER_COLUMN)
            return replace(found, least_top=known.least_top)
    return known


def memory(scope: Scope, span: Span, columns: int) -> Curves:
    index, whole = scope.ask(_index, scope.bounds)
    known, around = whole, _around(scope, span)
    buckets = columns * _CLOSER_BUCKETS_PER_COLUMN
    if not whole.suffice(span, columns):
        too_coarse = not _resolves(index.step_ns, span, columns)
        rows = (too_coarse and index.summed(around, buckets)) or index.merged(around, buckets)
        closer = _levels(*rows, around)
        known = replace(closer, least_top=whole.least_top) if closer.layers else whole
    return _at_zoom(_memory, known, scope, span, columns)


def power(scope: Scope, span: Span, columns: int) -> Curves:
    margin_ns = max(0, columns * _FINEST_POWER_NS - span.length_ns) // 2
    span = Span(span.start_ns - margin_ns, span.end_ns + margin_ns)
    found = _at_zoom(_power, scope.ask(_power, scope.bounds, _FINE_BUCKETS), scope, span, columns)
    return replace(found, finest=True) if margin_ns else found


def busy(scope: Scope, span: Span) -> Curves:
    # The whole run's index serves every span of it.
    frame = series.busy(scope.narrowed(None, scope.gpu).trace, _BUSY_BUCKETS, span)
    layers = _curves(frame, series.BUSY, levels.step_ns(span, _BUSY_BUCKETS))
    return Curves(layers, text.percent, least_top=1)


def activity(scope: Scope, span: Span, columns: int) -> Curves:
    frame = scope.ask(series.activity, _FINE_BUCKETS)
    layers = _curves(frame, series.ACTIVITY, levels.step_ns(scope.bounds, _FINE_BUCKETS))
    return Curves(layers, text.percent, 1, scope.bounds, finest=True)
