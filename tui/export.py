"""Saves the table in view."""

import itertools
import os
from collections.abc import Callable
from pathlib import Path

import polars as pl

from gpuscope import UsageError, WriteError
from gpuscope._common.output import Output
from gpuscope._common.sanitize import escape_formulas

_WRITERS: dict[str, Callable[[pl.DataFrame, Path], object]] = {
    ".csv": lambda frame, path: escape_formulas(frame.lazy()).collect().write_csv(path),
    ".json": pl.DataFrame.write_json,
    ".parquet": pl.DataFrame.write_parquet,
}


def free_name(stem: str) -> str:
    names = itertools.chain([f"{stem}.csv"], (f"{stem}-{n}.csv" for n in itertools.count(2)))
    return next(name for name in names if not os.path.lexists(name))


def save(frame: pl.DataFrame, name: str) -> Path:
    """Write a new file, whole or not at all, in the format that its suffix names."""
    path = Path(os.path.abspath(os.path.expanduser(name)))
    if (write := _WRITERS.get(path.suffix.lower())) is None:
        raise UsageError(f"cannot write {name}: end its name with one of {', '.join(_WRITERS)}")
    if os.path.lexists(path):
        raise WriteError(f"cannot write {name}: it exists already")
    with Output(path).writing() as scratch:
        write(frame, scratch)
    return path
