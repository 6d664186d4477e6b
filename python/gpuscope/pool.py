"""Report the blocks of your own memory pool, so that a trace shows what is inside its segments.

The calls are safe on any thread, and do nothing unless gpuscope is recording. `pool` names the
layer in the trace, sizes are in bytes, and `stream` is a `cudaStream_t` as an integer. Report a
free before another thread can be given the block.
"""

from __future__ import annotations

import os

from .hooks import _collector
from .hooks._collector import ALLOC, FREE, OOM, SEGMENT_ALLOC, SEGMENT_FREE

__all__ = ["alloc", "free", "include_dir", "oom", "segment_alloc", "segment_free"]


def alloc(
    pool: str,
    address: int,
    size: int,
    *,
    requested: int | None = None,
    stream: int = 0,
    device: int = 0,
) -> None:
    """The pool handed out `size` bytes, for a request of `requested` (by default the same)."""
    _send(ALLOC, pool, device, address, size, size if requested is None else requested, stream)


def free(pool: str, address: int, *, device: int = 0) -> None:
    """The pool took a block back."""
    _send(FREE, pool, device, address, 0, 0, 0)


def segment_alloc(pool: str, address: int, size: int, *, stream: int = 0, device: int = 0) -> None:
    """The pool took memory from the driver.

    Segments are optional: if a pool reports none, its segments are the driver's allocations that
    hold its blocks.
    """
    _send(SEGMENT_ALLOC, pool, device, address, size, 0, stream)


def segment_free(pool: str, address: int, *, device: int = 0) -> None:
    """The pool gave a segment back to the driver."""
    _send(SEGMENT_FREE, pool, device, address, 0, 0, 0)


def oom(pool: str, size: int, *, stream: int = 0, device: int = 0) -> None:
    """The pool could not find a block of `size` bytes."""
    _send(OOM, pool, device, 0, size, 0, stream)


def include_dir() -> str:
    """The folder of `gpuscope.h`, which has the same calls for C and C++."""
    return os.path.join(os.path.dirname(os.path.abspath(__file__)), "include")


def _send(action: int, pool: str, device: int, *numbers: int) -> None:
    library = _collector.library()
    if library is None:
        return
    try:
        library.gpuscope_pool_event_v1(action, _collector.encode(pool), device, *numbers)
    except Exception as error:
        # A mistake that passes unnoticed in a plain run must not end a recorded one.
        message = "Pool events were left out: the name must be a string, and the rest integers."
        _collector.warn("pool-event-invalid", message, error)
