"""The part of a trace that every screen describes, and the results known for it."""

import math
import re
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

import polars as pl

from gpuscope import MissingDataError, Trace
from gpuscope.reports import energy, headlines

T = TypeVar("T")

_REMEMBERED_SCOPES = 6


class Span(NamedTuple):
    """A span of time that includes its start and not its end."""

    start_ns: int
    end_ns: int

    @property
    def length_ns(self) -> int:
        return self.end_ns - self.start_ns


@dataclass(frozen=True)
class Clock:
    """Writes times as `--from` and `--to` take them."""

    origin_ns: int = 0
    counts_events: bool = False
    """The source has an order but no clock."""

    def instant(self, time_ns: int, step_ns: float = 1e6) -> str:
        """A time, with the digits that tell apart two which are `step_ns` from each other."""
        if self.counts_events:
            return f"event {time_ns:,}"
        digits = max(0, min(9, 9 - math.floor(math.log10(max(step_ns, 1)))))
        return f"{(time_ns - self.origin_ns) / 1e9:,.{digits}f} s"

    def between(self, span: Span) -> str:
        start, end = (self.instant(time_ns, span.length_ns / 100) for time_ns in span)
        return f"{start.removesuffix(' s')}–{end.removeprefix('event ')}"


class Gpu(NamedTuple):
    rank: int
    device: int | None
    """`None` stands for all the rank's devices."""

    def __str__(self) -> str:
        return f"rank {self.rank}" + ("" if self.device is None else f" GPU {self.device}")

    @property
    def owns(self) -> pl.Expr:
        return (pl.col("rank") == self.rank) & pl.col("device").eq_missing(self.device)

    def rows(self, frame: pl.DataFrame) -> pl.DataFrame:
        return frame.filter(self.owns)


def gpus_in(frame: pl.DataFrame) -> list[Gpu]:
    """The GPUs that the rows of a result belong to, in the order of those rows."""
    return [Gpu(*row) for row in frame.select("rank", "device").unique(maintain_order=True).rows()]


class Scope:
    """A trace, narrowed to a span of time and to a GPU, or to neither."""

    def __init__(
        self,
        trace: Trace,
        span: Span | None = None,
        gpu: Gpu | None = None,
        of: "Scope | None" = None,
    ) -> None:
        self.trace, self.span, self.gpu = trace, span, gpu
        self.whole: Scope = of or self
        first, last = trace.span_ns or (0, 0)
        self.bounds: Span = span or (of.bounds if of else Span(first, last + 1))
        self.clock: Clock = (
            of.clock if of else Clock(trace.origin_ns or 0, headlines.counts_events(trace))
        )
        self._results: dict[Hashable, Any] = {}
        self._locks: dict[Hashable, threading.Lock] = defaultdict(threading.Lock)
        self._narrowed = lru_cache(_REMEMBERED_SCOPES)(self._select)

    def _select(self, span: Span | None, gpu: Gpu | None) -> "Scope":
        (start_ns, end_ns), (rank, device) = span or (None, None), gpu or (None, None)
        trace = self.trace.select(start_ns=start_ns, end_ns=end_ns, rank=rank, device=device)
        return Scope(trace, span, gpu, self)

    def narrowed(self, span: Span | None, gpu: Gpu | None) -> "Scope":
        """Another scope on the whole trace. The last few keep their results."""
        with self.whole._locks["narrowing"]:
            return self.whole._narrowed(span, gpu) if span or gpu else self.whole

    def on_first(self, gpus: list[Gpu]) -> "Scope":
        """This scope on the first of its GPUs, for a view that has room for only one."""
        return self.narrowed(self.span, gpus[0]) if len(gpus) > 1 else self

    def briefly(self, message: str) -> str:
        """A message without the trace's path, which the frame shows already."""
        path = re.escape(str(self.trace.paths[0])) if self.trace.paths else "the trace"
        return re.sub(rf"^{path}( \(and \d+ more\))? has ", "This trace has ", message)

    def on_one_rank(self) -> "Scope":
        return self.on_first([Gpu(rank, None) for rank in self.trace.ranks])

    def on_fullest_gpu(self) -> "Scope":
        return self.on_first(gpus_in(self.ask(headlines.fullest_first)))

    def on_metered_gpu(self) -> "Scope":
        return self.on_first(gpus_in(self.ask(energy.summary).frame.drop_nulls("total_j")))

    def gpus(self) -> list[Gpu]:
        """Every GPU that did any work, held any memory or drew any power."""
        frames = map(
            self.ask_if_recorded, (Trace.gpu_time, Trace.memory_summary, Trace.energy_summary)
        )
        gpus = (gpu for frame in frames if frame is not None for gpu in gpus_in(frame))
        found = {gpu for gpu in gpus if gpu.device is not None}
        others = set(self.trace.ranks) - {gpu.rank for gpu in found}
        return sorted([*found, *(Gpu(rank, None) for rank in others)])

    def ask(self, analysis: Callable[..., T], *arguments: Hashable) -> T:
        """`analysis(trace, *arguments)`, computed only once. Call it from a job."""
        key = analysis, arguments
        with self._locks[key]:
            if key not in self._results:
                self._results[key] = analysis(self.trace, *arguments)
        result: T = self._results[key]
        return result

    def ask_if_recorded(self, analysis: Callable[[Trace], T]) -> T | None:
        try:
            return self.ask(analysis)
        except MissingDataError:
            return None
