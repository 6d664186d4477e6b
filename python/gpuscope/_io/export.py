"""Writes a trace in other tools' formats."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import polars as pl

from gpuscope._common.atomic import replacing
from gpuscope._common.inert import CONTROLS, inert_for_csv
from gpuscope._engine.handle import Handle
from gpuscope._engine.schema import SCHEMAS
from gpuscope.errors import UsageError, WriteError

if TYPE_CHECKING:
    from gpuscope._trace import Trace

_FORMATS = ("parquet", "csv", "perfetto", "folded")
_BY_ENDING = {".json": "perfetto", ".json.gz": "perfetto", ".folded": "folded", ".csv": "csv"}


def save(handle: Handle, path: str | os.PathLike[str]) -> None:
    handle.core.save(path)
    handle.warn_of_damage()


def export(
    trace: "Trace", path: Path, format: str | None, weight: str | None, objects: bool
) -> None:
    endings = (kind for end, kind in _BY_ENDING.items() if path.name.lower().endswith(end))
    format = format or next(endings, "parquet")
    if format not in _FORMATS:
        raise UsageError(f"no format is named {format!r}: choose from {', '.join(_FORMATS)}")
    if weight is not None and (format != "folded" or weight not in ("time", "memory")):
        raise UsageError("weight applies to folded stacks, and is 'time' or 'memory'")
    if objects and format != "perfetto":
        raise UsageError("tracks for objects need the perfetto format, as in out.json.gz")
    try:
        if format == "perfetto":
            trace._handle.core.write_perfetto(path, bool(objects))
        elif format == "folded":
            _write_folded(trace, path, weight)
        else:
            _write_tables(trace, path, format)
    except OSError as error:
        raise WriteError(f"cannot write {path}: {error.strerror or error}") from None
    except pl.exceptions.PolarsError as error:
        raise WriteError(f"cannot write {path}: {error}".partition("\n")[0]) from None
    trace._handle.warn_of_damage()


def _write_tables(trace: "Trace", folder: Path, format: str) -> None:
    if folder.exists() and not folder.is_dir():
        raise WriteError(f"cannot write {folder}: it is a file, and {format} needs a folder")
    with _scratch(folder if folder.is_dir() else folder.parent) as scratch:
        staged = scratch / "tables"
        staged.mkdir()
        # Diagnostics come last, so that they include what reading the other tables showed.
        for name in sorted(SCHEMAS, key=lambda name: name == "diagnostics"):
            table = trace.known_diagnostics().lazy() if name == "diagnostics" else trace.table(name)
            if format == "parquet":
                table.sink_parquet(staged / f"{name}.parquet")
            else:
                inert_for_csv(table).sink_csv(staged / f"{name}.csv")
        if not folder.exists():
            staged.rename(folder)
            return
        # Whatever else the folder holds is the user's, and stays.
        for file in list(staged.iterdir()):
            file.replace(folder / file.name)


def _write_folded(trace: "Trace", path: Path, weight: str | None) -> None:
    has = trace._handle.has
    if weight is None and not has("kernels") and has("memory_events"):
        weight = "memory"
    stacks = _memory_stacks(trace) if weight == "memory" else trace._handle.frame("time_stacks")
    root = pl.format("rank {};", "rank") if len(trace.ranks) > 1 else pl.lit("")
    lines = (
        stacks.group_by(stack=root + pl.col("stack").str.replace_all(CONTROLS, " "))
        .agg(pl.col("weight").sum())
        .filter(pl.col("weight") > 0)
        .sort("stack")
    )
    with replacing(path) as staged:
        lines.write_csv(staged, include_header=False, separator=" ", quote_style="never")


def _memory_stacks(trace: "Trace") -> pl.DataFrame:
    """The bytes that are live at each device's peak, by the call stack that allocated them."""
    live = trace.memory_at()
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


@contextmanager
def _scratch(beside: Path) -> Iterator[Path]:
    """A hidden folder from which a finished output can be renamed into place."""
    with tempfile.TemporaryDirectory(prefix=".gpuscope-", dir=beside.absolute()) as folder:
        yield Path(folder)
