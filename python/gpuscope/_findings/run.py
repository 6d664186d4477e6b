"""What every rule is given."""

import os
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import polars as pl

from gpuscope._findings.finding import Finding
from gpuscope.errors import MissingDataError

if TYPE_CHECKING:
    from gpuscope._trace import Trace

WARNING_SHARE = 0.1
WORTH_SHARE = 0.02
"""A smaller saving of time or energy is not worth the reader's attention."""
STALLED_SHARE = 0.04
"""Every job waits a little, so waiting needs more."""
FEWEST_REPEATS = 3
_FEWEST_ITERATIONS = 4
# Up to this many kernels after the loop, beyond those of two iterations, only finish the job.
_LAST_KERNELS = 32
# What pinned copies reach over PCIe 3, 4 and 5, by the major compute capability that brought each.
_PINNED_BYTES_PER_S = {0: 12e9, 8: 25e9, 9: 50e9}


def total(frame: pl.DataFrame, column: str) -> float:
    """A column's sum, which cannot overflow."""
    return float(frame[column].cast(pl.Float64).sum())


def largest(frame: pl.DataFrame, column: str) -> dict[str, Any]:
    """The first row with the greatest value in a column."""
    return frame.row(frame[column].arg_max() or 0, named=True)


def graded(finding: Finding, share: float | None, least: float = WORTH_SHARE) -> Iterator[Finding]:
    """The finding, if this share of some part of the run is enough, and as a warning if large."""
    if share is not None and share >= least:
        warns = share >= WARNING_SHARE and finding.severity is None
        yield replace(finding, severity="warning") if warns else finding


class Run:
    """A trace, and the totals that savings are measured against."""

    def __init__(
        self, trace: "Trace", quick: bool, roofs: str | os.PathLike[str] | None = None
    ) -> None:
        self.trace = trace
        self.quick = quick
        """Rules may use only the analyses that `gpuscope report` shows."""
        self._roofs = roofs

    @cached_property
    def timed(self) -> bool:
        """Whether the times are the job's own, and not distorted by the way it was recorded."""
        return self.trace._handle.distortion() is None

    @cached_property
    def has_counters(self) -> bool:
        return self.trace._handle.has("counters")

    @cached_property
    def has_sensors(self) -> bool:
        return self.trace._handle.has("sensors")

    @cached_property
    def roofline(self) -> pl.DataFrame:
        return self.trace.roofline(self._roofs)

    @cached_property
    def gpu_time(self) -> pl.DataFrame:
        """Without the time that the collector took to read counters."""
        times = self.trace.gpu_time()
        if self.quick or not self.has_counters:
            return times
        ours = self.trace.idle_causes().filter(cause="profiler")
        ours = ours.group_by("rank", "device").agg(ours=pl.sum("idle_ns"))
        times = times.join(ours, ["rank", "device"], "left", nulls_equal=True)
        return times.with_columns(pl.col("span_ns", "idle_ns") - pl.col("ours").fill_null(0))

    @cached_property
    def loop(self) -> "Run":
        """The job's loop after its first iteration, since every job is slow to start.

        It ends where `--separate-energy` began to delay launches.
        """
        if self.quick:
            return self
        paced = self.trace.metadata.filter(key="paced_from_ns")
        end_ns = paced.select(pl.col("value").cast(pl.Int64, strict=False).min()).collect().item()
        trace = self.trace if end_ns is None else self.trace.select(end_ns=end_ns)
        trace = _after_start(trace)
        return self if trace is self.trace else Run(trace, self.quick)

    @cached_property
    def work_ns(self) -> float:
        """The GPUs' spans, less their idle time outside the loop."""
        span_ns, idle_ns = total(self.gpu_time, "span_ns"), total(self.gpu_time, "idle_ns")
        if idle_ns <= WORTH_SHARE * span_ns:
            return span_ns
        return span_ns - idle_ns + min(total(self.loop.gpu_time, "idle_ns"), idle_ns)

    @cached_property
    def link_bytes_per_s(self) -> float:
        """The usual rate between such a GPU and pinned host memory."""
        major = self.trace.devices.select(pl.max("compute_major")).collect().item() or 8
        return max(rate for since, rate in _PINNED_BYTES_PER_S.items() if since <= max(major, 0))

    @cached_property
    def memory(self) -> pl.DataFrame:
        return self.trace.memory_summary()

    @cached_property
    def energy(self) -> pl.DataFrame:
        return self.trace.energy_summary()

    def share(self, finding: Finding) -> float | None:
        """A saving as a part of the run's own peak, time or energy."""
        if finding.saving is None:
            return None
        try:
            whole = self._whole(finding.saving.unit, finding)
        except MissingDataError:
            return None
        return min(finding.saving.value / whole, 1.0) if whole else None

    def share_of_work(self, finding: Finding) -> float | None:
        """A saving of time as a part of `work_ns`, which a long run would be made of."""
        if finding.saving and self.work_ns:
            return finding.saving.value / self.work_ns
        return self.share(finding)

    def _whole(self, unit: str, finding: Finding) -> float | None:
        if unit == "bytes":
            place = {"rank": finding.rank, "device": finding.device}
            there = self.memory.filter(True, **{k: v for k, v in place.items() if v is not None})
            return largest_peak(there)
        if not self.timed:
            return None
        if unit == "j":
            return total(self.energy, "total_j")
        if self.gpu_time.height:
            return total(self.gpu_time, "span_ns")
        if finding.topic == "kernel":
            return float((self.roofline["count"] * self.roofline["mean_ns"]).sum())
        start_ns, end_ns = self.trace.span_ns or (0, 0)
        gpus = self.trace.sensors.select("rank", "device").unique().collect(engine="streaming")
        return (end_ns - start_ns) * gpus.height


def _after_start(trace: "Trace") -> "Trace":
    place = ("rank", "device")
    try:
        steps = trace.iterations().filter(pl.len().over(place) >= _FEWEST_ITERATIONS)
    except MissingDataError:
        return trace
    later = steps.filter(pl.col("start_ns") > pl.min("start_ns").over(place))
    outside_ns = total(trace.gpu_time(), "busy_ns") - total(steps, "gpu_ns")
    # What repeats most may be a small part of the job, such as the filling of its arrays.
    if later.is_empty() or total(steps, "duration_ns") < outside_ns:
        return trace
    start_ns, end_ns = later.select(pl.min("start_ns"), pl.max("end_ns")).row(0)
    last = total(trace.select(start_ns=end_ns).kernel_summary(), "count")
    usual = 2 * total(steps, "kernel_count") / steps.height + _LAST_KERNELS
    goes_on = last > usual * steps.n_unique(list(place))
    return trace.select(start_ns=start_ns, end_ns=None if goes_on else end_ns)


def largest_peak(memory: pl.DataFrame) -> int | None:
    peak: int | None = memory.select(
        pl.coalesce("peak_reserved_bytes", "peak_allocated_bytes").max()
    ).item()
    return peak
