"""The steady part of a run's loop, in batches of iterations."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import polars as pl

from gpuscope._common.concurrent import side_by_side
from gpuscope._diff.gpus import GPU_KEY, on, working
from gpuscope._trace import Trace
from gpuscope.errors import MissingDataError

_BATCHES = 10
# With this many, a run is measured well without the rest of a longer one.
_FEWEST_TO_CUT = 20
_LEAST_SHARE = 0.5


@dataclass(frozen=True)
class Loop:
    """The detected iterations of a trace's GPUs."""

    steady: pl.DataFrame
    """Those of `iterations()` that are measured, each with its `batch`, from 1."""
    gpus: int
    count: float
    """Of all the iterations, on the average GPU."""
    share: float
    """Of the GPU time, that lies in them."""

    @property
    def period_ns(self) -> float:
        return float(self.steady.select(pl.mean("duration_ns")).item())

    def edges_ns(self, gpus: pl.DataFrame) -> dict[tuple[int, int | None], list[int]]:
        """For each rank and device, the times between which its batches lie.

        One that shows no loop takes those of another, of its own rank if it can.
        """
        edges = {}
        for gpu, own in self.steady.partition_by(GPU_KEY, as_dict=True).items():
            starts = own.group_by("batch").agg(pl.min("start_ns")).sort("batch")["start_ns"]
            edges[gpu] = [*starts, own["end_ns"][-1]]
        of_rank, first = {rank: own for (rank, _), own in edges.items()}, next(iter(edges.values()))
        every = gpus.select(GPU_KEY).rows()
        return {gpu: edges.get(gpu) or of_rank.get(gpu[0], first) for gpu in every}

    def sizes(self) -> list[int]:
        """The iterations in each batch, over all GPUs."""
        return self.steady.group_by("batch").len().sort("batch")["len"].to_list()


def _iterations(trace: Trace, gpu_time: pl.DataFrame) -> pl.DataFrame:
    with suppress(MissingDataError):
        return on(trace.iterations(), working(gpu_time)).filter(pl.len().over(GPU_KEY) > 1)
    return pl.DataFrame()


def find_loops(traces: Sequence[Trace], gpu_times: Sequence[pl.DataFrame]) -> list[Loop | None]:
    """A job's work may change as it goes, so long runs are measured over the same iterations."""
    found = side_by_side(
        *(partial(_iterations, *each) for each in zip(traces, gpu_times, strict=True))
    )
    busy_ns = [float(frame["busy_ns"].sum()) for frame in gpu_times]
    shortest = min(one.height and one.select(pl.max("iteration")).item() + 1 for one in found)
    # A last iteration that ends with its last kernel lacks the pause before the next.
    usual = pl.col("duration_ns") >= pl.median("duration_ns").over(GPU_KEY)
    number = pl.col("iteration")
    used = ~pl.col("warmup") & (usual | (number < number.max().over(GPU_KEY)))
    if shortest >= _FEWEST_TO_CUT:
        ends = [one.filter(used).select(first=number.min(), last=number.max()) for one in found]
        used &= number.is_between(*pl.concat(ends).select(pl.max("first"), pl.min("last")).row(0))
    return [_loop(*each, used) for each in zip(found, busy_ns, strict=True)]


def _loop(found: pl.DataFrame, busy_ns: float, used: pl.Expr) -> Loop | None:
    if found.is_empty():
        return None
    # A loop that was found in the power has no GPU time.
    looped_ns = float(found["gpu_ns"].sum())
    if (share := looped_ns / busy_ns if looped_ns else 1.0) < _LEAST_SHARE:
        return None
    count = pl.len().over(GPU_KEY).cast(pl.Int64)
    steady = found.filter(used)
    if steady.is_empty():
        return None
    batches = min(_BATCHES, *steady.group_by(GPU_KEY).len()["len"])
    steady = steady.with_columns(batch=1 + pl.int_range(pl.len()).over(GPU_KEY) * batches // count)
    gpus = found.n_unique(GPU_KEY)
    return Loop(steady, gpus, found.height / gpus, share)
