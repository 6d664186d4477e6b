"""Streams from the core as LazyFrames. All use of polars' unstable plugin interface is here."""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import polars as pl
from polars.io.plugins import register_io_source

_TIME_COLUMNS = ("start_ns", "end_ns", "time_ns")
_LIMIT_NS = 2**62


@dataclass(frozen=True)
class Request:
    """What a query needs. A source may give more columns and rows than this."""

    columns: list[str]
    start_ns: int | None
    end_ns: int | None


def lazy_frame(
    schema: pl.Schema, source: Callable[[Request], Iterable[pl.DataFrame]]
) -> pl.LazyFrame:
    """A LazyFrame that calls `source` again for each query."""

    def scan(
        columns: list[str] | None, predicate: pl.Expr | None, limit: int | None, _: int | None
    ) -> Iterator[pl.DataFrame]:
        wanted = schema.names() if columns is None else columns
        tested = [] if predicate is None else predicate.meta.root_names()
        # The limit counts rows before the predicate, so with one no row may be skipped.
        window = (None, None) if predicate is None or limit is not None else _window(predicate)
        needed = list(dict.fromkeys([*wanted, *tested])) or schema.names()[-1:]
        for frame in source(Request(needed, *window)):
            if limit is not None:
                frame = frame.head(limit)
                limit -= frame.height
            yield (frame if predicate is None else frame.filter(predicate)).select(wanted or needed)
            if limit == 0:
                return

    return register_io_source(scan, schema=schema)


def _window(predicate: pl.Expr) -> tuple[int | None, int | None]:
    """A span of time that every row which passes `predicate` touches."""
    try:
        bounds = list(_bounds(json.loads(predicate.meta.serialize(format="json"))))
    except (pl.exceptions.PolarsError, RecursionError):
        return None, None
    lows = [value - 1 for side, value in bounds if side == "low"]
    highs = [value + 1 for side, value in bounds if side == "high"]
    return max(lows, default=None), min(highs, default=None)


def _bounds(node: Any) -> Iterator[tuple[str, int]]:
    """The limits that a conjunction puts on times. Whatever is not understood sets none."""
    match node:
        case {"BinaryExpr": {"left": left, "op": "And" | "LogicalAnd", "right": right}}:
            yield from _bounds(left)
            yield from _bounds(right)
        case {"BinaryExpr": {"left": left, "op": "Gt" | "GtEq", "right": right}}:
            yield from _at_most(right, left)
        case {"BinaryExpr": {"left": left, "op": "Lt" | "LtEq", "right": right}}:
            yield from _at_most(left, right)
        case {"BinaryExpr": {"left": left, "op": "Eq", "right": right}}:
            yield from _at_most(left, right)
            yield from _at_most(right, left)
        case {"Function": {"input": [value, low, high], "function": {"Boolean": {"IsBetween": _}}}}:
            yield from _at_most(low, value)
            yield from _at_most(value, high)


def _at_most(smaller: Any, larger: Any) -> Iterator[tuple[str, int]]:
    for side, column, literal in (("high", smaller, larger), ("low", larger, smaller)):
        match column, literal:
            case (
                {"Column": name},
                {"Literal": {"Scalar": {"Int64": int(value)}} | {"Dyn": {"Int": int(value)}}},
            ) if name in _TIME_COLUMNS and abs(value) <= _LIMIT_NS:
                yield side, value
