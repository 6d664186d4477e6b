"""The allocations of one GPU in one recording, in order, each with its lifetime."""

import re
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import polars as pl

from gpuscope._common.expressions import CALL_SITE
from gpuscope.errors import MissingDataError
from gpuscope.hooks import MOST_ALLOCATIONS

if TYPE_CHECKING:
    from gpuscope._trace import Trace


class Frame(NamedTuple):
    file: str
    function: str
    line: int
    call_site: str


Stack = tuple[Frame, ...]
"""Outermost first."""

NEVER = 1e18
"""The `end` of a block that is not freed."""
_KEY_FRAMES = 16
# These have another name in each run.
_GENERATED = re.compile(r"torchinductor_|<eval_with_key>|ipykernel_|<ipython-input")
_MOST_CONTEXT_BYTES, _CONTEXT_SHARE = 768 << 20, 0.05


def stacks(trace: "Trace", ids: pl.Series) -> dict[int, Stack]:
    """Only Python's frames. A snapshot also has those of C++, which vary with the size."""
    is_python = pl.col("file").str.contains(r"\.py$|^<")
    frames = trace.stacks.filter(pl.col("stack").is_in(ids.unique().implode()), is_python).collect()
    frames = frames.sort("depth", descending=True).select(
        "stack",
        pl.col("file", "function").fill_null(""),
        pl.col("line").fill_null(0),
        site=CALL_SITE,
    )
    found: dict[int, list[Frame]] = {}
    for stack, *frame in frames.iter_rows():
        found.setdefault(stack, []).append(Frame(*frame))
    return {stack: tuple(each) for stack, each in found.items()}


def outside_bytes(trace: "Trace", capacity_bytes: int) -> int:
    """What one GPU's process holds outside its pool: other libraries' memory, and the context.

    The context is measured if the job had the GPU to itself, and otherwise assumed.
    """
    ledger = trace.memory_ledger().row(0, named=True)
    users = trace.sensors.filter(sensor="process_count").select(pl.max("value")).collect().item()
    context = ledger["remainder_bytes"] if users == 1 else None
    assumed = min(_MOST_CONTEXT_BYTES, _CONTEXT_SHARE * capacity_bytes)
    return int((ledger["other_bytes"] or 0) + max(context or assumed, 0))


def _key(stack: Stack) -> int:
    """It is the same in another folder, and for another compilation."""
    own = [frame for frame in stack if not _GENERATED.search(frame.file)][-_KEY_FRAMES:]
    names = [(re.split(r"[/\\]", frame.file)[-1], frame.function) for frame in own]
    return hash((*names, own[-1].line)) % 2**63 if own else 0


class Recording:
    """`start` and `end` of `allocations` number the events, so that they are in strict order."""

    def __init__(self, size: int, trace: "Trace", rank: int, device: int | None) -> None:
        self.label = f"{trace._handle.label} (size {size:,})"
        self.trace = trace = trace.select(rank=rank, device=device)
        if trace.explain_oom()["fatal"].any():
            raise MissingDataError(
                f"{self.label} ran out of memory, so it lacks a whole step. Record a smaller size."
            )
        events = trace.memory_events.filter(layer="pytorch").head(3 * MOST_ALLOCATIONS).collect()
        events = events.sort("time_ns", maintain_order=True).with_columns(
            start=pl.int_range(pl.len()).cast(pl.Float64)
        )
        releases = events.filter(pl.col("action").is_in(["segment_free", "segment_unmap"]))
        self.releases = releases["start"]
        """The calls of `empty_cache()`."""
        blocks = events.filter(pl.col("action").is_in(["alloc", "free"])).with_columns(
            pl.col("stream", "pool").fill_null(0),
            end=pl.col("start").shift(-1).over("address").fill_null(NEVER),
            bytes=pl.coalesce("requested_bytes", "size_bytes"),
        )
        blocks = blocks.filter(pl.col("bytes") > 0, action="alloc").head(MOST_ALLOCATIONS)
        self.is_cut = blocks.height == MOST_ALLOCATIONS or events.height == 3 * MOST_ALLOCATIONS
        if blocks.is_empty():
            raise MissingDataError(f"{self.label} has no allocations of PyTorch's on rank {rank}")
        # PyTorch's profiler gives only the sum of the blocks that are older than its trace.
        older = blocks.head(1).with_columns(
            bytes=pl.col("total_allocated_bytes") - pl.col("size_bytes"),
            start=pl.lit(-1.0),
            end=pl.lit(NEVER),
            address=pl.lit(None, pl.Int64),
        )
        blocks = pl.concat([older.filter(pl.col("bytes") > 0), blocks])
        self.stacks = stacks(trace, blocks["stack"])
        phases = trace._handle.frame("stack_phases").filter(rank=rank).drop("rank")
        keys = {stack: _key(frames) for stack, frames in self.stacks.items()}
        # Autograd's threads run no Python, so in a snapshot their blocks have no stack.
        unstacked = pl.col("stack").is_null() & (pl.col("stack").cum_count() > 0)
        backward = (pl.col("phase") == "backward").fill_null(False) | unstacked
        key = pl.col("stack").replace_strict(keys, default=0, return_dtype=pl.Int64)
        self.allocations = blocks.join(phases, "stack", "left", maintain_order="left").select(
            *["time_ns", "address", "bytes", "stream", "pool", "stack", "phase", "start", "end"],
            backward=backward,
            key=pl.when(backward).then(0).otherwise(key).fill_null(0),
            # How many allocations it outlives.
            life=pl.col("start").search_sorted(pl.col("end")).cast(pl.Int64)
            - pl.int_range(1, pl.len() + 1),
        )

    def metadata(self, key: str) -> str | None:
        rows = self.trace.metadata.filter(
            pl.col("layer").fill_null("pytorch") == "pytorch", key=key
        )
        values = rows.collect()["value"]
        return values[-1] if values.len() else None

    @cached_property
    def peak_bytes(self) -> int:
        return int(self.trace.memory_summary()["peak_allocated_bytes"][0])
