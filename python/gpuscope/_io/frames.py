"""Builds a trace from data frames."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import polars as pl

from gpuscope import _core
from gpuscope._engine.arguments import check_name
from gpuscope._engine.handle import Handle
from gpuscope._engine.schema import NEVER_NULL, SCHEMAS
from gpuscope._trace import Trace
from gpuscope.errors import ReadError, UsageError

# A table must have these columns too, though a row may leave them null.
_ALSO_NEEDED = {
    "copies": ["size_bytes"],
    "memory_events": ["address", "size_bytes"],
    "counters": ["value"],
}
_BATCH_ROWS = 1 << 18
_MAX_RANK = 2**31 - 1


def from_frames(**tables: Any) -> Trace:
    """A trace of the given tables, as in `from_frames(kernels=df, sensors=df)`.

    Each is a polars DataFrame or LazyFrame, or anything that `polars.DataFrame` accepts.
    Optional columns may be absent.
    """
    frames = {name: _as_lazy(name, table) for name, table in tables.items() if table is not None}
    return Trace(Handle(_core.load([build_part("the frames", frames)], None, None)))


def _as_lazy(name: str, table: Any) -> pl.LazyFrame:
    if isinstance(table, pl.LazyFrame | pl.DataFrame):
        return table.lazy()
    try:
        return pl.DataFrame(table).lazy()
    except (TypeError, ValueError, pl.exceptions.PolarsError) as error:
        raise UsageError(f"{name} is not a data frame: {error}") from None


def build_part(label: str | os.PathLike[str], tables: Mapping[str, pl.LazyFrame]) -> _core.Part:
    """Stream `tables` into a part of a trace. `label` names their source in messages."""
    builder = _core.Builder(label)
    notes: Counter[tuple[str, str, str]] = Counter()
    for name, frame in tables.items():
        check_name("table", name, SCHEMAS)
        try:
            for batch in _conformed(name, frame, notes):
                _push(builder, name, _complete_rows(name, batch, notes))
        except (_Unfit, OSError, pl.exceptions.PolarsError) as error:
            cause = str(error).partition("\n")[0]
            raise ReadError(f"cannot read {name} from {os.fspath(label)}: {cause}") from None
    if rows := [(*note, count) for note, count in notes.items()]:
        columns = ["severity", "code", "message", "count"]
        builder.push("diagnostics", None, pl.DataFrame(rows, schema=columns, orient="row"))
    return builder.finish()


class _Unfit(Exception):
    """A frame cannot be made to fit its table."""


def _conformed(
    table: str, frame: pl.LazyFrame, notes: Counter[tuple[str, str, str]]
) -> Iterable[pl.DataFrame]:
    """The frame in batches, with the table's columns and types."""
    schema, found = SCHEMAS[table], frame.collect_schema()
    needed = NEVER_NULL[table] + _ALSO_NEEDED.get(table, [])
    if missing := [name for name in needed if name not in found]:
        raise _Unfit(f"it lacks the column {', '.join(missing)}. It needs {', '.join(needed)}")
    if extra := [name for name in found if name not in schema]:
        message = f"columns that {table} does not have were left out: {', '.join(extra)}"
        notes["info", "unknown-column", message] += len(extra)
    known = frame.select(name for name in schema if name in found)
    for batch in known.collect_batches(chunk_size=_BATCH_ROWS):
        yield pl.DataFrame([_cast(column, schema[column.name]) for column in batch.iter_columns()])


def _cast(column: pl.Series, wanted: pl.DataType) -> pl.Series:
    found = column.dtype
    if wanted == pl.Int64 and found == pl.Datetime:
        return column.dt.epoch("ns")
    if column.name == "address" and found == pl.UInt64:
        return column.reinterpret(signed=True)
    if wanted == pl.Int64 and found.is_float():
        # pandas has no other way to hold integers with gaps.
        column = column.fill_nan(None)
        if (column != column.floor()).any():
            raise _Unfit(f"the column {column.name} has fractions, and must hold whole numbers")
    elif found.is_nested() or (found.is_temporal() and wanted != pl.String):
        raise _Unfit(f"the column {column.name} has the type {found}, and must be {wanted}")
    cast = column.cast(wanted, strict=False)
    if cast.null_count() > column.null_count():
        value = column.filter(cast.is_null() & column.is_not_null())[0]
        raise _Unfit(f"the column {column.name} holds {value!r}, which is not {wanted}")
    return cast


def _complete_rows(
    table: str, batch: pl.DataFrame, notes: Counter[tuple[str, str, str]]
) -> pl.DataFrame:
    """Leave out rows that lack a number which they need. One that lacks a name still counts."""
    for name in NEVER_NULL[table]:
        column = batch[name]
        known = (
            column.is_finite().fill_null(False) if column.dtype.is_float() else column.is_not_null()
        )
        if lacking := batch.height - int(known.sum()):
            if column.dtype == pl.String:
                outcome = "show it as (unknown)"
            else:
                outcome, batch = "were skipped", batch.filter(known)
            message = f"rows of {table} with no {name} {outcome}"
            notes["warning", "missing-value", message] += lacking
    return batch


def _push(builder: _core.Builder, table: str, batch: pl.DataFrame) -> None:
    if "rank" not in batch.columns:
        builder.push(table, None, batch)
        return
    for (rank,), rows in batch.partition_by("rank", as_dict=True).items():
        if rank is not None and not 0 <= rank <= _MAX_RANK:
            raise _Unfit(f"it has the rank {rank}, and ranks run from 0 to {_MAX_RANK}")
        builder.push(table, rank, rows)
