"""The core's trace, with its results as polars frames."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, cast

import polars as pl

from gpuscope import __version__, _core
from gpuscope._common.expressions import has_rows
from gpuscope._engine import limits  # noqa: F401 (it sizes the thread pool)
from gpuscope._engine.arguments import check_name, integer, integers
from gpuscope._engine.lazy import Request, lazy_frame
from gpuscope._engine.schema import SCHEMAS
from gpuscope.errors import DamagedTraceWarning, DistortedTimingsWarning, UsageError

_T = TypeVar("_T")
_DISTORTED = "timings-distorted"

_built = os.stat(_core.__file__)
_core.enable_cache(f"{__version__} {_built.st_size} {_built.st_mtime_ns}", least_ms=30)


@contextmanager
def no_trace_warnings() -> Iterator[None]:
    """For callers that show the diagnostics, which say the same."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DamagedTraceWarning)
        warnings.simplefilter("ignore", DistortedTimingsWarning)
        yield


class Handle:
    """Runs the analyses that `crates/python/src/analyses.rs` lists. The core caches them."""

    def __init__(self, core: _core.Trace, warned: set[str] | None = None) -> None:
        self.core = core
        self.label = core.label()
        self.results: dict[str, Any] = {}
        """What Python has made of those analyses."""
        self._warned = set() if warned is None else warned
        self.warn_of_damage()

    def select(
        self,
        start_ns: int | None = None,
        end_ns: int | None = None,
        rank: int | Iterable[int] | None = None,
        device: int | Iterable[int] | None = None,
    ) -> "Handle":
        start_ns, end_ns = integer("start_ns", start_ns), integer("end_ns", end_ns)
        if start_ns is not None and end_ns is not None and end_ns < start_ns:
            raise UsageError(f"the span ends at {end_ns} ns, before it starts at {start_ns} ns")
        ranks = integers("rank", rank)
        if absent := sorted(set(ranks or ()) - set(self.core.ranks())):
            known = ", ".join(map(str, self.core.ranks())) or "none"
            raise UsageError(f"{self.label} has no rank {absent[0]}: it has {known}")
        core = self.core.select(start_ns, end_ns, ranks, integers("device", device))
        return Handle(core, self._warned)

    def whole(self) -> "Handle":
        return Handle(self.core.whole(), self._warned)

    def frame(self, analysis: str, *arguments: object) -> pl.DataFrame:
        frame = self.core.analyse(analysis, arguments)
        self.warn_of_damage()
        return pl.DataFrame(frame)

    def timed(self, analysis: str, *arguments: object) -> pl.DataFrame:
        """An analysis that rests on times. The first on a distorted trace gives a warning."""
        if _DISTORTED not in self._warned:
            self._warned.add(_DISTORTED)
            if message := self.distortion():
                warnings.warn(f"{self.label}: {message}", DistortedTimingsWarning, stacklevel=3)
        return self.frame(analysis, *arguments)

    def cached(self, name: str, compute: Callable[[], _T]) -> _T:
        if name not in self.results:
            self.results[name] = compute()
        return cast(_T, self.results[name])

    def distortion(self) -> str | None:
        """What the recording says of its own times, if it slowed the job unevenly."""
        found = self.diagnostics(complete=False).filter(code=_DISTORTED)
        return str(found["message"][0]) if found.height else None

    def lazy(self, schema: pl.Schema, start: Callable[[Request], Iterable[object]]) -> pl.LazyFrame:
        def source(request: Request) -> Iterator[pl.DataFrame]:
            yield from map(pl.DataFrame, start(request))  # type: ignore[arg-type]
            self.warn_of_damage()

        return lazy_frame(schema, source)

    def table(self, name: str) -> pl.LazyFrame:
        check_name("table", name, SCHEMAS)
        if name == "diagnostics":
            return lazy_frame(SCHEMAS[name], lambda _: [self.diagnostics(complete=True)])
        if name == "coverage":
            return lazy_frame(SCHEMAS[name], lambda _: [self.frame("coverage")])
        return self.lazy(
            SCHEMAS[name],
            lambda asked: self.core.table(name, asked.columns, asked.start_ns, asked.end_ns),
        )

    def has(self, table: str) -> bool:
        """Whether a table has any selected row."""
        return has_rows(self.table(table))

    def row_counts(self) -> dict[str, int]:
        counts = {name: self.core.count(name) for name in SCHEMAS if name != "diagnostics"}
        self.warn_of_damage()
        return counts

    def diagnostics(self, *, complete: bool) -> pl.DataFrame:
        # Whoever asks for these needs no warning of what they say.
        return pl.DataFrame(self.core.analyse("diagnostics", (complete,)))

    def warn_of_damage(self) -> None:
        """A chunk's checksum is verified when it is read, so any pass may find something new."""
        for message in self.core.damage():
            if message not in self._warned:
                self._warned.add(message)
                warnings.warn(message, DamagedTraceWarning, stacklevel=4)
