"""How well each kernel uses its GPU. `docs/performance.md` gives the methods."""

import os
from collections.abc import Iterator

import polars as pl

from gpuscope._cache import cached
from gpuscope._kernels import metrics
from gpuscope._kernels.gpus import Gpu, Gpus
from gpuscope._kernels.occupancy import occupancy
from gpuscope._kernels.roofline import MeasuredRoofs, roofline
from gpuscope._kernels.spellings import same_kernels
from gpuscope._time import TimeAnalyses
from gpuscope._views import Views

_STEADY_SHARE = 0.1


class KernelAnalyses(TimeAnalyses, Views):
    """They pool all ranks and devices that have the same model of GPU."""

    def occupancy(self) -> pl.DataFrame:
        """A row for each kernel name and launch shape: how much of an SM it can fill.

        `blocks_per_sm` is how many of its blocks fit at once, and `limiter` the resource that
        allows no more. `occupancy_pct` is their warps as a part of all that an SM holds, and
        `waves` how many times the grid fills the GPU. None of those needs counters.
        """
        gpus = Gpus(self.devices)
        return occupancy(self._shapes_by_gpu(gpus), self._profiled_launches(), gpus)

    def roofline(self, roofs: str | os.PathLike[str] | None = None) -> pl.DataFrame:
        """A row for each kernel with counters: its traffic and FLOPs, against the GPU's peaks.

        Amounts are means over the `count` profiled launches. `bandwidth_share` and
        `compute_share` are how near it comes to each roof, and `bound` names the nearer. The
        roofs are the data sheet's, or those measured in `roofs`, a result of `gpuscope bench`.
        """
        measured = None if roofs is None else _read_roofs(roofs)
        return roofline(self._profiled_launches(), Gpus(self.devices), measured)

    @cached
    def _profiled_launches(self) -> pl.DataFrame:
        launches = metrics.launches(self.counters)
        if launches.is_empty():
            return launches
        timed = self.kernel_summary()
        names = same_kernels({*launches["name"]}, {*timed["name"]})
        launches = launches.with_columns(pl.col("name").replace(names))
        # Counters with no duration take the timeline's, if every launch has much the same.
        steady = timed.filter(pl.col("stddev_ns").fill_null(0) < _STEADY_SHARE * pl.col("mean_ns"))
        usual = dict(steady.select("name", "median_ns").iter_rows())
        usual_ns = pl.col("name").replace_strict(usual, default=None, return_dtype=pl.Float64)
        return launches.with_columns(pl.col("duration_ns").fill_null(usual_ns))

    def _shapes_by_gpu(self, gpus: Gpus) -> Iterator[tuple[Gpu, pl.DataFrame]]:
        if len(gpus.models) <= 1:
            yield next(iter(gpus.models), Gpu()), self.launch_shapes()
            return
        for rank, device in self.gpu_time().select("rank", "device").iter_rows():
            handle = self._handle.select(None, None, [rank], None if device is None else [device])
            yield gpus.at(rank, device), type(self)(handle, self._warned).launch_shapes()


def _read_roofs(path: str | os.PathLike[str]) -> MeasuredRoofs:
    from gpuscope import bench

    result = bench.read(path)
    roofs = result.roofs
    flops = {"fp32": roofs.fp32_flops_per_s, "fp64": roofs.fp64_flops_per_s}
    return MeasuredRoofs(os.fspath(path), result.machine.gpu, roofs.bandwidth_bytes_per_s, flops)
