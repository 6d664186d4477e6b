"""Live blocks as a tree: each call site, and under it the frames that called it."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import polars as pl

from gpuscope import Trace
from gpuscope.tui.answers import NO_STACK

_PLACE = re.compile(r"(?P<file>.+?):(?P<line>\d{1,9})(?: \(.*\))?", re.DOTALL)
_INSTALLED = re.compile(r"(site|dist)-packages[/\\]|/lib(64)?/python3|(^|/)torch/|^<frozen ")


class Holding(NamedTuple):
    """The blocks that one stack made."""

    frames: tuple[str, ...]
    """From the root of the tree to its leaf."""
    size_bytes: int
    blocks: int


@dataclass
class Node:
    path: tuple[str, ...]
    holdings: list[Holding] = field(repr=False)

    @cached_property
    def size_bytes(self) -> int:
        return sum(holding.size_bytes for holding in self.holdings)

    @cached_property
    def blocks(self) -> int:
        return sum(holding.blocks for holding in self.holdings)

    @cached_property
    def children(self) -> list["Node"]:
        depth, groups = len(self.path), defaultdict(list)
        for holding in self.holdings:
            if len(holding.frames) > depth:
                groups[holding.frames[depth]].append(holding)
        nodes = (Node((*self.path, frame), holdings) for frame, holdings in groups.items())
        return sorted(nodes, key=lambda node: (-node.size_bytes, node.path))

    def unfolded(self, opened: set[tuple[str, ...]]) -> Iterator["Node"]:
        waiting = self.children[::-1]
        while waiting:
            yield (node := waiting.pop())
            if node.path in opened:
                waiting += node.children[::-1]


def place(frame: str) -> tuple[str, int] | None:
    """The file and the line of a frame or call site, if it has them."""
    found = _PLACE.fullmatch(frame)
    return (found["file"], int(found["line"])) if found else None


def _stacks(trace: Trace, live: pl.DataFrame) -> dict[int, list[str]]:
    """The frames that have source in each of the blocks' stacks, innermost first."""
    function = pl.format(" ({})", "function").fill_null("")
    frames = (
        trace.stacks.filter(
            pl.col("rank").is_in(live["rank"].unique().implode()),
            pl.col("stack").is_in(live["stack"].unique().implode()),
            pl.col("file").is_not_null(),
            pl.col("line") > 0,
        )
        .collect()
        .sort("depth")
        .group_by("stack")
        .agg(pl.format("{}:{}{}", "file", "line", function))
    )
    return dict(frames.rows())


def _callers(call_site: str, frames: Sequence[str]) -> list[str]:
    """What lies outside a call site. Between frames of the user's own, libraries are left out."""
    if call_site not in frames:
        return []
    outside = frames[frames.index(call_site) + 1 :]
    if _INSTALLED.search(call_site):
        return list(outside)
    return [frame for frame in outside if not _INSTALLED.search(frame)]


def build(trace: Trace, live: pl.DataFrame, first: str | None) -> Node:
    """The tree of rows of `memory_at`, under a first level from the column `first`, if given."""
    stacks = _stacks(trace, live)
    group = pl.col(first).fill_null(f"(no {first})") if first else pl.lit(None, pl.String)
    totals = (
        live.with_columns(group=group)
        .group_by("group", pl.col("call_site").fill_null(NO_STACK), "stack")
        .agg(pl.sum("size_bytes"), pl.len())
    )
    holdings = []
    for name, call_site, stack, size_bytes, blocks in totals.rows():
        frames = call_site, *_callers(call_site, stacks.get(stack, ()))
        holdings.append(Holding((name, *frames) if first else frames, size_bytes, blocks))
    return Node((), holdings)
