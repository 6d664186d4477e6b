"""A job's memory at other sizes: each allocation is extended, and the allocator replayed."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import NamedTuple

import polars as pl

from gpuscope import _core
from gpuscope._analysis.predict import checkpointing, growth
from gpuscope._analysis.predict.recording import NEVER, Recording, outside_bytes
from gpuscope._engine.arguments import integer, number
from gpuscope._io.files import StrPath
from gpuscope._io.load import load
from gpuscope._trace import Trace
from gpuscope.errors import MissingDataError, UsageError

MARGIN = 0.02
"""A size fits only if it does so with this share of the room left unused."""
# What the bounds add, as a share of the growth, for what small sizes cannot show.
_ALLOCATED_ERROR, _RESERVED_ERROR = 0.02, 0.08
_CHECKPOINT_ERROR = 0.1
_WIDE = 1.2
_IRREGULAR = (
    "The bounds are wide, since many tensors are not in proportion to the size. Add a third "
    "recording. If shapes vary from step to step, record them at their longest."
)
_LARGEST_SIZE, _LARGEST_BYTES = 2**31, 2.0**46
_SCHEMA = pl.Schema(
    {"size": pl.Int64(), "peak_allocated_bytes": pl.Int64(), "peak_reserved_bytes": pl.Int64()}
    | {"fits": pl.Boolean(), "largest": pl.Boolean()}
    | {
        f"peak_{a}_{b}_bytes": pl.Int64()
        for a in ("allocated", "reserved")
        for b in ("low", "high")
    }
    | dict.fromkeys(["margin_bytes", "capacity_bytes", "outside_bytes"], pl.Int64())
    | {"estimate": pl.Boolean(), "note": pl.String(), "rank": pl.Int64(), "device": pl.Int64()}
)


class Peaks(NamedTuple):
    allocated: int
    reserved: int
    at: int
    """The position of the allocation that makes the first of those."""


def _size(value: int) -> int:
    if not 0 < (size := integer("a size", value) or 0) <= _LARGEST_SIZE:
        raise UsageError(f"a size must be from 1 to {_LARGEST_SIZE:,}, not {value}")
    return size


class Job:
    """The recordings of a job's fullest GPU, matched."""

    def __init__(self, recordings: Mapping[int, Trace | StrPath]) -> None:
        if not isinstance(recordings, Mapping) or len(recordings) < 2:
            raise UsageError("a prediction needs recordings at two sizes or more, by their sizes")
        given = {_size(size): each for size, each in recordings.items()}
        traces = {size: it if isinstance(it, Trace) else load(it) for size, it in given.items()}
        self.sizes = sorted(traces)
        largest = traces[self.sizes[-1]]
        pools = largest.memory_summary().filter(layer="pytorch")
        if pools.is_empty():
            raise MissingDataError(
                f"{largest._handle.label} has no tensors of PyTorch's allocator. Record them with "
                "`gpuscope record`, or take a memory snapshot."
            )
        fullest = pools.sort("peak_allocated_bytes", descending=True, maintain_order=True)
        self.rank, self.device = fullest.select("rank", "device").row(0)

        matched = {}
        for size, trace in traces.items():
            # A job of one GPU may have been given another each time.
            gpus = trace.memory_summary(layer="pytorch").select("rank", "device")
            rank, device = gpus.row(0) if gpus.height == 1 else (self.rank, self.device)
            matched[size] = Recording(size, trace, rank, device)
        self.large, small = matched[self.sizes[-1]], matched[self.sizes[0]]
        self.allocations = growth.with_growth(matched)
        grows = self.allocations.filter(pl.col("likely_slope") > 0, pl.col("life") > 1)
        # A library's workspace may differ from run to run, so brief blocks alone must show clearly.
        if self.large.peak_bytes < (1.25 if grows.is_empty() else 0.9) * small.peak_bytes:
            raise UsageError(
                f"{self.large.label} takes no more memory than {small.label}. Check that the job "
                "uses the size, and that each recording has the right one"
            )
        self.notes: list[str] = []
        start, phase = pl.col("start"), pl.col("phase")
        passes = start.filter(phase == "forward")
        is_late = (phase == "optimizersetup") & (start > passes.max())
        if self.allocations.select(is_late.any()).item():
            # It will be in place during the next forward pass.
            earlier = passes.min() - 0.5 + 0.4 * start / start.max()
            moved = pl.when(is_late).then(earlier).otherwise(start)
            self.allocations = self.allocations.with_columns(start=moved).sort("start")
            self.notes.append(
                "Only one step was recorded, so the optimizer's state is added to it."
            )
        peak_ns = self.large.trace.memory_summary()["peak_time_ns"][0]
        if self.large.is_cut and peak_ns > self.allocations["time_ns"].max():
            self.notes.append(
                f"Only the first {self.allocations.height:,} allocations count, and the recording "
                "peaks later. The job may need more than this."
            )

    @cached_property
    def in_blocks(self) -> pl.DataFrame:
        return checkpointing.with_blocks(self.allocations, self.large.stacks)


