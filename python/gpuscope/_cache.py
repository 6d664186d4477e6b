"""Keeps the results of slow analyses, so that a second look is immediate."""

import functools
import io
import os
import time
from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar

import polars as pl

from gpuscope import __version__, _core
from gpuscope._base import TraceBase

_WORTH_KEEPING_S = 0.03
# A report asks for some results twice, so a few small ones stay in memory, cache or no cache.
_MOST_RECENT, _MOST_RECENT_BYTES = 24, 2 << 20
_PLAIN = (int, float, str, type(None))

_P = ParamSpec("_P")
_T = TypeVar("_T", bound=TraceBase)

_built = os.stat(_core.__file__)
_core.enable_cache(f"{__version__} {pl.__version__} {_built.st_size} {_built.st_mtime_ns}")


def cached(
    analysis: Callable[Concatenate[_T, _P], pl.DataFrame],
) -> Callable[Concatenate[_T, _P], pl.DataFrame]:
    """Mark an analysis whose result depends only on the trace and on its arguments."""

    @functools.wraps(analysis)
    def wrapper(trace: _T, /, *args: _P.args, **kwargs: _P.kwargs) -> pl.DataFrame:
        if not all(isinstance(value, _PLAIN) for value in (*args, *kwargs.values())):
            return analysis(trace, *args, **kwargs)
        key = repr((analysis.__qualname__, args, sorted(kwargs.items())))
        if (recent := trace._recent.get(key)) is not None:
            return recent.clone()
        frame = recalled(key, trace, *args, **kwargs)
        if frame.estimated_size() <= _MOST_RECENT_BYTES:
            # A new dict, since other threads may be reading the old one.
            trace._recent = dict([*trace._recent.items(), (key, frame.clone())][-_MOST_RECENT:])
        return frame

    def recalled(key: str, trace: _T, /, *args: _P.args, **kwargs: _P.kwargs) -> pl.DataFrame:
        if (kept := trace._handle.recall(key)) is not None:
            return pl.read_ipc(io.BytesIO(kept))
        began = time.monotonic()
        frame = analysis(trace, *args, **kwargs)
        # A result may be quick only because an earlier one made the pass that both need.
        trace._analysed_s += time.monotonic() - began
        if trace._analysed_s >= _WORTH_KEEPING_S:
            out = io.BytesIO()
            # The oldest layout stores a frame's own strings, and not all that they are views of.
            frame.write_ipc(out, compression="zstd", compat_level=pl.CompatLevel.oldest())
            trace._handle.keep(key, out.getvalue())
        return frame

    return wrapper
