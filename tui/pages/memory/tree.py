"""Live blocks as a tree: each call site, and under it the frames that it called.

Blocks with no stack have their range or kind in the place of frames.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import polars as pl

from gpuscope import Trace
from gpuscope._common.expressions import CALL_SITE
from gpuscope.reports.memory.paths import stackless_name
from gpuscope.reports.text import LONGEST

_FILE_AND_LINE = re.compile(r"(?P<file>.+?):(?P<line>\d{1,9})(?: \(.*\))?", re.DOTALL)
# Frames that only pass a call on.
_WRAPPERS = r"^((_wrapped)?_call_impl|decorate_\w+|wrapper|inner|_run_(code|module_as_main))$"

GROUPINGS = ("call site", "stack", "kind", "range")


class StackTotal(NamedTuple):
    """The blocks that one stack made."""

    frames: tuple[str, ...]
    """From the root of the tree to its leaf."""
    size_bytes: int
    blocks: int


@dataclass
class Node:
    path: tuple[str, ...]
    totals: list[StackTotal] = field(repr=False)

    @cached_property
    def size_bytes(self) -> int:
        return sum(total.size_bytes for total in self.totals)

    @cached_property
    def blocks(self) -> int:
        return sum(total.blocks for total in self.totals)

    @cached_property
    def children(self) -> list["Node"]:
        depth, groups = len(self.path), defaultdict(list)
        for total in self.totals:
            if len(total.frames) > depth:
                groups[total.frames[depth]].append(total)
        nodes = (Node((*self.path, frame), totals) for frame, totals in groups.items())
        return sorted(nodes, key=lambda node: (-node.size_bytes, node.path))

    def unfolded(self, opened: set[tuple[str, ...]]) -> Iterator["Node"]:
        waiting = self.children[::-1]
        while waiting:
            yield (node := waiting.pop())
            if node.path in opened:
                waiting += node.children[::-1]


def file_and_line(frame: str) -> tuple[str, int] | None:
    """The file and the line of a frame or call site, if it has them."""
    found = _FILE_AND_LINE.fullmatch(frame[:LONGEST])
    return (found["file"], int(found["line"])) if found else None


def _stacks(trace: Trace, live: pl.DataFrame) -> dict[int, list[str]]:
    """The frames that have source in each of the blocks' stacks, outermost first."""
    useful = ~pl.col("function").str.contains(_WRAPPERS).fill_null(False)
    frames = (
        trace.stacks.filter(
            pl.col("rank").is_in(live["rank"].unique().implode()),
            pl.col("stack").is_in(live["stack"].unique().implode()),
            pl.col("file").is_not_null(),
            pl.col("line") > 0,
        )
        .collect()
        .filter(useful | CALL_SITE.is_in(live["call_site"].unique().implode()))
        .sort("depth", descending=True)
        .group_by("stack")
        .agg(CALL_SITE)
    )
    return dict(frames.rows())


def build(trace: Trace, live: pl.DataFrame, grouping: str) -> Node:
    """The tree of some rows of `memory_at`, whose first level is one of `GROUPINGS`."""
    stacks, stackless = _stacks(trace, live), stackless_name(live)
    groups = live.group_by("kind", "range", pl.col("call_site").fill_null(stackless), "stack").agg(
        pl.sum("size_bytes"), blocks=pl.len()
    )
    totals = []
    for row in groups.iter_rows(named=True):
        call_site, stack = row["call_site"], stacks.get(row["stack"], [])
        if call_site not in stack:
            stack = [*stack, call_site]
        if grouping != "stack":
            stack = stack[len(stack) - 1 - stack[::-1].index(call_site) :]
        if call_site == stackless and grouping == "call site":
            stack += filter(None, [row["range"] or row["kind"]])
        if grouping in ("kind", "range"):
            stack = [row[grouping] or f"(no {grouping})", *stack]
        totals.append(StackTotal(tuple(stack), row["size_bytes"], row["blocks"]))
    return Node((), totals)
