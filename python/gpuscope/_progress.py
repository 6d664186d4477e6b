"""Control over the core's long work: how many threads it takes, and who watches it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from gpuscope import _core
from gpuscope.errors import UsageError

_MOST_THREADS = 1024
_watcher: ContextVar[Callable[[int, int], None] | None] = ContextVar("watcher", default=None)


def set_threads(count: int | None) -> None:
    """Set how many threads analyses use. `None` means the CPUs that we may use, up to 8."""
    if count is not None and not 1 <= count <= _MOST_THREADS:
        raise UsageError(f"the number of threads must be from 1 to {_MOST_THREADS}, not {count}")
    _core.set_threads(count)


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


def report(done: int, total: int) -> None:
    """Pass progress on to the watcher, if there is one. The extension calls this."""
    if watcher := _watcher.get():
        watcher(done, total)
