"""Where the time went."""

import polars as pl

from gpuscope._base import TraceBase
from gpuscope._cache import cached
from gpuscope._core import stalls
from gpuscope._distortion import timed


class TimeAnalyses(TraceBase):
    """Summaries pool all selected ranks and devices, and put the longest total first."""

    @timed
    @cached
    def kernel_summary(self) -> pl.DataFrame:
        """A row for each kernel name: its count, and statistics of its durations.

        The median is exact. `stddev_ns` divides by n - 1, and is null for a single run.
        """
        return self._frame(self._handle.kernel_summary())

    @timed
    @cached
    def api_summary(self) -> pl.DataFrame:
        """A row for each CUDA function, with the columns of `kernel_summary`."""
        return self._frame(self._handle.api_summary())

    @timed
    @cached
    def copy_summary(self) -> pl.DataFrame:
        """A row for each kind of copy: statistics of its durations, its bytes and its rate.

        `size_bytes` and `bytes_per_s` leave out the `unsized_count` copies of unknown size.
        """
        return self._frame(self._handle.copy_summary())

    @timed
    @cached
    def gpu_time(self) -> pl.DataFrame:
        """A row for each rank and device: how its wall time divides.

        The span runs from the first kernel or copy to the last. `busy_ns` is the time when any
        of them ran, `comm_ns` when an NCCL kernel ran, `compute_ns` when another kernel ran,
        `overlap_ns` when both did, and `copy_ns` when a copy or memset ran.
        """
        return self._frame(self._handle.gpu_time())

    @timed
    @cached
    def idle_causes(self) -> pl.DataFrame:
        """A row for each rank, device and `cause` of idle time. They add up to `idle_ns`.

        The cause is `host`, `sync`, `copy`, `launch`, `profiler` or `unknown`. Where the host had
        waited for the GPU, each `call` that it waited in has a row, which `wait_count` counts.
        `max_ns` is the cause's largest part of one gap, and `max_start_ns` that gap's start.
        """
        return self._frame(stalls.idle_causes(self._handle))

    @timed
    @cached
    def launch_delays(self) -> pl.DataFrame:
        """A row for each kernel name: the time from the return of its launch call to its start.

        A long delay means that the host runs ahead of the GPU, which is healthy. `mean_call_ns`
        is the length of the call itself. Kernels whose calls are unknown are left out.
        """
        return self._frame(stalls.launch_delays(self._handle))

    @cached
    def _launch_bound(self) -> pl.DataFrame:
        return self._frame(stalls.launch_bound(self._handle))

    @cached
    def _host_copies(self) -> pl.DataFrame:
        return self._frame(stalls.host_copies(self._handle))

    @cached
    def _surrounded_kernels(self) -> pl.DataFrame:
        return self._frame(stalls.surrounded_kernels(self._handle))
