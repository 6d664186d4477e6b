"""Who is told how far long work has come."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_watcher: ContextVar[Callable[[int, int], None] | None] = ContextVar("watcher", default=None)
current_watcher = _watcher.get


@contextmanager
def watch_progress(watcher: Callable[[int, int], None]) -> Iterator[None]:
    """Call `watcher(done, total)`, in bytes, several times a second during long work.

    It applies to work that this thread starts. An exception from `watcher` stops that work.
    """
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)