class Prediction:
    """A job under one capacity and one set of settings, with or without checkpointing."""

    def __init__(
        self,
        job: Job,
        capacity_bytes: int | None,
        outside: int | None,
        settings: str | None,
        checkpoint: bool,
    ) -> None:
        self.job, self.checkpoint, large = job, checkpoint, job.large
        if checkpoint and not job.in_blocks["saved"].any():
            raise MissingDataError(
                f"{large.label} shows no repeated block that saves tensors for a backward pass. "
                "Its model may be checkpointed already, or compiled, or recorded without stacks."
            )
        rows = checkpointing.checkpointed(job.in_blocks) if checkpoint else job.allocations
        self.allocations = rows.with_row_index()
        times = [self.allocations.select("index", at=name) for name in ("start", "end")]
        events = pl.concat([*times, large.releases.to_frame("at")], how="diagonal")
        self._events = events.filter(pl.col("at") < NEVER).sort("at", "index")["index"].to_list()
        recorded = large.metadata("allocator_settings") or ""
        self._settings = (recorded, True) if settings is None else (settings, False)
        capacity, outside = (
            number("capacity_bytes", capacity_bytes),
            number("outside_bytes", outside),
        )
        if (capacity is not None and capacity <= 0) or (outside or 0) < 0:
            raise UsageError("the capacity must be positive, and the memory outside not negative")
        cap = large.metadata("capacity_bytes") or ""
        if capacity is None and cap.isdecimal():
            capacity, outside = int(cap), outside or 0
        capacity = capacity or large.trace.devices.select(pl.min("memory_bytes")).collect().item()
        if capacity and outside is None:
            outside = outside_bytes(large.trace, capacity)
        self.capacity_bytes, self.outside_bytes = capacity, outside
        self.room_bytes = max(capacity - (outside or 0), 0) if capacity else None

    def bytes_at(self, size: int, case: str = "likely") -> pl.Expr:
        x = size / self.job.sizes[-1] - 1
        extended = pl.col("bytes") + pl.col(f"{case}_slope") * x + pl.col(f"{case}_curve") * x * x
        return extended.round().clip(1, _LARGEST_BYTES).cast(pl.Int64)

    def replay(self, size: int, case: str = "likely", cap: int | None = None) -> Peaks | None:
        requests = self.allocations.select(self.bytes_at(size, case), "stream", "pool").rows()
        peaks = _core.replay_allocations(requests, self._events, *self._settings, cap)
        return peaks and Peaks(*peaks)

    def peaks(self, size: int, case: str = "likely", cap: int | None = None) -> Peaks:
        """Under the cap if the job gets through there, and otherwise with all that it wants."""
        peaks = self.replay(size, case, cap) or self.replay(size, case)
        if peaks is None:
            raise UsageError(f"a size of {size:,} needs more memory than can be counted")
        return peaks

    def fits(self, size: int) -> bool | None:
        """Near the limit, whether blocks pack well is luck. So it has to work more than once."""
        if (room := self.room_bytes) is None:
            return None
        margin = MARGIN + _CHECKPOINT_ERROR / 2 * self.checkpoint
        trials = ("high", 1 - margin), ("likely", 1 - margin), ("likely", 1.0)
        return all(self.replay(size, case, int(share * room)) for case, share in trials)

    @cached_property
    def largest(self) -> int | None:
        """The largest size that fits, if any does."""
        fits, fails = 0, self.job.sizes[-1]
        while fails <= _LARGEST_SIZE and self.fits(fails):
            fits, fails = fails, 2 * fails
        while fails - fits > 1 + fits // 1000:
            middle = (fits + fails) // 2
            fits, fails = (middle, fails) if self.fits(middle) else (fits, middle)
        # Blocks may pack badly at one size, and well again at a larger one.
        above = sorted({fits + 1 + fits * step // 50 for step in range(1, 9)}, reverse=True)
        return next(filter(self.fits, above), fits) or None

    def _row(self, size: int, largest: int | None) -> list[object]:
        likely, *others = (self.peaks(size, it, self.room_bytes) for it in growth.CASES)
        beyond = abs(1 - self.job.sizes[-1] / size) if size > self.job.sizes[-1] else 0.25
        bounds = []
        for level, error in enumerate((_ALLOCATED_ERROR, _RESERVED_ERROR)):
            error = error * beyond + _CHECKPOINT_ERROR * self.checkpoint
            found = [each[level] for each in (likely, *others)]
            bounds += [round(min(found) * (1 - error)), round(max(found) * (1 + error))]
        margin = None if self.room_bytes is None else self.room_bytes - likely.allocated
        limits = margin, self.capacity_bytes, self.outside_bytes
        verdict = self.fits(size), size == largest
        is_wide = max(it.allocated for it in others) > _WIDE * min(it.allocated for it in others)
        notes = self.job.notes + [_IRREGULAR] * is_wide
        rest = " ".join(notes) or None, self.job.rank, self.job.device
        return [size, *likely[:2], *verdict, *bounds, *limits, True, *rest]

    def frame(self, sizes: Iterable[int] | None) -> pl.DataFrame:
        largest = self.largest
        if sizes is None:
            top = largest or 8 * self.job.sizes[-1]
            doubled = (self.job.sizes[-1] << power for power in range(32))
            sizes = sorted({*self.job.sizes, *(size for size in doubled if size < 2 * top), top})
        rows = [self._row(_size(size), largest) for size in sizes]
        return pl.DataFrame(rows, _SCHEMA, orient="row")


def predict_memory(
    recordings: Mapping[int, Trace | StrPath],
    sizes: int | Iterable[int] | None = None,
    *,
    capacity_bytes: int | None = None,
    settings: str | None = None,
    checkpoint: bool = False,
    outside_bytes: int | None = None,
) -> pl.DataFrame:
    """A row for each size: the estimated peaks of a PyTorch job, their bounds, and whether it fits.

    Args:
        recordings: Short recordings or memory snapshots of one program, by their batch sizes or
            sequence lengths. It takes two, and three to see growth that is not a line or a square.
        sizes: By default those recorded, their doubles, and the `largest` that fits.
        capacity_bytes: The GPU's memory. By default it is the recorded cap, or the recorded GPU's.
            If neither is known, `fits` is null.
        settings: As in `PYTORCH_ALLOC_CONF`. By default they are the recorded ones.
        checkpoint: Apply activation checkpointing to every repeated block.
        outside_bytes: The part of the capacity that the context and other libraries take. By
            default it is estimated. Give 0 if the capacity is a cap on PyTorch's allocator.
    """
    prediction = Prediction(Job(recordings), capacity_bytes, outside_bytes, settings, checkpoint)
    return prediction.frame(sizes if sizes is None or isinstance(sizes, Iterable) else [sizes])
