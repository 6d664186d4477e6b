"""Finds the files that paths, folders and globs stand for."""

import glob
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from gpuscope import _core
from gpuscope._engine.schema import SCHEMAS
from gpuscope.errors import ReadError, UsageError

StrPath = str | os.PathLike[str]

_EXPORTS = {".nsys-rep": ".sqlite", ".xplane.pb": ".trace.json.gz"}
_NUMBERED = re.compile(r"(?i)(rank|worker|node|gpu|step|iter|iteration)[-_]?\d+(_exit)?")


@dataclass(frozen=True)
class Found:
    path: Path
    # It was only met in a folder, which may also hold notes and logs.
    optional: bool = False


def of_one_job(paths: StrPath | Iterable[StrPath]) -> list[Found]:
    """The files to read as one trace."""
    found: dict[str, Found] = {}
    for pattern in _patterns(paths):
        if not (matches := _matches(pattern)) and glob.escape(str(pattern)) != str(pattern):
            raise ReadError(
                f"cannot read {pattern}: no such file, and none matches it as a pattern"
            )
        for match in matches or [pattern]:
            if not (inside := list(_job_files(match))):
                raise ReadError(f"cannot read {match}: the folder holds no files")
            for path in inside:
                first = Found(path, optional=path != match and path.is_file())
                for each in (first, *map(Found, parts(path))):
                    found.setdefault(os.path.realpath(each.path), each)
    paths_found = {each.path for each in found.values()}
    return [each for each in found.values() if _export_of(each.path) not in paths_found]


def _export_of(path: Path) -> Path | None:
    """Where Nsight Systems or JAX leaves a readable file with the same events as this one."""
    for ending, export in _EXPORTS.items():
        if path.name.endswith(ending):
            return path.with_name(path.name.removesuffix(ending) + export)
    return None


def _job_files(path: Path) -> Iterator[Path]:
    """A folder's files. Its folders count too if they are numbered, or if no file is a trace."""
    if not path.is_dir():
        yield path
        return
    entries = _entries(path)
    tables = parquet_tables(path)
    # A data set may have a metadata.parquet too.
    exported = set(tables.values()) if tables.keys() - {"metadata"} else set()
    files = [entry for entry in entries if entry.is_file() and entry not in exported]
    has_trace = any(map(_core.is_trace, files))
    if exported:
        yield path
    if has_trace or not exported:
        yield from files
    for entry in entries:
        wanted = not (has_trace or exported) or _NUMBERED.fullmatch(entry.name)
        if wanted and entry.is_dir() and os.access(entry, os.R_OK | os.X_OK):
            yield from _job_files(entry)


def of_many_jobs(paths: StrPath | Iterable[StrPath], output: Path) -> list[Path]:
    """Each file at any depth is a trace, with its parts, and so is a folder of Parquet tables."""
    patterns, found = _patterns(paths), dict[Path, Path]()
    for pattern in patterns:
        for match in _matches(pattern) or [pattern]:
            for path in _walk(match, skipped=output.resolve()):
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


def _entries(folder: Path) -> list[Path]:
    return sorted(
        entry
        for entry in folder.iterdir()
        if not entry.name.startswith(".") and not (entry.is_symlink() and entry.is_dir())
    )


def _walk(path: Path, skipped: Path) -> Iterator[Path]:
    if path.resolve() == skipped:
        return
    # A folder that cannot be read is one job that fails, and the rest go on.
    if not os.access(path, os.R_OK | os.X_OK) or not path.is_dir() or parquet_tables(path):
        yield path
        return
    for entry in _entries(path):
        yield from _walk(entry, skipped)
