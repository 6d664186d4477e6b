"""Finds and opens the files of a trace."""

import glob
import numbers
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from gpuscope import _core
from gpuscope._frames import build_part
from gpuscope._nsight import export_report
from gpuscope._resources import allow_open_files
from gpuscope._schema import SCHEMAS
from gpuscope._trace import Trace
from gpuscope.errors import ReadError, UsageError

StrPath = str | os.PathLike[str]


def load(
    paths: StrPath | Iterable[StrPath],
    *,
    start_ns: int | None = None,
    end_ns: int | None = None,
    rank: int | Iterable[int] | None = None,
    device: int | Iterable[int] | None = None,
    timezone: str | None = None,
    interval_ms: float | None = None,
) -> Trace:
    """Open a file, a folder, a glob, or a list of them, as one trace.

    Each file's format is known by its content, plain or gzipped. `start_ns`, `end_ns`, `rank`
    and `device` choose a part of the trace, as `Trace.select` does.

    Two arguments settle what a power log leaves open. `timezone` is the zone of its timestamps:
    "UTC", "+02:00", "Europe/Berlin" or "local". `interval_ms` is the time between the readings
    of a log that has no timestamps.
    """
    if not isinstance(timezone, str | None):
        raise UsageError(f"timezone must be a name such as 'UTC', not {timezone!r}")
    if not isinstance(interval_ms, numbers.Real | None):
        raise UsageError(f"interval_ms must be a number, not {interval_ms!r}")
    with ExitStack() as scratch:
        try:
            inputs = [_prepare(found, scratch) for found in _find(paths)]
        except OSError as error:
            raise ReadError(f"cannot read {error.filename or paths}: {error.strerror}") from None
        allow_open_files(len(inputs))
        trace = Trace(_core.importing.load(inputs, timezone, interval_ms))
    return trace.select(start_ns=start_ns, end_ns=end_ns, rank=rank, device=device)


@dataclass(frozen=True)
class _Found:
    path: Path
    # It was only met in a folder, which may also hold notes and logs.
    optional: bool = False


def _find(paths: StrPath | Iterable[StrPath]) -> list[_Found]:
    given = list(paths) if isinstance(paths, Iterable) and not isinstance(paths, str) else [paths]
    if not given:
        raise UsageError("no trace was given")
    found: dict[str, _Found] = {}
    for pattern in given:
        if not isinstance(pattern, str | os.PathLike) or not pattern or "\0" in str(pattern):
            raise UsageError(f"{pattern!r} is not a path")
        for path in _matches(Path(pattern)):
            for each in _contents(path):
                found.setdefault(os.path.realpath(each.path), each)
    # `nsys stats` leaves its export beside the report, and the two hold the same events.
    exports = {
        each.path.with_suffix("") for each in found.values() if each.path.suffix == ".sqlite"
    }
    return [
        each
        for each in found.values()
        if each.path.suffix != ".nsys-rep" or each.path.with_suffix("") not in exports
    ]


def _matches(pattern: Path) -> list[Path]:
    if os.path.lexists(pattern):
        return [pattern]
    text = os.path.expanduser(pattern)
    if matches := sorted(glob.glob(text, recursive=True)):
        return list(map(Path, matches))
    if glob.escape(text) != text:
        raise ReadError(f"cannot read {pattern}: no such file, and none matches it as a pattern")
    return [pattern]


def _contents(path: Path) -> Iterator[_Found]:
    if not path.is_dir() or _parquet_tables(path):
        yield from _with_parts(_Found(path))
    elif found := list(_in_folder(path)):
        yield from found
    else:
        raise ReadError(f"cannot read {path}: the folder holds no files")


def _in_folder(folder: Path) -> Iterator[_Found]:
    """A folder's files or, if it has only folders, theirs."""
    entries = sorted(entry for entry in folder.iterdir() if not entry.name.startswith("."))
    files = [entry for entry in entries if entry.is_file()]
    for file in files:
        yield from _with_parts(_Found(file, optional=True))
    for entry in [] if files else entries:
        if entry.is_dir() and not entry.is_symlink():
            yield from [_Found(entry)] if _parquet_tables(entry) else _in_folder(entry)


def _with_parts(found: _Found) -> Iterator[_Found]:
    """A recording's first process takes its path, and the others write beside it."""
    yield found
    yield from map(_Found, sorted(Path(f"{found.path}.parts").glob("*.bin")))


def _parquet_tables(folder: Path) -> dict[str, Path]:
    return {name: file for name in SCHEMAS if (file := folder / f"{name}.parquet").is_file()}


def _prepare(found: _Found, scratch: ExitStack) -> _core.Part | tuple[Path, Path, bool]:
    def new_folder() -> Path:
        return Path(scratch.enter_context(tempfile.TemporaryDirectory(prefix="gpuscope-")))

    path = name = found.path
    if path.is_dir():
        tables = _parquet_tables(path).items()
        return build_part(
            path, {table: pl.scan_parquet(file, glob=False) for table, file in tables}
        )
    if path.is_fifo():
        # Importers read a file more than once, and a pipe gives its bytes only once.
        path = new_folder() / "piped"
        with name.open("rb") as pipe, path.open("wb") as copy:
            shutil.copyfileobj(pipe, copy)
    elif path.exists() and not path.is_file():
        raise ReadError(f"cannot read {name}: it is a device or a socket, not a file")
    if _core.importing.is_report(path):
        if kept := _core.importing.recall(name):
            return kept
        path = export_report(_core.importing.stage_report(path, name, new_folder()), name)
    return path, name, found.optional
