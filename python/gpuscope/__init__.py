"""A GPU profiler that says where the memory, the time and the energy went.

Names are imported when first used, so that a recorded job never pays for polars.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from gpuscope.errors import (
    DamagedTraceWarning,
    GpuscopeError,
    MemoryLimitError,
    MissingDataError,
    ReadError,
    UsageError,
    WriteError,
)

if TYPE_CHECKING:
    from gpuscope._frames import from_frames
    from gpuscope._loading import load
    from gpuscope._resources import set_limits, watch_progress
    from gpuscope._trace import Trace

__version__ = "0.1.0"

_HOMES = {
    "Trace": "_trace",
    "from_frames": "_frames",
    "load": "_loading",
    "set_limits": "_resources",
    "watch_progress": "_resources",
}

__all__ = [
    "DamagedTraceWarning",
    "GpuscopeError",
    "MemoryLimitError",
    "MissingDataError",
    "ReadError",
    "Trace",
    "UsageError",
    "WriteError",
    "from_frames",
    "load",
    "set_limits",
    "watch_progress",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'gpuscope' has no attribute {name!r}")
        return getattr(import_module(f"gpuscope.{_HOMES[name]}"), name)


def __dir__() -> "list[str]":
    return sorted({*globals(), *__all__})
