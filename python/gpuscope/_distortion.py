"""Some ways of recording slow the job unevenly. Analyses of time and energy say so."""

import functools
import warnings
from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar

import polars as pl

from gpuscope._base import TraceBase
from gpuscope.errors import DistortedTimingsWarning

_CODE = "timings-distorted"

_P = ParamSpec("_P")
_T = TypeVar("_T", bound=TraceBase)


def distortion(trace: TraceBase) -> str | None:
    """What the recording says of its own times, if they are distorted."""
    found = pl.DataFrame(trace._handle.diagnostics(complete=False)).filter(code=_CODE)
    return str(found["message"][0]) if found.height else None


def timed(
    analysis: Callable[Concatenate[_T, _P], pl.DataFrame],
) -> Callable[Concatenate[_T, _P], pl.DataFrame]:
    """Mark an analysis that rests on times. The first on a distorted trace gives a warning."""

    @functools.wraps(analysis)
    def wrapper(trace: _T, /, *args: _P.args, **kwargs: _P.kwargs) -> pl.DataFrame:
        if _CODE not in trace._warned:
            trace._warned.add(_CODE)
            if message := distortion(trace):
                label = trace._handle.label()
                warnings.warn(f"{label}: {message}", DistortedTimingsWarning, stacklevel=2)
        return analysis(trace, *args, **kwargs)

    return wrapper
