"""The frame around the screens: it opens the trace, and keeps the scope that they all follow."""

import asyncio
import gc
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ClassVar

from textual.app import App, ComposeResult, SystemCommand
from textual.binding import Binding
from textual.screen import Screen
from textual.worker import Worker

from gpuscope import GpuscopeError
from gpuscope.tui import export, jobs
from gpuscope.tui.commands import commands, help_for
from gpuscope.tui.dialogs import Prompt, Sheet, tell
from gpuscope.tui.keys import key
from gpuscope.tui.opening import Opener
from gpuscope.tui.page import Page
from gpuscope.tui.pages import PAGES
from gpuscope.tui.pages.diff import DiffPage
from gpuscope.tui.palette import NO_COLOR, Palette
from gpuscope.tui.scope import Gpu, Scope, Span
from gpuscope.tui.widgets.status import Status
from gpuscope.tui.widgets.views import TabBar

_TICK_S = 0.2
_FOLLOW_S = _PATIENCE_S = 1.0
# Jobs mostly wait for the core or for each other, and a new one must not queue behind them.
_MOST_THREADS = 64


class Explorer(App[GpuscopeError]):
    """It exits with the error, if the trace cannot be opened."""

    TITLE = "gpuscope"
    CSS_PATH = "app.tcss"
    AUTO_FOCUS = "Input, Listing"
    HORIZONTAL_BREAKPOINTS = [(0, "narrow"), (120, "wide")]  # noqa: RUF012
    VERTICAL_BREAKPOINTS = [(0, "short"), (36, "tall")]  # noqa: RUF012
    BINDINGS: ClassVar = [
        *(key(str(n), f"open({n - 1})", f"Go to {page.TITLE}") for n, page in enumerate(PAGES, 1)),
        key("tab", "focus_next", "Next panel"),
        key("right_square_bracket", "turn_gpu(1)", "Next GPU, or all"),
        key("left_square_bracket", "turn_gpu(-1)", "Previous GPU, or all"),
        Binding("escape", "widen", "Clear the selected span, then the GPU"),
        key("e", "export", "Export the table in view"),
        key("D", "toggle_theme", "Switch between dark and light"),
        key("colon,ctrl+p", "command_palette", "Command palette"),
        key("question_mark", "help", "Help"),
        key("q,ctrl+c", "quit", "Quit"),
    ]

    def __init__(
        self,
        opener: Opener,
        *,
        follow: bool = False,
        theme: str = "dark",
        against: Opener | None = None,
    ) -> None:
        # Otherwise Textual answers NO_COLOR with shades of grey.
        super().__init__(ansi_color="NO_COLOR" in os.environ)
        self.register_theme(Palette("dark").theme())
        self.register_theme(Palette("light").theme())
        self.theme = NO_COLOR if self.no_color else theme
        self.animation_level = "none"
        self.scope: Scope | None = None
        self._opener, self._follow, self._against = opener, follow, against
        self._pages = [page() for page in PAGES]
        self.page = self._pages[0]
        self._tabs = TabBar((f"{n} {page.TITLE}" for n, page in enumerate(PAGES, 1)), "pages")
        self._status = Status()
        self._ticked: set[Worker[Any]] = set()
        self._queued: set[Worker[Any]] = set()

    def compose(self) -> ComposeResult:
        """A page is mounted when it is first opened, since every widget slows the start."""
        yield from (self._tabs, self._status)

    async def on_mount(self) -> None:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_MOST_THREADS))
        self._tabs.set_caption("● " * self._follow + self._opener.label)
        await self.action_open(PAGES.index(DiffPage) if self._against else 0)
        if self._against:
            self.query_one(DiffPage).compare_with(self._against)
        self.reopen()
        self.set_interval(_TICK_S, self._show_progress)
        self.set_interval(_PATIENCE_S, self._put_page_first)
        if self._follow:
            self.set_interval(_FOLLOW_S, self.reopen)

    def on_ready(self) -> None:
        # Drawing sets off a full collection every few keys, which need not walk every module.
        gc.freeze()

    def on_unmount(self) -> None:
        gc.unfreeze()

    def reopen(self) -> None:
        """Take in what was written since. Work in progress is left to finish first."""
        if not jobs.running(self):
            jobs.start(self, self._opener.open_if_changed, self._opened, self._unread, "open")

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
            tell(self, f"Waiting: {error}", "warning", seconds=3600)
        else:
            self.exit(error)

    def _set_scope(self, scope: Scope) -> None:
        self.scope = scope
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
        # The core reports a total of 0 for work that it has not begun.
        queued = {job for job in jobs.running(self.page) if job.total_steps == 0}
        for page in self._pages if queued & self._queued else ():
            if page is not self.page:
                page.stop_loading()
        self._queued = queued

    def _show_progress(self) -> None:
        """Of the jobs that have lasted a whole tick."""
        slow, self._ticked = self._ticked & jobs.running(self), jobs.running(self)
        total = sum(job.total_steps or 0 for job in slow) or 1
        progress = sum(job.completed_steps for job in slow) / total if slow else None
        if progress != self._status.progress:
            self._status.progress = progress
            self._status.redraw()

    def get_system_commands(self, screen: Screen[Any]) -> Iterable[SystemCommand]:
        return commands(screen)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        """A dialog has the keys to itself."""
        return len(self.screen_stack) == 1

    async def action_open(self, index: int) -> None:
        if not self._pages[index].is_attached:
            await self._status.screen.mount(self._pages[index], before=self._status)
        self.page = self._pages[index]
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
                tell(self, "This trace has only one GPU.")

        jobs.start(self, scope.whole.gpus, turn, self._report, "gpus")

    def _report(self, error: GpuscopeError) -> None:
        tell(self, str(error), "error")

    async def action_export(self) -> None:
        if (section := self.page.exported()) is None:
            tell(self, "There is no table here to export.", "warning")
            return

        def saved(path: object) -> None:
            tell(self, f"Wrote {section.frame.height:,} rows to {path}")

        def save(name: str | None) -> None:
            if name:
                jobs.start(
                    self, lambda: export.save(section.frame, name), saved, self._report, name
                )

        prompt = Prompt("Export as (.csv, .json, .parquet):", export.free_name(section.key))
        await self.push_screen(prompt, save)

    def action_toggle_theme(self) -> None:
        if not self.no_color:
            self.theme = "light" if self.theme == "dark" else "dark"

    async def action_help(self) -> None:
        await self.push_screen(Sheet(help_for(self.screen, self.page)))

    async def on_tabs_tab_activated(self) -> None:
        if self._pages[self._tabs.index] is not self.page:
            await self.action_open(self._tabs.index)

    def on_page_narrow(self, event: Page.Narrow) -> None:
        self._narrow(event.span, event.gpu)

    async def on_page_jump(self, event: Page.Jump) -> None:
        finding = event.finding
        if self.scope and finding and (rank := finding["rank"]) is not None:
            several = len(self.scope.trace.ranks) > 1 or finding["device"]
            self._narrow(
                self.scope.span, Gpu(rank, finding["device"]) if several else self.scope.gpu
            )
        await self.action_open([page.TITLE for page in PAGES].index(event.title))
        if finding:
            self.page.show_evidence(finding)
        elif event.subject is not None:
            self.page.reveal(event.subject)
