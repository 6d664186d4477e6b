"""What every group of analyses on a trace builds on."""

import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import polars as pl

from gpuscope import _core, _resources  # noqa: F401 (it sizes the thread pool)
from gpuscope._lazy import Request, lazy_frame
from gpuscope.errors import DamagedTraceWarning


class TraceBase:
    """Holds the core's trace, and turns its results into polars frames."""

    def __init__(self, handle: _core.Trace, warned: set[str] | None = None) -> None:
        self._handle = handle
        self._warned = set() if warned is None else warned
        self._analysed_s = 0.0
        self._recent: dict[str, pl.DataFrame] = {}
        self._warn_of_damage()

    @property
    def paths(self) -> list[Path]:
        """The files that were read."""
        return self._handle.paths()

    @property
    def ranks(self) -> list[int]:
        """The rank of each process, in order."""
        return self._handle.ranks()

    @property
    def span_ns(self) -> tuple[int, int] | None:
        """The first and the last time in the trace, or `None` if nothing in it has a time."""
        return self._handle.span()

    @property
    def origin_ns(self) -> int:
        """The first time in the trace before any selection. Reports count their times from it."""
        return self._handle.origin_ns()

    def _frame(self, frame: _core.Frame) -> pl.DataFrame:
        self._warn_of_damage()
        return pl.DataFrame(frame)

    def _lazy(
        self, schema: pl.Schema, start: Callable[[Request], _core.FrameStream]
    ) -> pl.LazyFrame:
        def source(request: Request) -> Iterator[pl.DataFrame]:
            yield from map(pl.DataFrame, start(request))
            self._warn_of_damage()

        return lazy_frame(schema, source)

    def _warn_of_damage(self) -> None:
        """A chunk's checksum is verified when it is read, so any pass may find something new."""
        for message in self._handle.damage():
            if message not in self._warned:
                self._warned.add(message)
                warnings.warn(message, DamagedTraceWarning, stacklevel=4)
