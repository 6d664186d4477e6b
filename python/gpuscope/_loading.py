"""Finds and opens the files of a trace."""

import glob
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import polars as pl

from gpuscope import _core
from gpuscope._frames import build_part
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
) -> Trace:
    """Open a file, a folder, a glob, or a list of them, as one trace.

    The other arguments choose a part of it, as `Trace.select` does.
    """
    given = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    if not given:
        raise UsageError("no trace was given")
    found = dict.fromkeys(path for pattern in given for path in _expand(Path(pattern)))
    trace = Trace(_core.Trace([_open(path) for path in found]))
    return trace.select(start_ns=start_ns, end_ns=end_ns, rank=rank, device=device)


def _expand(pattern: Path) -> Iterator[Path]:
    matches = [pattern] if pattern.exists() else map(Path, sorted(glob.glob(str(pattern))))
    for path in list(matches) or [pattern]:
        if path.is_dir() and not _parquet_tables(path):
            if not (files := sorted(file for file in path.iterdir() if file.is_file())):
                raise ReadError(f"cannot read {path}: the folder holds no files")
            yield from files
        else:
            yield path
            yield from sorted(Path(f"{path}.parts").glob("*.bin"))


def _parquet_tables(folder: Path) -> dict[str, Path]:
    return {name: file for name in SCHEMAS if (file := folder / f"{name}.parquet").is_file()}


def _open(path: Path) -> _core.Part:
    if path.is_dir():
        tables = _parquet_tables(path).items()
        return build_part(path, {name: pl.scan_parquet(file, glob=False) for name, file in tables})
    return _core.importing.open_file(path)
