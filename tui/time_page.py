"""The base of the screens that have a time axis: they all move, zoom and select alike."""

from collections.abc import Callable
from typing import ClassVar

from gpuscope.reports.section import Row
from gpuscope.tui.curves import Curves
from gpuscope.tui.keys import key
from gpuscope.tui.page import Page
from gpuscope.tui.scope import Scope, Span
from gpuscope.tui.viewport import Viewport
from gpuscope.tui.widgets.plot import Axis, Chart, Plot, columns_in

_WHEEL_ZOOM = 0.7
# Enough of the run around a pause or a copy to show how it repeats.
_EVIDENCE_MARGIN = 5
_FEW_LAUNCHES_NS = 100_000


class TimePage(Page):
    BINDINGS: ClassVar = [
        key("h,left", "step(-1)", "Earlier"),
        key("l,right", "step(1)", "Later"),
        key("H,shift+left", "pan(-1)", "Earlier by a quarter of the view"),
        key("L,shift+right", "pan(1)", "Later by a quarter of the view"),
        key("plus,equals_sign", "zoom(0.5)", "Zoom in"),
        key("minus", "zoom(2)", "Zoom out"),
        key("0", "zoom_out", "Zoom all the way out"),
        key("v", "mark", "Start or finish selecting a span"),
        key("V", "select_view", "Select the span in view"),
        key("escape", "unmark", "Stop selecting"),
    ]

    def __init__(self) -> None:
        super().__init__()
        self.view = Viewport()
        self.axis = Axis(self.view)
        self._read_for: tuple[Span, int] | None = None
        self._pressed_ns = 0
        self._sources: dict[Chart, Scope] = {}

    @property
    def columns(self) -> int:
        return columns_in(self.app.size.width)

    @property
    def cursor_span(self) -> Span:
        return self.view.span_of(self.view.column(self.view.cursor_ns, self.columns), self.columns)

    def read_view(self) -> None:
        """Fill the widgets for the span in view."""

    def read_cursor(self, moved: bool) -> None:
        """Fill the widgets for the cursor. `moved` says that the user put it at a new time."""

    def chart_shown(self, found: Curves) -> None:
        """Called when a chart has been given new curves."""

    def set_view(self, scope: Scope) -> None:
        """Make `scope` all that there is to pan over."""
        self.view.clock, self._read_for = scope.clock, None
        self.view.set_bounds(scope.bounds)
        self.axis.redraw()

    def show_evidence(self, finding: Row) -> None:
        if finding["start_ns"] is not None:
            span = Span(finding["start_ns"], finding["end_ns"])
            if finding.get("rule") == "launch-bound":
                middle_ns = sum(span) // 2
                span = Span(middle_ns, middle_ns + min(span.length_ns, _FEW_LAUNCHES_NS))
            self.view.frame(span, _EVIDENCE_MARGIN)
            self.changed()

    def fill_chart(
        self, chart: Chart, read: Callable[[Scope, Span, int], Curves], scope: Scope
    ) -> None:
        span, columns = self.view.span, self.columns

        def show(curves: Curves) -> None:
            self._sources[chart] = scope
            chart.show(curves)
            self.chart_shown(curves)

        if self._sources.get(chart) is scope and chart.curves.suffice(span, columns):
            self.workers.cancel_node(chart)
            chart.say(None)
        else:
            self.fill(chart, lambda: read(scope, span, columns), show)

    def changed(self, *, moved: bool = False) -> None:
        if not self.loaded:
            return
        for plot in self.query(Plot):
            plot.redraw()
        if self._read_for != (self.view.span, self.columns):
            self._read_for = self.view.span, self.columns
            self.read_view()
        self.read_cursor(moved)

    def on_resize(self) -> None:
        self.changed()

    def action_step(self, columns: int) -> None:
        column = self.view.column(self.view.cursor_ns, self.columns) + columns
        time_ns = self.view.middle_of(column, self.columns)
        self.view.point(time_ns + columns * (time_ns == self.view.cursor_ns))
        self.changed(moved=True)

    def action_pan(self, quarters: int) -> None:
        self.view.pan(quarters * self.view.span.length_ns // 4)
        self.changed(moved=True)

    def action_zoom(self, factor: float) -> None:
        self.view.zoom(factor)
        self.changed()

    def action_zoom_out(self) -> None:
        self.view.show(self.view.bounds)
        self.changed()

    def action_mark(self) -> None:
        if self.view.anchor_ns is None:
            self.view.anchor_ns = self.view.cursor_ns
        elif marked := self.view.marked:
            # The whole of the columns at both ends, as it was drawn.
            first, last = (self.view.column(t, self.columns) for t in (marked[0], marked[1] - 1))
            start_ns = self.view.span_of(first, self.columns).start_ns
            self._select(Span(start_ns, self.view.span_of(last, self.columns).end_ns))
        self.changed()

    def action_select_view(self) -> None:
        self._select(self.view.span)

    def action_unmark(self) -> None:
        self.view.anchor_ns = None
        self.changed()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return self.loaded and (action != "unmark" or self.view.anchor_ns is not None)

    def _select(self, span: Span) -> None:
        self.view.anchor_ns = None
        self.post_message(self.Narrow(span, self.scope.gpu))

    def on_plot_pointed(self, event: Plot.Pointed) -> None:
        view = self.view
        moved = event.time_ns != view.cursor_ns
        view.point(event.time_ns)
        match event.how:
            case "press":
                self._pressed_ns = event.time_ns
            case "drag" if moved and view.anchor_ns is None:
                view.anchor_ns = self._pressed_ns
            case "release" if view.anchor_ns is not None and self.loaded:
                self.action_mark()
            case "in" | "out":
                view.zoom(_WHEEL_ZOOM if event.how == "in" else 1 / _WHEEL_ZOOM)
        self.changed(moved=moved and view.anchor_ns is None)
