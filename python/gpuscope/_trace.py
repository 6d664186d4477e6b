"""The trace that users hold."""

import os
from collections.abc import Callable, Iterable

import polars as pl

from gpuscope import _notebook, _rules
from gpuscope._arguments import integer, integers
from gpuscope._cache import cached
from gpuscope._common.concurrent import side_by_side
from gpuscope._distortion import timed
from gpuscope._export import Exports
from gpuscope._kernels import KernelAnalyses
from gpuscope._ranks import RankAnalyses
from gpuscope._waste import WasteAnalyses
from gpuscope.errors import MissingDataError, UsageError

_RANGE_COLUMNS = {
    **dict.fromkeys(["energy_j", "energy_low_j", "energy_high_j", "above_idle_j"], pl.Float64),
    **dict.fromkeys(["entry_bytes", "exit_bytes", "peak_bytes", "change_bytes"], pl.Int64),
}


class Trace(RankAnalyses, KernelAnalyses, WasteAnalyses, Exports):
    """One or more recorded processes. Get one from `gpuscope.load` or `gpuscope.from_frames`.

    Tables are properties, and analyses are methods. Both read the files a chunk at a time.
    """

    def __repr__(self) -> str:
        return f"<gpuscope.Trace of {self._handle.label()!r}>"

    def _repr_html_(self) -> str:
        return _notebook.summary(self, self._handle.label())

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
        start_ns, end_ns = integer("start_ns", start_ns), integer("end_ns", end_ns)
        if start_ns is not None and end_ns is not None and end_ns < start_ns:
            raise UsageError(f"the span ends at {end_ns} ns, before it starts at {start_ns} ns")
        ranks = integers("rank", rank)
        if absent := sorted(set(ranks or ()) - set(self.ranks)):
            known = ", ".join(map(str, self.ranks)) or "none"
            raise UsageError(f"{self._handle.label()} has no rank {absent[0]}: it has {known}")
        handle = self._handle.select(start_ns, end_ns, ranks, integers("device", device))
        return Trace(handle, self._warned)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the trace, or the selected part of it, as one file. It appears whole or not at all.

        With a span of time, earlier memory events and accesses are kept too: they decide what is
        live in it, and whether that was used.
        """
        self._handle.save(path)
        self._warn_of_damage()

    def findings(
        self, *, roofs: str | os.PathLike[str] | None = None, quick: bool = False
    ) -> pl.DataFrame:
        """A row for each piece of advice, the most important first.

        The order is by `severity` (`error`, `warning`, `info`), and then by `saving_share`: the
        estimated saving as a part of the run's own peak memory, time or energy. Findings with no
        estimate come last. `message` has the evidence, and `fix` what to do.

        `roofs` is as for `roofline`. `quick` leaves out the rules that need passes of their own.
        """
        return _rules.findings(_rules.Run(self, quick, roofs))

    @timed
    @cached
    def range_summary(self) -> pl.DataFrame:
        """A row for each range name: its time on the host, its GPU work, energy and memory.

        `gpu_ns` is the wall time for which the work that it launched ran, and `kernel_ns` the sum
        of its kernels. A range includes the ranges inside it. Energy is an estimate, with its 95%
        interval. Columns that the trace has no data for are null.
        """

        def with_energy() -> pl.DataFrame:
            return _joined(self._frame(self._handle.range_summary()), _by_name(self._range_energy))

        frame = _joined(*side_by_side(with_energy, lambda: _by_name(self._range_memory)))
        absent = {name: kind for name, kind in _RANGE_COLUMNS.items() if name not in frame.columns}
        frame = frame.with_columns(pl.lit(None, kind).alias(name) for name, kind in absent.items())
        return frame.select(pl.exclude(*_RANGE_COLUMNS), *_RANGE_COLUMNS)


def _by_name(analysis: Callable[[], pl.DataFrame]) -> pl.DataFrame:
    try:
        return analysis()
    except MissingDataError:
        return pl.DataFrame(schema={"name": pl.String})


def _joined(frame: pl.DataFrame, more: pl.DataFrame) -> pl.DataFrame:
    return frame.join(more, on="name", how="left", maintain_order="left")
