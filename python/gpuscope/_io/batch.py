"""Analyses many traces, each by itself, into one set of Parquet tables."""

import hashlib
import os
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import polars as pl

from gpuscope import __version__, _core
from gpuscope._common.output import Kind, Output, write_errors
from gpuscope._engine.handle import no_trace_warnings
from gpuscope._engine.lazy import lazy_frame
from gpuscope._io.files import StrPath, of_many_jobs, parts
from gpuscope._io.load import load
from gpuscope._trace import Trace
from gpuscope.errors import GpuscopeError, MissingDataError, ReadError

_ANALYSES = (
    "gpu_time",
    "kernel_summary",
    "copy_summary",
    "api_summary",
    "range_summary",
    "memory_summary",
    "energy_summary",
    "kernel_energy",
)
_TABLES = (*_ANALYSES, "diagnostics", "summary")
_FILES_AT_ONCE = 64
_SUMMARY = pl.Schema(
    {
        "trace": pl.String(),
        "error": pl.String(),
        "rank_count": pl.Int64(),
        "span_ns": pl.Int64(),
        "busy_ns": pl.Int64(),
        "kernel_count": pl.Int64(),
        "top_kernel": pl.String(),
        "peak_allocated_bytes": pl.Int64(),
        "energy_j": pl.Float64(),
        "warning_count": pl.Int64(),
    }
)

# Each table of one trace, as an Arrow stream. Or else why there are none.
_Outcome = dict[str, bytes] | str
_Outcomes = Generator[tuple[Path, _Outcome], None, None]


def batch(
    paths: StrPath | Iterable[StrPath],
    output: StrPath,
    *,
    client: Any = None,
    on_trace: Callable[[int, int], None] | None = None,
    force: bool = False,
    **options: Any,
) -> pl.DataFrame:
    """Analyse each trace under `paths`, write the tables to the folder `output`, and summarise.

    The result, also saved as `summary.parquet`, has a row for each trace. One that cannot be
    read has its cause in `error`, and the rest go on. Running it again skips the traces that are
    done and unchanged. With a Dask `client` the traces are analysed on its workers, which must
    see the same files. `on_trace(done, total)` follows the progress. `options` go to `load`.

    Tables in `output` that no batch wrote are replaced only with `force`. Earlier results stay as
    they are if a path does not exist, or if no trace can be read.
    """
    folder = Path(output)
    traces = of_many_jobs(paths, folder)
    done = {trace: folder / ".done" / _key(trace, options) for trace in traces}
    errors: dict[Path, str] = {}
    kind = Kind("a table of a batch", _is_table)
    outputs = {name: Output(folder / f"{name}.parquet", kind, force, traces) for name in _TABLES}
    with write_errors(folder):
        for one in outputs.values():
            one.check()
        has_results = any(one.path.exists() for one in outputs.values())
        if has_results and (absent := next((t for t in traces if not os.path.lexists(t)), None)):
            raise ReadError(f"cannot read {absent}: no such file. {folder} was left as it is")
        (folder / ".done").mkdir(parents=True, exist_ok=True)
        todo = [trace for trace in traces if not done[trace].is_dir()]
        here = ((trace, _analyse(trace.absolute(), options)) for trace in todo)
        outcomes = here if client is None else _on_dask(client, todo, options)
        with closing(outcomes):
            for count, (trace, outcome) in enumerate(outcomes, len(traces) - len(todo) + 1):
                if isinstance(outcome, str):
                    errors[trace] = outcome
                else:
                    _store(outcome, done[trace])
                if on_trace:
                    on_trace(count, len(traces))
        if has_results and len(errors) == len(traces):
            raise ReadError(
                f"{errors[traces[0]]}. No trace was read, so {folder} was left as it is"
            )
        return _merge(outputs, done, errors)


def _is_table(path: Path) -> bool:
    columns = pl.scan_parquet(path, glob=False).collect_schema().names()
    return columns[0] == "trace" and path.with_name(".done").is_dir()


def _key(trace: Path, options: dict[str, Any]) -> str:
    """Changes when the trace does, or the way that it is read."""
    build = __version__, os.path.getsize(_core.__file__)
    facts: list[object] = [build, trace.resolve(), sorted(options.items())]
    for file in (trace, *sorted(trace.glob("*.parquet")), *parts(trace)):
        with suppress(OSError):
            status = file.stat()
            facts.append((file.name, status.st_size, status.st_mtime_ns))
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


