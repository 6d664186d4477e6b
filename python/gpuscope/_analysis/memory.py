"""Where the memory went. `docs/reference/memory.md` defines every figure."""

from collections.abc import Iterator

import polars as pl

from gpuscope._engine.handle import Handle
from gpuscope._engine.lazy import Request


def _schema(columns: str) -> pl.Schema:
    text = ("name", "call_site", "layer")
    return pl.Schema(
        {name: pl.String() if name in text else pl.Int64() for name in columns.split()}
    )


_LIVENESS = _schema(
    "address size_bytes start_ns end_ns requested_bytes call_site stack stream pool"
    " layer device rank"
)
_BY_RANGE = _schema(
    "name start_ns end_ns allocated_bytes requested_bytes free_bytes reserved_bytes change_bytes"
    " peak_allocated_bytes peak_reserved_bytes device_used_bytes device_total_bytes thread"
    " layer device rank"
)


def liveness(handle: Handle, layer: str | None) -> pl.LazyFrame:
    handle.core.liveness([], layer)  # Any error comes now, and not from a query.

    def source(request: Request) -> Iterator[pl.DataFrame]:
        frames = map(pl.DataFrame, handle.core.liveness(request.columns, layer))
        if "call_site" not in request.columns:
            return frames
        names = handle.frame("call_sites").to_series()
        return (_with_names(frame, names) for frame in frames)

    return handle.lazy(_LIVENESS, source)


def by_range(handle: Handle, layer: str | None) -> pl.LazyFrame:
    handle.core.memory_by_range(layer)  # Any error comes now, and not from a query.
    return handle.lazy(_BY_RANGE, lambda _: handle.core.memory_by_range(layer))


def _with_names(frame: pl.DataFrame, names: pl.Series) -> pl.DataFrame:
    """The core numbers call sites, since a string for each row would cost more than the walk."""
    return frame.replace_column(
        frame.get_column_index("call_site"), names.gather(frame["call_site"])
    )
