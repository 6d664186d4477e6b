"""A GPU profiler that says where the memory, the time and the energy went.

Names are imported when first used, so that a recorded job never pays for polars.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from gpuscope.errors import (
    DamagedTraceWarning,
    DistortedTimingsWarning,
    GpuscopeError,
    MemoryLimitError,
    MissingDataError,
    ReadError,
    UsageError,
    WriteError,
)

if TYPE_CHECKING:
    from gpuscope._analysis.predict.memory import predict_memory
    from gpuscope._common.progress import watch_progress
    from gpuscope._diff import diff
    from gpuscope._engine.limits import set_limits
    from gpuscope._io.batch import batch
    from gpuscope._io.frames import from_frames
    from gpuscope._io.load import load
    from gpuscope._trace import Trace
    from gpuscope.recording import range as range
    from gpuscope.recording import record

__version__ = "0.2.0"

_HOMES = {
    "Trace": "_trace",
    "batch": "_io.batch",
    "diff": "_diff",
    "from_frames": "_io.frames",
    "load": "_io.load",
    "predict_memory": "_analysis.predict.memory",
    "range": "recording",
    "record": "recording",
    "set_limits": "_engine.limits",
    "watch_progress": "_common.progress",
}
_MODULES = ("bench", "pool", "tuning")

# `range` is left out, or a star import would hide the built-in.
__all__ = [
    "DamagedTraceWarning",
    "DistortedTimingsWarning",
    "GpuscopeError",
    "MemoryLimitError",
    "MissingDataError",
    "ReadError",
    "Trace",
    "UsageError",
    "WriteError",
    "batch",
    "diff",
    "from_frames",
    "load",
    "predict_memory",
    "record",
    "set_limits",
    "watch_progress",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in _MODULES:
            return import_module(f"gpuscope.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'gpuscope' has no attribute {name!r}")
        # Kept, since a job may call `gpuscope.range` in its innermost loop.
        value = globals()[name] = getattr(import_module(f"gpuscope.{_HOMES[name]}"), name)
        return value


def __dir__() -> "list[str]":
    return sorted({*globals(), *_HOMES, *_MODULES})
