"""Named spans of a program's time."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from gpuscope.recording import _library, _marks


@contextmanager
def range(name: str) -> Iterator[None]:
    """Name the work in a `with` block or a decorated function, as an NVTX range does.

    Kernels belong to the range in which they were launched. With no profiler it does nothing.
    """
    label = str(name).encode(errors="replace")
    if _library.is_loaded() or _library.is_launched():
        collector = _library.load()
        collector.gpuscope_range_push(label)
        try:
            yield
        finally:
            collector.gpuscope_range_pop()
    elif _marks.VARIABLE in os.environ:
        start_ns = time.time_ns()
        try:
            yield
        finally:
            _marks.send_span(label, start_ns, time.time_ns())
    elif "NVTX_INJECTION64_PATH" in os.environ and "torch.cuda.nvtx" in sys.modules:
        with sys.modules["torch.cuda.nvtx"].range("{}", name):
            yield
    else:
        yield
