"""The GPUs that a run's estimates are averaged over."""

import polars as pl

GPU_KEY = ("rank", "device")
# A process often opens a context on a GPU that it then hardly uses.
_LEAST_BUSY = 0.01


def working(gpu_time: pl.DataFrame) -> pl.DataFrame:
    """The rows of `gpu_time()` that stand for a GPU at work.

    Copies that name no device belong to another of their rank's rows, if there is one.
    """
    busy = gpu_time.filter(pl.col("busy_ns") >= _LEAST_BUSY * pl.max("busy_ns"))
    copying = pl.col("device").is_null() & (pl.col("compute_ns") + pl.col("comm_ns") == 0)
    return busy.filter(~copying | (pl.len().over("rank") == 1))


def on(frame: pl.DataFrame, gpus: pl.DataFrame) -> pl.DataFrame:
    """The rows of these GPUs, or all if it has none of them."""
    own = frame.join(gpus, on=GPU_KEY, how="semi", nulls_equal=True, maintain_order="left")
    return frame if own.is_empty() else own
