"""How well each kernel uses its GPU. `docs/reference/kernels.md` gives the methods."""

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

import polars as pl

from gpuscope._analysis.kernels import metrics
from gpuscope._analysis.kernels.gpus import Gpu, Gpus
from gpuscope._analysis.kernels.occupancy import of_shapes
from gpuscope._analysis.kernels.roofline import MeasuredRoofs, of_launches
from gpuscope._analysis.kernels.spellings import same_kernels
from gpuscope._engine.handle import Handle

if TYPE_CHECKING:
    from gpuscope._trace import Trace

_STEADY_SHARE = 0.1


def occupancy(trace: "Trace") -> pl.DataFrame:
    gpus = Gpus(trace.devices)
    return of_shapes(_shapes_by_gpu(trace, gpus), _profiled_launches(trace._handle), gpus)


def roofline(handle: Handle, roofs: str | os.PathLike[str] | None) -> pl.DataFrame:
    measured = None if roofs is None else _read_roofs(roofs)
    return of_launches(_profiled_launches(handle), Gpus(handle.table("devices")), measured)


def _profiled_launches(handle: Handle) -> pl.DataFrame:
    launches = metrics.launches(handle.table("counters"))
    if launches.is_empty():
        return launches
    timed = handle.timed("kernel_summary")
    names = same_kernels({*launches["name"]}, {*timed["name"]})
    launches = launches.with_columns(pl.col("name").replace(names))
    # Counters with no duration take the timeline's, if every launch has much the same.
    steady = timed.filter(pl.col("stddev_ns").fill_null(0) < _STEADY_SHARE * pl.col("mean_ns"))
    usual = dict(steady.select("name", "median_ns").iter_rows())
    usual_ns = pl.col("name").replace_strict(usual, default=None, return_dtype=pl.Float64)
    return launches.with_columns(pl.col("duration_ns").fill_null(usual_ns))


def _shapes_by_gpu(trace: "Trace", gpus: Gpus) -> Iterator[tuple[Gpu, pl.DataFrame]]:
    if len(gpus.models) <= 1:
        yield next(iter(gpus.models), Gpu()), trace.launch_shapes()
        return
    for rank, device in trace.gpu_time().select("rank", "device").iter_rows():
        yield gpus.at(rank, device), trace.select(rank=rank, device=device).launch_shapes()


def _read_roofs(path: str | os.PathLike[str]) -> MeasuredRoofs:
    from gpuscope import bench

    result = bench.read(path)
    roofs = result.roofs
    flops = {"fp32": roofs.fp32_flops_per_s, "fp64": roofs.fp64_flops_per_s}
    return MeasuredRoofs(os.fspath(path), result.machine.gpu, roofs.bandwidth_bytes_per_s, flops)