def _on_dask(client: Any, traces: list[Path], options: dict[str, Any]) -> _Outcomes:
    from distributed import as_completed

    pending = {client.submit(_analyse, t.absolute(), options, pure=False): t for t in traces}
    try:
        for future in as_completed(list(pending), loop=client.loop):
            trace = pending.pop(future)
            try:
                outcome = future.result()
            except Exception as error:
                # Dask reruns the work of a worker that dies, so this trace killed several.
                outcome = f"cannot analyse {trace} on Dask: {type(error).__name__}: {error}"
            yield trace, outcome
    finally:
        client.cancel(list(pending))


def _analyse(path: Path, options: dict[str, Any]) -> _Outcome:
    try:
        with no_trace_warnings():
            tables = _tables(load(path, **options))
    except GpuscopeError as error:
        return str(error)
    # The oldest layout stores a frame's own strings, and not all that they are views of.
    oldest = pl.CompatLevel.oldest()
    return {
        name: frame.write_ipc_stream(None, compat_level=oldest).getvalue()
        for name, frame in tables.items()
    }


def _tables(trace: Trace) -> dict[str, pl.DataFrame]:
    tables = {}
    for name in _ANALYSES:
        with suppress(MissingDataError):
            tables[name] = getattr(trace, name)()
    tables["diagnostics"] = trace.diagnostics.collect()

    def known(table: str, column: str) -> list[Any]:
        return tables[table][column].drop_nulls().to_list() if table in tables else []

    def total(table: str, column: str) -> Any:
        return sum(values) if (values := known(table, column)) else None

    row = {
        "rank_count": len(trace.ranks),
        "span_ns": trace.span_ns and trace.span_ns[1] - trace.span_ns[0],
        "busy_ns": total("gpu_time", "busy_ns"),
        "kernel_count": total("kernel_summary", "count"),
        "top_kernel": next(iter(known("kernel_summary", "name")), None),
        "peak_allocated_bytes": max(known("memory_summary", "peak_allocated_bytes"), default=None),
        "energy_j": total("energy_summary", "total_j"),
        "warning_count": sum(severity != "info" for severity in known("diagnostics", "severity")),
    }
    return tables | {"summary": pl.DataFrame([row], schema=_SUMMARY).drop("trace")}


def _store(tables: dict[str, bytes], place: Path) -> None:
    """A trace's folder appears whole, so one that exists is done."""
    with TemporaryDirectory(dir=place.parent, prefix=".new-", ignore_cleanup_errors=True) as new:
        for name, content in tables.items():
            Path(new, name).write_bytes(content)
        try:
            os.rename(new, place)
        except OSError:
            # Another run of the same batch may have got there first.
            if not place.is_dir():
                raise


def _merge(
    outputs: dict[str, Output], done: dict[Path, Path], errors: dict[Path, str]
) -> pl.DataFrame:
    def rows(trace: Path, name: str) -> pl.DataFrame:
        label = os.fsencode(trace).decode(errors="replace")
        if trace in errors:
            return pl.DataFrame([{"trace": label, "error": errors[trace]}], _SUMMARY)
        frame = pl.read_ipc_stream((done[trace] / name).read_bytes())
        return frame.insert_column(0, pl.Series("trace", [label] * frame.height, pl.String))

    def groups(traces: list[Path], name: str, _: object) -> Iterator[pl.DataFrame]:
        for start in range(0, len(traces), _FILES_AT_ONCE):
            yield pl.concat([rows(one, name) for one in traces[start : start + _FILES_AT_ONCE]])

    stored = {trace: ["summary"] if trace in errors else os.listdir(done[trace]) for trace in done}
    for name, output in outputs.items():
        if traces := [trace for trace in done if name in stored[trace]]:
            table = lazy_frame(rows(traces[0], name).schema, partial(groups, traces, name))
            with output.writing() as scratch:
                table.sink_parquet(scratch)
        else:
            output.check()
            output.path.unlink(missing_ok=True)
    return pl.read_parquet(outputs["summary"].path, glob=False)
