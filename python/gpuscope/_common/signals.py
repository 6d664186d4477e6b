"""Lets a process clean up when it is told to end."""

import atexit
import os
import select
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

_FATAL = (signal.SIGTERM, signal.SIGHUP)
_GRACE_S = 0.4
# A progress bar hides it.
_SHOW_CURSOR = b"\x1b[?25h\n"


@contextmanager
def unwinding() -> Iterator[None]:
    """SIGTERM and SIGHUP raise `SystemExit` in this block, where they would kill at once."""
    in_main = threading.current_thread() is threading.main_thread()
    fatal = [n for n in _FATAL if in_main and signal.getsignal(n) == signal.SIG_DFL]
    for number in fatal:
        signal.signal(number, lambda caught, _: sys.exit(128 + caught))
    try:
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)


@contextmanager
def prompt_exit() -> Iterator[None]:
    """`unwinding`, and the end of the process if the block outlasts such a signal, or Ctrl-C.

    Python handles a signal only once a call into polars or the core returns or polls.
    """
    reader, writer = os.pipe()
    os.set_blocking(writer, False)

    def watch() -> None:
        deadline, status = None, 0
        while select.select([reader], [], [], deadline and max(deadline - time.monotonic(), 0))[0]:
            if not (caught := os.read(reader, 1)):
                return
            if not deadline and caught[0] in (signal.SIGINT, *_FATAL):
                deadline, status = time.monotonic() + _GRACE_S, 128 + caught[0]
        try:
            # This removes every temporary folder.
            atexit._run_exitfuncs()
            if os.isatty(2):
                os.write(2, _SHOW_CURSOR)
        finally:
            os._exit(status)

    watcher = threading.Thread(target=watch, daemon=True)
    with ExitStack() as stack:
        stack.callback(os.close, reader)
        watcher.start()
        stack.callback(watcher.join)
        stack.callback(os.close, writer)
        # Only the main thread may.
        with suppress(ValueError):
            stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer))
        with unwinding():
            yield
