"""Where the time went."""

import polars as pl

from gpuscope._base import TraceBase
from gpuscope._cache import cached


class TimeAnalyses(TraceBase):
    """Summaries pool all selected ranks and devices, and put the longest total first."""

    @cached
    def kernel_summary(self) -> pl.DataFrame:
        """A row for each kernel name: its count, and statistics of its durations.

        The median is exact. `stddev_ns` divides by n - 1, and is null for a single run.
        """
        return self._frame(self._handle.kernel_summary())

    @cached
    def api_summary(self) -> pl.DataFrame:
        """A row for each CUDA function, with the columns of `kernel_summary`."""
        return self._frame(self._handle.api_summary())

    @cached
    def copy_summary(self) -> pl.DataFrame:
        """A row for each kind of copy: statistics of its durations, its bytes and its rate.

        `size_bytes` and `bytes_per_s` leave out the `unsized_count` copies of unknown size.
        """
        return self._frame(self._handle.copy_summary())

    @cached
    def gpu_time(self) -> pl.DataFrame:
        """A row for each rank and device: how its wall time divides.

        The span runs from the first kernel or copy to the last. `busy_ns` is the time when any
        of them ran, `comm_ns` when an NCCL kernel ran, `compute_ns` when another kernel ran,
        `overlap_ns` when both did, and `copy_ns` when a copy or memset ran.
        """
        return self._frame(self._handle.gpu_time())
