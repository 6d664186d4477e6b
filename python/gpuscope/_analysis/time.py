"""Where the time went."""

import polars as pl

from gpuscope._analysis.energy import rates
from gpuscope._common.concurrent import side_by_side
from gpuscope._engine.handle import Handle
from gpuscope.errors import MissingDataError

_RANGE_COLUMNS = {
    **dict.fromkeys(["energy_j", "energy_low_j", "energy_high_j", "above_idle_j"], pl.Float64),
    **dict.fromkeys(["entry_bytes", "exit_bytes", "peak_bytes", "change_bytes"], pl.Int64),
}


def range_summary(handle: Handle) -> pl.DataFrame:
    def with_energy() -> pl.DataFrame:
        return _joined(handle.timed("range_summary"), optional("range_energy", rates(handle)))

    def optional(analysis: str, *arguments: object) -> pl.DataFrame:
        try:
            return handle.frame(analysis, *arguments)
        except MissingDataError:
            return pl.DataFrame(schema={"name": pl.String})

    frame = _joined(*side_by_side(with_energy, lambda: optional("range_memory")))
    absent = {name: kind for name, kind in _RANGE_COLUMNS.items() if name not in frame.columns}
    frame = frame.with_columns(pl.lit(None, kind).alias(name) for name, kind in absent.items())
    return frame.select(pl.exclude(*_RANGE_COLUMNS), *_RANGE_COLUMNS)


def slow_steps(handle: Handle) -> pl.DataFrame:
    cause = "rank", "device", "file", "line"
    frame = handle.timed("slow_steps").with_columns(apart=pl.col("iteration").diff().over(cause))
    usual = pl.col("apart").median()
    # A step can be slow for two reasons, and has only one row.
    regular = (usual > 1) & (pl.col("apart").count() > 1) & (pl.col("apart") % usual == 0).all()
    return frame.with_columns(every=pl.when(regular).then(usual).cast(pl.Int64).over(cause)).drop(
        "apart"
    )


def _joined(frame: pl.DataFrame, more: pl.DataFrame) -> pl.DataFrame:
    return frame.join(more, on="name", how="left", maintain_order="left")
