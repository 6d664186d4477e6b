"""How the ranks of one job differ, and which of them holds the others up."""

from contextlib import suppress

import polars as pl

from gpuscope._cache import cached
from gpuscope._distortion import timed
from gpuscope._energy import EnergyAnalyses
from gpuscope._memory import MemoryAnalyses
from gpuscope._time import TimeAnalyses
from gpuscope.errors import MissingDataError

_TIMES = ("busy_ns", "idle_ns", "compute_ns", "comm_ns", "overlap_ns")
STEP_NAMES = r"(?i)^(profiler|train(ing)?[_ ]?)?(step|iter|iteration)([#_ ]?\d+)?$"
# An outlier is this many robust standard deviations from the median rank, and this share of it.
_OUTLIER_DEVIATIONS = 5
_OUTLIER_SHARE = 0.05
_MAD_TO_DEVIATION = 1.4826


class RankAnalyses(TimeAnalyses, MemoryAnalyses, EnergyAnalyses):
    """Analyses across ranks. `docs/ranks.md` gives the method and its limits."""

    @timed
    @cached
    def rank_summary(self) -> pl.DataFrame:
        """A row for each rank: its time, waiting, clock, peak memory and energy.

        `wait_ns` is the time that its collectives waited for a later rank, and `transfer_ns` the
        rest of them. `late_ns` is how far it trailed the median rank, when it came last.
        `clock_offset_ns` is its clock less the lowest rank's, estimated to about
        `clock_error_ns`. `outlier` lists what sets it apart: compute, memory or energy.
        """
        times = self.gpu_time().group_by("rank").agg(pl.max("span_ns"), pl.sum(*_TIMES))
        memory = pl.DataFrame(schema={"rank": pl.Int64, "peak_allocated_bytes": pl.Int64})
        with suppress(MissingDataError):
            memory = self.memory_summary().group_by("rank").agg(pl.max("peak_allocated_bytes"))
        joules = pl.when(pl.col("total_j").is_not_null().all()).then(pl.sum("total_j"))
        energy = self.energy_summary().group_by("rank").agg(energy_j=joules)

        frame = pl.DataFrame({"rank": self.ranks}, schema={"rank": pl.Int64})
        for more in (times, self._rank_waits(), memory, energy):
            frame = frame.join(more, on="rank", how="left", maintain_order="left")
        figures = {"compute": "compute_ns", "memory": "peak_allocated_bytes", "energy": "energy_j"}
        flags = [
            pl.when(_stands_out(column)).then(pl.lit(name)) for name, column in figures.items()
        ]
        outlier = pl.concat_str(flags, separator=", ", ignore_nulls=True).replace("", None)
        return frame.with_columns(outlier=outlier)

    @timed
    @cached
    def stragglers(self) -> pl.DataFrame:
        """A row for each step: the rank that the others waited for, and for how long.

        Steps are the ranges named like `step` or `ProfilerStep#3`, or else the detected
        iterations. Where there are neither, each collective is a step. `name` is the collective
        at which `late_rank` was latest. Times are on the lowest rank's clock.
        """
        return self._frame(self._handle.stragglers(self._step_edges()))

    @timed
    @cached
    def rank_steps(self) -> pl.DataFrame:
        """A row for each step and rank: how long it waited, and how late it came when last.

        The steps are those of `stragglers`.
        """
        return self._frame(self._handle.rank_steps(self._step_edges()))

    @cached
    def _rank_waits(self) -> pl.DataFrame:
        return self._frame(self._handle.rank_waits())

    def _late_collectives(self) -> pl.DataFrame:
        return self._frame(self._handle.stragglers(None))

    def _step_edges(self) -> list[int] | None:
        if len(self.ranks) < 2:
            return None
        working = self.gpu_time().filter(pl.col("comm_ns") > 0)
        if working.is_empty():
            return None
        first = type(self)(
            self._handle.select(None, None, [working["rank"][0]], None), self._warned
        )
        marked = first.ranges.filter(pl.col("name").str.contains(STEP_NAMES))
        steps = marked.select("start_ns", "end_ns").collect()
        if steps.is_empty():
            with suppress(MissingDataError):
                steps = first.iterations()
        if steps.is_empty():
            return None
        # The GPU runs behind the host, so the last step's collectives may start after its range.
        end_ns = max(int(working["end_ns"][0]), *steps["end_ns"])
        return [*steps["start_ns"].unique().sort(), end_ns]


def _stands_out(column: str) -> pl.Expr:
    value = pl.col(column)
    distance = (value - value.median()).abs()
    usual = distance.median() * _MAD_TO_DEVIATION * _OUTLIER_DEVIATIONS
    return (distance > usual) & (distance > value.median() * _OUTLIER_SHARE)
