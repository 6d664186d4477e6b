"""Finds the files that paths, folders and globs stand for."""

import glob
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from gpuscope._engine.schema import SCHEMAS
from gpuscope.errors import ReadError, UsageError

StrPath = str | os.PathLike[str]


@dataclass(frozen=True)
class Found:
    path: Path
    # It was only met in a folder, which may also hold notes and logs.
    optional: bool = False


def of_one_job(paths: StrPath | Iterable[StrPath]) -> list[Found]:
    """The files to read as one trace. A folder gives its files or, if it has none, its folders'."""
    found: dict[str, Found] = {}
    for pattern in _patterns(paths):
        if not (matches := _matches(pattern)) and glob.escape(str(pattern)) != str(pattern):
            raise ReadError(
                f"cannot read {pattern}: no such file, and none matches it as a pattern"
            )
        for match in matches or [pattern]:
            if not (inside := list(_walk(match, every_level=False))):
                raise ReadError(f"cannot read {match}: the folder holds no files")
            for path in inside:
                first = Found(path, optional=path != match and path.is_file())
                for each in (first, *map(Found, parts(path))):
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


def of_many_jobs(paths: StrPath | Iterable[StrPath], output: Path) -> list[Path]:
    """Each file at any depth is a trace, with its parts, and so is a folder of Parquet tables."""
    patterns, found = _patterns(paths), dict[Path, Path]()
    for pattern in patterns:
        for match in _matches(pattern) or [pattern]:
            for path in _walk(match, every_level=True, skipped=output.resolve()):
                if not (path.parent.suffix == ".parts" and path.parent.with_suffix("").is_file()):
                    found.setdefault(path.resolve(), path)
    if not found:
        raise UsageError(f"there are no traces in {', '.join(map(str, patterns))}")
    return list(found.values())


def parts(path: Path) -> list[Path]:
    """A recording's first process takes its path, and the others write beside it."""
    return sorted(Path(f"{path}.parts").glob("*.bin"))


def parquet_tables(folder: Path) -> dict[str, Path]:
    return {name: file for name in SCHEMAS if (file := folder / f"{name}.parquet").is_file()}


def _patterns(paths: StrPath | Iterable[StrPath]) -> list[Path]:
    given = list(paths) if isinstance(paths, Iterable) and not isinstance(paths, str) else [paths]
    if not given:
        raise UsageError("no trace was given")
    for pattern in given:
        if not isinstance(pattern, str | os.PathLike) or not pattern or "\0" in str(pattern):
            raise UsageError(f"{pattern!r} is not a path")
    return list(map(Path, given))


def _matches(pattern: Path) -> list[Path]:
    if os.path.lexists(pattern):
        return [pattern]
    return list(map(Path, sorted(glob.glob(os.path.expanduser(pattern), recursive=True))))


def _walk(path: Path, *, every_level: bool, skipped: Path | None = None) -> Iterator[Path]:
    if skipped and path.resolve() == skipped:
        return
    # Among many jobs, a folder that cannot be read is one that fails, and the rest go on.
    closed = every_level and not os.access(path, os.R_OK | os.X_OK)
    if closed or not path.is_dir() or parquet_tables(path):
        yield path
        return
    entries = sorted(
        entry
        for entry in path.iterdir()
        if not entry.name.startswith(".") and not (entry.is_symlink() and entry.is_dir())
    )
    if not every_level:
        entries = list(filter(Path.is_file, entries)) or list(filter(Path.is_dir, entries))
    for entry in entries:
        yield from _walk(entry, every_level=every_level, skipped=skipped)
