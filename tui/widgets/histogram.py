"""How a kernel's durations are spread, on a logarithmic axis."""

import math

import polars as pl
from rich.segment import Segment

from gpuscope.reports import text
from gpuscope.tui.widgets.drawing import Drawing, Line, eighths, upright

_LABEL_COLUMNS = 14
# Steady durations should look steady, and not fill the axis.
_LEAST_RATIO = 2


class Histogram(Drawing):
    def __init__(self, heading: str = "Durations") -> None:
        super().__init__(heading)
        self._beside: list[tuple[int, int]] = []
        self._bins: list[tuple[int, int, int]] = []

    def show(self, bins: pl.DataFrame, beside: pl.DataFrame | None = None) -> None:
        """Show rows of `Trace.duration_histogram`, on an axis with room for those `beside` too."""
        self._beside = [] if beside is None else beside["low_ns", "high_ns"].rows()
        self._bins = bins["low_ns", "high_ns", "count"].rows()
        self.say(None if self._bins else "")

    def draw(self, width: int, height: int) -> list[Line]:
        columns, rows = width - 2, max(1, height - 1)
        every = [*self._bins, *((low, high, 0) for low, high in self._beside)]
        spans = [(math.log(max(low, 0.5)), math.log(high + 1), n) for low, high, n in every]
        first, last = min(span[0] for span in spans), max(span[1] for span in spans)
        margin = max(0, math.log(_LEAST_RATIO) - (last - first)) / 2
        first, step = first - margin, (last - first + 2 * margin) / columns
        counts = [0.0] * columns
        for low, high, count in spans:
            start, end = (low - first) / step, (high - first) / step
            for column in range(int(start), min(math.ceil(end), columns)):
                inside = min(end, column + 1) - max(start, column)
                counts[column] += count * inside / (end - start)
        top, color = max(counts) or 1, self.palette.style("time")
        bars = (upright(eighths(count / top, rows), rows) for count in counts)
        lines = [[Segment(" " + "".join(row), color)] for row in zip(*bars, strict=True)]
        ticks = range(0, columns - _LABEL_COLUMNS // 2, _LABEL_COLUMNS)
        labels = (f"▏{text.duration(math.exp(first + step * tick))}" for tick in ticks)
        axis = "".join(label.ljust(_LABEL_COLUMNS) for label in labels)
        return [*lines, [self.styled(f" {axis}", "quiet")]]
