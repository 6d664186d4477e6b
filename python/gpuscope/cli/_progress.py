"""A progress bar on stderr, for work that turns out to be long."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeElapsedColumn

import gpuscope

_QUIET_S = 0.5


@contextmanager
def progress_bar() -> Iterator[Callable[[int, int], None]]:
    """Show the progress of each pass, if stderr is a terminal. The bar is erased at the end."""
    console = Console(stderr=True)
    columns = ("Working", BarColumn(), TaskProgressColumn(), TimeElapsedColumn())
    bar = Progress(*columns, console=console, transient=True, redirect_stdout=False)
    task = bar.add_task("")
    shown_at = time.monotonic() + _QUIET_S

    def update(done: int, total: int) -> None:
        if console.is_terminal and time.monotonic() >= shown_at:
            # A task that reaches its total stops its clock, and another pass may follow.
            bar.update(task, completed=min(done, total - 1), total=total or None)
            bar.start()

    try:
        with gpuscope.watch_progress(update):
            yield update
    finally:
        if bar.live.is_started:
            bar.stop()
