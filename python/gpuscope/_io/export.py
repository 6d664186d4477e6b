"""Writes a trace in other tools' formats."""

from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import polars as pl

from gpuscope._common.output import Kind, Output, write_errors
from gpuscope._common.sanitize import CONTROLS, escape_formulas
from gpuscope._engine.arguments import check_name
from gpuscope._engine.handle import Handle
from gpuscope._engine.schema import SCHEMAS
from gpuscope.errors import UsageError, WriteError

if TYPE_CHECKING:
    from gpuscope._trace import Trace

_FORMATS = ("parquet", "csv", "perfetto", "folded")
_BY_ENDING = {".json": "perfetto", ".json.gz": "perfetto", ".folded": "folded", ".csv": "csv"}

_TRACE = Kind.starting("a trace", rb"\x89GPUSCP\n")
_TIMELINE = Kind.starting(
    "a timeline", rb'\{"displayTimeUnit":"ns","baseTimeNanoseconds":-?\d+,"traceEvents":\[\n'
)
# The format has no room for a signature. The last line that is looked at may be cut short.
_FOLDED = Kind.starting("folded stacks", rb"(?:[^\n]+ \d+\n)+[^\n]*\Z")


def save(handle: Handle, path: Path, force: bool) -> None:
    with Output(path, _TRACE, force, handle.core.paths()).writing() as scratch:
        handle.core.save(scratch)
    handle.warn_of_damage()


def export(
    trace: "Trace", path: Path, format: str | None, weight: str | None, objects: bool, force: bool
) -> None:
    endings = (kind for end, kind in _BY_ENDING.items() if path.name.lower().endswith(end))
    format = format or next(endings, "parquet")
    check_name("format", format, _FORMATS)
    if weight is not None and (format != "folded" or weight not in ("time", "idle", "memory")):
        raise UsageError("weight applies to folded stacks, and is 'time', 'idle' or 'memory'")
    if objects and format != "perfetto":
        raise UsageError("tracks for objects need the perfetto format, as in out.json.gz")
    if format == "perfetto":
        with Output(path, _TIMELINE, force, trace.paths).writing() as scratch:
            trace._handle.core.write_perfetto(scratch, bool(objects))
    elif format == "folded":
        with Output(path, _FOLDED, force, trace.paths).writing() as scratch:
            _write_folded(trace, scratch, weight)
    else:
        with write_errors(path):
            _write_tables(trace, path, format, force)
    trace._handle.warn_of_damage()


def _table_kind(name: str, format: str) -> Kind:
    def recognises(path: Path) -> bool:
        scan = pl.scan_parquet if format == "parquet" else pl.scan_csv
        found, known = scan(path, glob=False).collect_schema().names(), SCHEMAS[name].names()
        # An earlier release wrote fewer columns.
        return found == [one for one in known if one in found] and 2 * len(found) > len(known)

    return Kind("a table", recognises)


def _write_tables(trace: "Trace", folder: Path, format: str, force: bool) -> None:
    """No file takes its place until all are written. Whatever else the folder holds stays."""
    if folder.exists() and not folder.is_dir():
        raise WriteError(f"cannot write {folder}: it is a file, and {format} needs a folder")
    # Diagnostics come last, so that they include what reading the other tables showed.
    names = sorted(SCHEMAS, key=lambda name: name == "diagnostics")
    outputs = [
        Output(folder / f"{name}.{format}", _table_kind(name, format), force, trace.paths)
        for name in names
    ]

    def remove_if_empty() -> None:
        with suppress(OSError):
            folder.rmdir()

    with ExitStack() as stack:
        if not folder.exists():
            folder.mkdir()
            stack.callback(remove_if_empty)
        scratches = [stack.enter_context(output.writing()) for output in outputs]
        for name, scratch in zip(names, scratches, strict=True):
            table = _exported(trace, name)
            with write_errors(folder):
                if format == "parquet":
                    table.sink_parquet(scratch)
                else:
                    escape_formulas(table).sink_csv(scratch)


def _exported(trace: "Trace", name: str) -> pl.LazyFrame:
    """A table. With a time range, what was allocated before it appears just before its start."""
    if name == "diagnostics":
        return trace.known_diagnostics().lazy()
    table = trace.table(name)
    if name not in ("memory_events", "metadata"):
        return table
    earlier = trace._handle.frame("events_before_window").lazy()
    if name == "metadata":
        pools = earlier.select("rank", "device", "layer").unique(maintain_order=True)
        earlier = pools.with_columns(key=pl.lit("history"), value=pl.lit("partial"))
    return pl.concat([SCHEMAS[name].to_frame().lazy(), earlier, table], how="diagonal")


def _write_folded(trace: "Trace", path: Path, weight: str | None) -> None:
    has = trace._handle.has
    if weight is None and not has("kernels") and has("memory_events"):
        weight = "memory"
    analysis = f"{weight or 'time'}_stacks"
    stacks = _memory_stacks(trace) if weight == "memory" else trace._handle.frame(analysis)
    root = pl.format("rank {};", "rank") if len(trace.ranks) > 1 else pl.lit("")
    lines = (
        stacks.group_by(stack=root + pl.col("stack").str.replace_all(CONTROLS, " "))
        .agg(pl.col("weight").sum())
        .filter(pl.col("weight") > 0)
        .sort("stack")
    )
    lines.write_csv(path, include_header=False, separator=" ", quote_style="never")


def _memory_stacks(trace: "Trace") -> pl.DataFrame:
    """The bytes that are live at each device's peak, by the call stack that allocated them."""
    live = trace._handle.frame("memory_by_stack")
    place = pl.concat_str("file", "line", separator=":", ignore_nulls=True)
    place = pl.when(pl.col("file").is_not_null()).then(pl.format("({})", place))
    label = pl.concat_str(
        pl.coalesce("function", "library"), place, separator=" ", ignore_nulls=True
    )
    frames = (
        trace.stacks.join(live.lazy(), on=["rank", "stack"], how="semi")
        .group_by("rank", "stack")
        .agg(frames=label.str.replace_all(";", ",").sort_by("depth", descending=True))
        .collect()
    )
    fallback = pl.col("range").str.replace_all(";", ",").fill_null("(no stack)")
    return live.join(frames, on=["rank", "stack"], how="left").select(
        "rank", stack=pl.col("frames").list.join(";").fill_null(fallback), weight="size_bytes"
    )
