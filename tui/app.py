"""The frame around the screens: it opens the trace, and keeps the scope that they all follow."""

import gc
import os
from collections.abc import Callable
from typing import ClassVar

from textual import events
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.notifications import SeverityLevel

from gpuscope import GpuscopeError
from gpuscope.reports.text import printable
from gpuscope.tui import answers, export
from gpuscope.tui.commands import Commands, help_for
from gpuscope.tui.dialogs import Prompt, Sheet
from gpuscope.tui.ink import DARK, LIGHT, PLAIN
from gpuscope.tui.jobs import Jobs
from gpuscope.tui.keys import key
from gpuscope.tui.opening import Opener
from gpuscope.tui.page import Page
from gpuscope.tui.pages import PAGES
from gpuscope.tui.pages.diff import DiffPage
from gpuscope.tui.scope import Gpu, Scope, Span
from gpuscope.tui.widgets.bars import Status, Tabs

_TICK_S = 0.2
_FOLLOW_S = 1.0


class Explorer(App[GpuscopeError]):
    """It exits with the error, if the trace cannot be opened."""

    TITLE = "gpuscope"
    CSS_PATH = "app.tcss"
    COMMANDS: ClassVar = {Commands}
    AUTO_FOCUS = "Input, Listing"
    HORIZONTAL_BREAKPOINTS = [(0, "narrow"), (120, "wide")]  # noqa: RUF012
    VERTICAL_BREAKPOINTS = [(0, "short"), (36, "tall")]  # noqa: RUF012
    BINDINGS: ClassVar[list[BindingType]] = [
        *(key(str(n), f"open({n - 1})", f"Go to {page.TITLE}") for n, page in enumerate(PAGES, 1)),
        key("tab", "focus_next", "Next panel"),
        key("right_square_bracket", "turn_gpu(1)", "Next GPU, or all"),
        key("left_square_bracket", "turn_gpu(-1)", "Previous GPU, or all"),
        Binding("escape", "widen", "Clear the selected span, then the GPU"),
        key("e", "export", "Export the table in view"),
        key("D", "toggle_ink", "Switch between dark and light"),
        key("colon,ctrl+p", "command_palette", "Command palette"),
        key("question_mark", "help", "Help"),
        key("q,ctrl+c", "quit", "Quit"),
    ]

    def __init__(
        self,
        opener: Opener,
        *,
        follow: bool = False,
        theme: str = DARK.name,
        against: Opener | None = None,
    ) -> None:
        # Otherwise Textual answers NO_COLOR with shades of grey.
        super().__init__(ansi_color="NO_COLOR" in os.environ)
        self.register_theme(DARK.theme())
        self.register_theme(LIGHT.theme())
        self.theme = PLAIN.name if self.no_color else theme
        self.jobs = Jobs(self._deliver)
        self.scope: Scope | None = None
        self._opener, self._follow = opener, follow
        self._pages = [page(self.jobs) for page in PAGES]
        self._tabs = Tabs([f"{n} {page.TITLE}" for n, page in enumerate(PAGES, 1)], id="pages")
        self._tabs.caption = "● " * follow + opener.label
        self._status = Status()
        self._against = against

    @property
    def page(self) -> Page:
        return self._pages[self._tabs.current]

    def compose(self) -> ComposeResult:
        """A page is mounted when it is first opened, since every widget slows the start."""
        yield from (self._tabs, self._status)

    async def on_mount(self) -> None:
        await self.action_open(PAGES.index(DiffPage) if self._against else 0)
        if self._against:
            self.query_one(DiffPage).compare_with(self._against)
        self.reopen()
        self.set_interval(_TICK_S, self._show_progress)
        self.set_interval(_TICK_S, self._put_page_first)
        if self._follow:
            self.set_interval(_FOLLOW_S, self.reopen)

    def on_ready(self) -> None:
        # Drawing sets off a full collection every few keys, which need not walk every module.
        gc.freeze()

    def on_unmount(self) -> None:
        gc.unfreeze()

    def _deliver(self, finish: Callable[[], None]) -> None:
        self.post_message(events.Callback(finish))

    def reopen(self) -> None:
        """Take in what was written since. Work in progress is left to finish first."""
        if self.jobs.idle:
            self.jobs.start(self._opener, self._opener.open_if_changed, self._opened, self._unread)

    def _opened(self, whole: Scope | None) -> None:
        if whole and self.scope:
            gpu = self.scope.gpu
            known = gpu is None or gpu.rank in whole.trace.ranks
            self._set_scope(whole.narrowed(self.scope.span, gpu if known else None))
        elif whole:
            self.clear_notifications()
            self._set_scope(whole)

    def _unread(self, error: GpuscopeError) -> None:
        if self._follow:
            self.clear_notifications()
            self.tell(f"Waiting: {error}", "warning", seconds=3600)
        else:
            self.exit(error)

    def _set_scope(self, scope: Scope) -> None:
        self.scope = scope
        self.jobs.cancel_all()
        for page in self._pages:
            page.set_scope(scope)
        parts = scope.gpu and str(scope.gpu), scope.span and scope.clock.between(scope.span)
        self._status.selection = " · ".join(filter(None, parts))
        self._status.redraw()
        self.page.enter()

    def _narrow(self, span: Span | None, gpu: Gpu | None) -> None:
        if self.scope and (span, gpu) != (self.scope.span, self.scope.gpu):
            self._set_scope(self.scope.narrowed(span, gpu))

    def _put_page_first(self) -> None:
        """Pages out of view go on reading, unless that leaves no thread for the one in view."""
        if any(map(self.page.owns, self.jobs.keys(starved=True))):
            for page in self._pages:
                if page is not self.page:
                    page.give_way()

    def _show_progress(self) -> None:
        if (progress := self.jobs.progress(_TICK_S)) != self._status.progress:
            self._status.progress = progress
            self._status.redraw()

    def tell(self, words: str, severity: SeverityLevel = "information", seconds: float = 5) -> None:
        self.notify(printable(words), severity=severity, timeout=seconds, markup=False)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        """A dialog has the keys to itself."""
        return len(self.screen_stack) == 1

    async def action_open(self, index: int) -> None:
        if not self._pages[index].is_attached:
            await self._status.screen.mount(self._pages[index], before=self._status)
        self._tabs.show(index)
        for page in self._pages:
            page.display = page is self.page
        self._status.hints = self.page.HINTS
        self._status.redraw()
        self.page.enter()
        self.page.take_focus()

    def action_widen(self) -> None:
        if self.scope:
            self._narrow(None, self.scope.gpu if self.scope.span else None)

    def action_turn_gpu(self, step: int) -> None:
        if (scope := self.scope) is None:
            return

        def turn(gpus: list[Gpu]) -> None:
            choices = [None, *gpus]
            index = choices.index(scope.gpu) if scope.gpu in choices else 0
            if len(gpus) > 1:
                self._narrow(scope.span, choices[(index + step) % len(choices)])
            else:
                self.tell("This trace has only one GPU.")

        self.jobs.start("gpus", lambda: answers.gpus(scope.whole), turn, self._report)

    def _report(self, error: GpuscopeError) -> None:
        self.tell(str(error), "error")

    async def action_export(self) -> None:
        if (section := self.page.exported()) is None:
            self.tell("There is no table here to export.", "warning")
            return

        def save(name: str | None) -> None:
            if name:
                self.jobs.start(
                    object(),
                    lambda: export.save(section.frame, name),
                    lambda path: self.tell(f"Wrote {section.frame.height:,} rows to {path}"),
                    self._report,
                )

        prompt = Prompt("Export as (.csv, .json, .parquet):", export.free_name(section.key))
        await self.push_screen(prompt, save)

    def action_toggle_ink(self) -> None:
        if not self.no_color:
            self.theme = (LIGHT if self.theme == DARK.name else DARK).name

    async def action_help(self) -> None:
        await self.push_screen(Sheet(help_for(self.screen, self.page)))

    async def on_tabs_picked(self, event: Tabs.Picked) -> None:
        await self.action_open(event.index)

    def on_page_narrow(self, event: Page.Narrow) -> None:
        self._narrow(event.span, event.gpu)

    async def on_page_jump(self, event: Page.Jump) -> None:
        await self.action_open([page.TITLE for page in PAGES].index(event.title))
        if event.subject is not None:
            self.page.reveal(event.subject)

    async def on_page_explain(self, event: Page.Explain) -> None:
        rank, device = event.finding["rank"], event.finding["device"]
        if self.scope and rank is not None:
            trace = self.scope.trace
            if len(trace.ranks) > 1 or device:
                self._narrow(self.scope.span, Gpu(rank, device))
        await self.on_page_jump(Page.Jump(event.title))
        self.page.show_evidence(event.finding)
