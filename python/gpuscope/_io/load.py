"""Opens the files of a trace."""

import numbers
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import polars as pl

from gpuscope import _core
from gpuscope._engine.handle import Handle
from gpuscope._engine.limits import allow_open_files
from gpuscope._io import archive
from gpuscope._io.files import Found, StrPath, of_one_job, parquet_tables
from gpuscope._io.frames import build_part
from gpuscope._io.nsight import export_report
from gpuscope._trace import Trace
from gpuscope.errors import ReadError, UsageError

_Input = _core.Part | tuple[Path, Path, bool]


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

    Each file's format is known by its content, plain or in gzip, zstd or zip. `start_ns`, `end_ns`,
    `rank` and `device` choose a part of the trace, as `Trace.select` does.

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
            inputs = [each for found in of_one_job(paths) for each in _inputs(found, scratch)]
        except OSError as error:
            raise ReadError(f"cannot read {error.filename or paths}: {error.strerror}") from None
        allow_open_files(len(inputs))
        trace = Trace(Handle(_core.load(inputs, timezone, interval_ms)))
    return trace.select(start_ns=start_ns, end_ns=end_ns, rank=rank, device=device)


def _new_folder(scratch: ExitStack) -> Path:
    return Path(scratch.enter_context(tempfile.TemporaryDirectory(prefix="gpuscope-")))


def _inputs(found: Found, scratch: ExitStack) -> Iterator[_Input]:
    """What the core reads for one path. An archive stands for its files."""
    path = name = found.path
    if path.is_fifo():
        # Importers read a file more than once, and a pipe gives its bytes only once.
        path = _new_folder(scratch) / "piped"
        with name.open("rb") as pipe, path.open("wb") as copy:
            shutil.copyfileobj(pipe, copy)
    elif path.exists() and not (path.is_file() or path.is_dir()):
        raise ReadError(f"cannot read {name}: it is a device or a socket, not a file")
    # An archive of many files that merely lies in a folder may be a whole data set.
    into = partial(_new_folder, scratch)
    if unpacked := archive.unpack(path, name, only_single=found.optional, into=into):
        if unpacked.is_dir():
            for one in of_one_job(unpacked):
                yield _prepare(one, name / one.path.relative_to(unpacked), scratch)
            return
        path = unpacked
    yield _prepare(Found(path, found.optional), name, scratch)


def _prepare(found: Found, name: Path, scratch: ExitStack) -> _Input:
    path = found.path
    if path.is_dir():
        tables = parquet_tables(path).items()
        return build_part(
            name, {table: pl.scan_parquet(file, glob=False) for table, file in tables}
        )
    if _core.is_report(path):
        if kept := _core.recall(name):
            return kept
        path = export_report(_core.stage_report(path, name, _new_folder(scratch)), name)
    return path, name, found.optional
