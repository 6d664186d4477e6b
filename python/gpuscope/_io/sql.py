"""Queries a trace's tables and analyses by name, through polars' SQL."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

import polars as pl

from gpuscope._engine.schema import SCHEMAS
from gpuscope.errors import GpuscopeError, UsageError

if TYPE_CHECKING:
    from gpuscope._trace import Trace

_Relations = dict[str, Callable[[], pl.DataFrame | pl.LazyFrame]]


def _relations(trace: "Trace") -> _Relations:
    """The tables, and each public method that gives a frame and needs no argument."""
    found: _Relations = {name: partial(trace.table, name) for name in SCHEMAS}
    for name, method in vars(type(trace)).items():
        if inspect.isfunction(method) and not name.startswith("_") and name != "sql":
            signature = inspect.signature(getattr(trace, name))
            if signature.return_annotation in (pl.DataFrame, pl.LazyFrame):
                with suppress(TypeError):
                    signature.bind()
                    found[name] = getattr(trace, name)
    return found


@contextmanager
def query_errors() -> Iterator[None]:
    """Turns polars' complaints about a query into ours, without the plan that follows them."""
    try:
        yield
    except pl.exceptions.PolarsError as error:
        cause = str(error).partition("\n\nIn the SQL statement")[0].partition("\n\nSQL at line")[0]
        cause = " ".join(cause.partition("\n\nResolved plan")[0].split())
        if "files is disabled" in cause:
            cause = "a query can neither read nor write a file"
        elif cause.startswith("relation "):
            cause += ". With no query, `sql` lists the tables and analyses"
        raise UsageError(f"cannot run the query: {cause}") from None


def plan(trace: "Trace", query: str) -> pl.LazyFrame:
    """Runs the analyses that `query` names. Tables are read when the result is collected."""
    if not isinstance(query, str):
        raise UsageError(f"a query must be a string, not {query!r}")
    relations, asked = _relations(trace), list[str]()

    def ask(name: str) -> NoReturn:
        asked.append(name)
        raise LookupError(name)

    # Only polars can tell a table's name from a column's. It asks a placeholder for its schema,
    # and the query is planned again with the real frame, whose errors then keep their types.
    frames = {name: pl.defer(partial(ask, name), schema=partial(ask, name)) for name in relations}
    while True:
        with query_errors():
            try:
                context = pl.SQLContext(frames, allow_file_reads=False, allow_file_writes=False)
                result = context.execute(query)
                result.collect_schema()
                return result
            except pl.exceptions.PolarsError:
                if not asked:
                    raise
        frames |= {name: relations[name]().lazy() for name in set(asked)}
        asked.clear()


def query(trace: "Trace", text: str | None) -> pl.DataFrame:
    if text is None:
        return _listing(trace)
    result = plan(trace, text)
    with query_errors():
        return result.collect(engine="streaming")


def _listing(trace: "Trace") -> pl.DataFrame:
    """Columns come from running each analysis on a trace of a few rows, which takes no time."""
    from gpuscope._io.frames import from_frames

    time_ns = pl.int_range(0, 10**9, 10**8, eager=True)
    events = pl.DataFrame({"time_ns": time_ns, "start_ns": time_ns, "end_ns": time_ns + 10**7})
    # Each table takes the columns that it knows.
    one: dict[str, Any] = {"name": "ncclKernel_AllReduce", "sensor": "power_instant_w"}
    one |= {"value": 1.0, "action": "alloc", "address": 0, "size_bytes": 1, "device": 0}
    events = events.join(pl.DataFrame(one | {"thread": 0, "rank": [0, 1]}), how="cross")
    tables = "kernels", "ranges", "memory_events", "accesses", "sensors", "host_samples"
    events = events.with_columns(correlation="time_ns")
    small = from_frames(**dict.fromkeys([*tables, "api_calls"], events))
    rows = []
    for name, build in _relations(small).items():
        columns = None
        with suppress(GpuscopeError):
            columns = ", ".join(build().collect_schema())
        about = (inspect.getdoc(getattr(type(trace), name)) or "").partition("\n\n")[0]
        kind = "table" if name in SCHEMAS else "analysis"
        rows.append((name, kind, " ".join(about.split()), columns))
    schema = dict.fromkeys(["name", "kind", "description", "columns"], pl.String)
    return pl.DataFrame(rows, schema, orient="row")
