"""The base of every screen."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import ClassVar, TypeVar

from textual.app import ComposeResult
from textual.containers import Vertical
from textual.message import Message
from textual.widget import Widget

from gpuscope import GpuscopeError, Trace
from gpuscope.reports.section import Row, Section
from gpuscope.tui import jobs
from gpuscope.tui.scope import Gpu, Scope, Span
from gpuscope.tui.widgets.drawing import READING, Drawing, Paragraphs
from gpuscope.tui.widgets.listing import Listing
from gpuscope.tui.widgets.table import Table

T = TypeVar("T")


class Page(Vertical):
    """A subclass gives its widgets in `body`, and starts to `fill` them in `load`."""

    TITLE: ClassVar[str]
    HINTS: ClassVar[str]
    """Keys and their meanings for the status line, the most useful first."""

    @dataclass
    class Narrow(Message):
        """Asks every screen to describe this span and GPU."""

        span: Span | None
        gpu: Gpu | None

    @dataclass
    class Jump(Message):
        """Asks for the page of this title, and for a subject or a finding's evidence on it."""

        title: str
        subject: str | None = None
        finding: Row | None = None

    scope: Scope

    def __init__(self) -> None:
        super().__init__()
        self._missing = Paragraphs(id="missing")
        self.loaded = self.display = False

    def body(self) -> Iterable[Widget]:
        raise NotImplementedError

    def load(self) -> None:
        """Fill the widgets for `self.scope`. It is called only while the page is in view."""
        raise NotImplementedError

    def reveal(self, subject: str) -> None:
        """Bring a kernel, a call site or the like into view, now or once it is loaded."""

    def show_evidence(self, finding: Row) -> None:
        """Bring into view what a row of `Trace.findings` rests on."""
        self.reveal(finding["subject"])

    def exported(self) -> Section | None:
        """The table in view: the one with the focus, or else the first."""
        shown = [each for each in self.query(Listing) if each.is_on_screen and not each.notice]
        shown.sort(key=lambda each: not each.has_focus)
        return next(filter(None, (each.exported() for each in shown)), None)

    def compose(self) -> ComposeResult:
        yield self._missing
        yield Vertical(*self.body(), id="body")

    def on_mount(self) -> None:
        self._blank()

    def _blank(self) -> None:
        for drawing in self.query(Drawing):
            if drawing.SHOWS_DATA:
                drawing.say(READING)

    def set_scope(self, scope: Scope) -> None:
        """What is on screen stays there during the next load only if the trace merely grew."""
        if not hasattr(self, "scope") or scope.whole is self.scope.whole:
            self._blank()
        self.stop_loading()
        self.scope, self.loaded = scope, False

    def enter(self) -> None:
        if not self.loaded and hasattr(self, "scope"):
            self.loaded = True
            self.load()

    def stop_loading(self) -> None:
        """Cancel the work in progress. It starts again when the page is next in view."""
        for job in jobs.running(self):
            job.cancel()
            self.loaded = False

    def take_focus(self) -> None:
        if self.display and self.app.screen is self.screen:
            chain = [widget for widget in self.screen.focus_chain if self in widget.ancestors]
            if self.screen.focused not in chain:
                self.screen.set_focus(chain[0] if chain else None)

    def fill(self, widget: Drawing, work: Callable[[], T], done: Callable[[T], object]) -> None:
        """Run `work` as a job, and pass its result to `done`. The widget shows any error."""
        jobs.start(widget, work, done, lambda error: widget.say(self.scope.briefly(str(error))))

    def fill_table(self, table: Table, build: Callable[[Trace], Section], scope: Scope) -> None:
        self.fill(table, lambda: scope.ask(build), table.show)

    def require(self, work: Callable[[], T], done: Callable[[T], object]) -> None:
        """Like `fill`, for what the whole page depends on. An error takes the page's place."""

        def finish(result: T) -> None:
            self.remove_class("no-data")
            done(result)
            self.take_focus()

        def fail(error: GpuscopeError) -> None:
            self._missing.show([(self.scope.briefly(str(error)), "foreground")])
            self.add_class("no-data")

        jobs.start(self, work, finish, fail)
