"""The trace that users hold."""

import operator
import os
from collections.abc import Iterable

import polars as pl

from gpuscope._energy import EnergyAnalyses
from gpuscope._export import Exports
from gpuscope._memory import MemoryAnalyses
from gpuscope._time import TimeAnalyses
from gpuscope._views import Views
from gpuscope.errors import UsageError


class Trace(TimeAnalyses, MemoryAnalyses, EnergyAnalyses, Views, Exports):
    """One or more recorded processes. Get one from `gpuscope.load` or `gpuscope.from_frames`.

    Tables are properties, and analyses are methods. Both read the files a chunk at a time.
    """

    def __repr__(self) -> str:
        return f"<gpuscope.Trace of {self._handle.label()!r}>"

    def select(
        self,
        *,
        start_ns: int | None = None,
        end_ns: int | None = None,
        rank: int | Iterable[int] | None = None,
        device: int | Iterable[int] | None = None,
    ) -> "Trace":
        """The part of this trace in a span of time, on some ranks, or on some devices.

        An event is kept, whole, if any of it lies from `start_ns` up to but not at `end_ns`.
        Rows with no device, such as API calls, are kept whatever `device` is.
        """
        start_ns = None if start_ns is None else _integer("start_ns", start_ns)
        end_ns = None if end_ns is None else _integer("end_ns", end_ns)
        if start_ns is not None and end_ns is not None and end_ns < start_ns:
            raise UsageError(f"the span ends at {end_ns} ns, before it starts at {start_ns} ns")
        ranks = _integers("rank", rank)
        if absent := sorted(set(ranks or ()) - set(self.ranks)):
            known = ", ".join(map(str, self.ranks)) or "none"
            raise UsageError(f"{self._handle.label()} has no rank {absent[0]}: it has {known}")
        handle = self._handle.select(start_ns, end_ns, ranks, _integers("device", device))
        return Trace(handle, self._warned)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the trace, or the selected part of it, as one file. It appears whole or not at all.

        With a span of time, earlier memory events are kept too: they decide what is live in it.
        """
        self._handle.save(path)
        self._warn_of_damage()

    def range_summary(self) -> pl.DataFrame:
        """A row for each range name: its durations on the host, and the GPU work it launched.

        `gpu_ns` is the wall time for which that work ran, and `kernel_ns` the sum of its kernels.
        A range includes the ranges inside it.
        """
        return self._frame(self._handle.range_summary())


def _integer(name: str, value: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise UsageError(f"{name} must be an integer, not {value!r}") from None
    if abs(number) >= 2**63:
        raise UsageError(f"{name} must fit in 64 bits, and {number} does not")
    return number


def _integers(name: str, values: int | Iterable[int] | None) -> list[int] | None:
    if values is None:
        return None
    return [_integer(name, v) for v in (values if isinstance(values, Iterable) else [values])]
