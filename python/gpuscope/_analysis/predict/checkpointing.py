"""A model's repeated blocks, found in its stacks, and its allocations if each is checkpointed."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import groupby

import polars as pl

from gpuscope._analysis.predict.recording import Stack

_DEEPEST = 32
_SEQUENTIAL = "nn/modules/container.py"


def _blocks(stacks: Sequence[Stack], among: list[int], depth: int) -> Iterator[list[int]]:
    """The outermost calls of `forward` that one line makes again and again.

    Stacks do not show where a call ends. But if its first stack and its last both recur, so did it.
    A `Sequential` may hold blocks of several kinds, and one that holds blocks is none itself.
    """
    calls: dict[tuple[Stack, str], list[int]] = {}
    for at in among:
        inner = [inner for inner, frame in enumerate(stacks[at]) if frame.function == "forward"]
        if depth < min(len(inner), _DEEPEST):
            caller, file = stacks[at][: inner[depth]], stacks[at][inner[depth]].file
            calls.setdefault((caller, file), []).append(at)
    for (caller, file), members in calls.items():
        counts = Counter(stacks[at] for at in members)
        outer = next((frame.file for frame in caller[::-1] if frame.function == "forward"), "")
        recurring = [at for at in members if counts[stacks[at]] > 1]
        ends = recurring if recurring and outer.endswith(_SEQUENTIAL) else members
        first, last = stacks[ends[0]], stacks[ends[-1]]
        is_once = len(counts) < 2 or min(counts[first], counts[last]) < 2
        if is_once or file.endswith(_SEQUENTIAL):
            blocks = list(_blocks(stacks, members, depth + 1))
            if is_once or 2 * sum(map(len, blocks)) > len(members):
                yield from blocks
                continue
        if counts[first] <= counts[last]:
            cuts = [cut for cut, at in enumerate(members) if stacks[at] == first or not cut]
        else:
            cuts = [0] + [cut + 1 for cut, at in enumerate(members[:-1]) if stacks[at] == last]
        yield from (members[a:b] for a, b in zip(cuts, [*cuts[1:], None], strict=True))


def block_numbers(ids: Sequence[int | None], stacks: Mapping[int, Stack]) -> list[int | None]:
    """The repeated block, if any, that each allocation of one forward pass was made in."""
    runs = [(stack, len(list(run))) for stack, run in groupby(ids)]
    frames = [() if stack is None else stacks.get(stack, ()) for stack, _ in runs]
    found = enumerate(_blocks(frames, list(range(len(runs))), 0))
    numbers = {at: number for number, members in found for at in members}
    return [numbers.get(at) for at, (_, length) in enumerate(runs) for _ in range(length)]


def with_blocks(allocations: pl.DataFrame, stacks: Mapping[int, Stack]) -> pl.DataFrame:
    """Adds `block`, which numbers each call of a repeated block that a backward pass follows, and
    `saved`, for the tensors that it keeps only for that pass.
    """
    start, end, backward = pl.col("start"), pl.col("end"), pl.col("backward")
    numbered = cache(lambda ids: block_numbers(ids, stacks))
    is_forward = pl.col("phase").eq_missing("forward")
    # A step here is from one forward pass to the next. Hooks allocate in the backward pass too.
    last_seen = pl.when(is_forward | backward).then(backward).forward_fill().shift()
    rows = allocations.with_columns(
        step=(is_forward & last_seen.fill_null(False)).cum_sum(), next=start.shift(-1)
    )
    passes = rows.group_by("step", maintain_order=True).agg("stack")["stack"].to_list()
    numbers = pl.Series([at for ids in passes for at in numbered(tuple(ids))], dtype=pl.Int64)
    rows = rows.with_columns(
        number=numbers,
        backward_start=start.filter(backward).min().over("step"),
        step_end=pl.col("next").last().fill_null(start.max()).over("step"),
        backward_end=pl.col("next").fill_null(start + 1e6).filter(backward).max().over("step"),
    )
    inside = pl.col("number").is_not_null() & (start < pl.col("backward_start"))
    rows = rows.with_columns(block=pl.when(inside).then(start.min().over("step", "number", inside)))
    rows = rows.with_columns(block_end=pl.col("next").max().over("block"))
    survives = inside & (end > pl.col("block_end"))
    # The next block is done with this one's output before this one's backward pass begins.
    output = survives & (end == end.filter(survives).min().over("block"))
    saved = survives & ~output & end.is_between("backward_start", "backward_end")
    return rows.with_columns(output=output.fill_null(False), saved=saved.fill_null(False))


def checkpointed(allocations: pl.DataFrame) -> pl.DataFrame:
    """Each block frees what it saved, and runs again just before its backward pass."""
    start, end, saved = pl.col("start"), pl.col("end"), pl.col("saved")
    block_start, block_end, again = pl.col("block"), pl.col("block_end"), pl.col("again")
    rows = allocations.with_columns(again=end.filter(saved).min().over("block") - 0.5)

    def later(time: pl.Expr) -> pl.Expr:
        return again + 0.4 * (time.clip(upper_bound=block_end) - block_start) / (
            block_end - block_start
        )

    first = rows.with_columns(
        end=pl.when(saved)
        .then(block_end - 0.5)
        .when("output")
        .then(pl.max_horizontal(end, again - 0.1))
        .otherwise(end)
    )
    second = rows.filter(again.is_not_null(), saved | (end < block_end)).with_columns(
        start=later(start), end=pl.when(saved).then(end).otherwise(later(end))
    )
    return pl.concat([first, second])
