"""The span of time on screen, with a cursor in it."""

from gpuscope.tui.scope import Clock, Span

_SHORTEST_NS = 50


class Viewport:
    def __init__(self) -> None:
        self.bounds = self.span = Span(0, 1)
        self.cursor_ns = 0
        self.anchor_ns: int | None = None
        """Where a selection began, while it is being made."""
        self.selected: Span | None = None
        self.clock = Clock()

    @property
    def marked(self) -> Span | None:
        """The selection being made, or else the one in force."""
        if self.anchor_ns is None:
            return self.selected
        low, high = sorted((self.anchor_ns, self.cursor_ns))
        return Span(low, high + 1)

    def set_bounds(self, bounds: Span) -> None:
        """A view of everything stays so, and one of the newest events follows them."""
        before, self.bounds = self.bounds, bounds
        if self.span == before or bounds.start_ns != before.start_ns:
            self.show(bounds)
            if bounds.start_ns != before.start_ns or before.length_ns == 1:
                self.point(bounds.start_ns + bounds.length_ns // 2)
        elif self.span.end_ns == before.end_ns:
            self.pan(bounds.end_ns - before.end_ns)
        else:
            self.show(self.span)

    def show(self, span: Span) -> None:
        """Show as much of `span` as the bounds allow, and keep the cursor in it."""
        length = min(max(span.length_ns, _SHORTEST_NS), self.bounds.length_ns)
        start = span.start_ns - (length - span.length_ns) // 2
        start = max(self.bounds.start_ns, min(start, self.bounds.end_ns - length))
        self.span = Span(start, start + length)
        self.cursor_ns = max(start, min(self.cursor_ns, start + length - 1))

    def open_on(self, active: Span) -> None:
        """Close in on the part of the run where things happen, if most of it is quiet."""
        if self.span == self.bounds and active.length_ns < self.bounds.length_ns / 2:
            margin_ns = active.length_ns // 10
            self.show(Span(active.start_ns - margin_ns, active.end_ns + margin_ns))

    def pan(self, by_ns: int) -> None:
        self.cursor_ns += by_ns
        self.show(Span(self.span.start_ns + by_ns, self.span.end_ns + by_ns))

    def zoom(self, factor: float) -> None:
        """Scale the span, with the cursor staying where it is on screen."""
        length = max(_SHORTEST_NS, round(self.span.length_ns * factor))
        before = (self.cursor_ns - self.span.start_ns) * length // self.span.length_ns
        self.show(Span(self.cursor_ns - before, self.cursor_ns - before + length))

    def point(self, time_ns: int) -> None:
        """Put the cursor at a time, and bring it into view."""
        time_ns = max(self.bounds.start_ns, min(time_ns, self.bounds.end_ns - 1))
        if not self.span.start_ns <= time_ns < self.span.end_ns:
            start = time_ns - self.span.length_ns // 2
            self.show(Span(start, start + self.span.length_ns))
        self.cursor_ns = time_ns

    def frame(self, event: Span, margin: int) -> None:
        """Show an event with `margin` times its length on each side, and point at it."""
        around = max(event.length_ns, 1) * margin
        self.show(Span(event.start_ns - around, event.end_ns + around))
        self.point(event.start_ns + event.length_ns // 2)

    def column(self, time_ns: int, columns: int) -> int:
        return (time_ns - self.span.start_ns) * columns // self.span.length_ns

    def edge(self, time_ns: int, columns: int) -> int:
        """The edge between columns that is nearest to a time."""
        return max(0, min((self.column(time_ns, 2 * columns) + 1) // 2, columns))

    def span_of(self, column: int, columns: int) -> Span:
        first, length = self.span.start_ns, self.span.length_ns
        start, end = first - -length * column // columns, first - -length * (column + 1) // columns
        return Span(start, max(end, start + 1))

    def middle_of(self, column: int, columns: int) -> int:
        start, end = self.span_of(column, columns)
        return (start + end) // 2
