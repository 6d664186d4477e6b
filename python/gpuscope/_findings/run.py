"""What every rule is given."""

import os
from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Any

import polars as pl

from gpuscope._common.expressions import has_rows
from gpuscope._common.units import duration, percent
from gpuscope._findings.finding import Finding
from gpuscope.errors import MissingDataError

if TYPE_CHECKING:
    from gpuscope._trace import Trace

Row = dict[str, Any]

WARNING_SHARE = 0.1
WORTH_SHARE = 0.02
"""A smaller saving of time or energy is not worth the reader's attention."""
STALLED_SHARE = 0.04
"""Every job waits a little, so waiting needs more."""
FEWEST_REPEATS = 3
_PYTORCH_KERNEL = r"\b(at::|c10::|triton_(poi|red|per|tem)_)"
# Up to this many kernels after the loop, beyond those of two steps, only finish the job.
_LAST_KERNELS = 32
# What pinned copies reach over PCIe 3, 4 and 5, by the major compute capability that brought each.
_PINNED_BYTES_PER_S = {0: 12e9, 8: 25e9, 9: 50e9}


def total(frame: pl.DataFrame, column: str) -> float:
    """A column's sum, which cannot overflow."""
    return float(frame[column].cast(pl.Float64).sum())


def largest(frame: pl.DataFrame, column: str) -> Row:
    """The first row with the greatest value in a column."""
    return frame.row(frame[column].arg_max() or 0, named=True)


class Run:
    """A trace, and the totals that savings are measured against."""

    def __init__(
        self, trace: "Trace", quick: bool, roofs: str | os.PathLike[str] | None = None
    ) -> None:
        self.trace = trace
        self.quick = quick
        """Leave out the rules that need passes of their own."""
        self._roofs = roofs
        self.claimed_ns: dict[str, float] = {}
        """The time of each kernel that a finding on its operator accounts for."""

    @cached_property
    def timed(self) -> bool:
        """Whether the times are the job's own, and not distorted by the way it was recorded."""
        return self.trace._handle.distortion() is None

    @cached_property
    def is_pytorch(self) -> bool:
        """Whether a fix may speak of PyTorch."""
        is_profiler = (pl.col("key") == "source") & (pl.col("value") == "kineto")
        if has_rows(self.trace.metadata.filter(is_profiler | (pl.col("layer") == "pytorch"))):
            return True
        return self.trace.kernel_summary()["name"].str.contains(_PYTORCH_KERNEL).any()

    @cached_property
    def roofline(self) -> pl.DataFrame:
        return self.trace.roofline(self._roofs)

    def frame(self, analysis: str, *arguments: object) -> pl.DataFrame:
        return self.trace._handle.frame(analysis, *arguments)

    @cached_property
    def idle_causes(self) -> pl.DataFrame:
        """Those of the steady state: the steps after warm-up, or all of a job with no steps."""
        return self.frame("idle_causes", True)

    @cached_property
    def gpu_time(self) -> pl.DataFrame:
        """That of the steady state, less the time that is unknown or went to reading counters."""
        ours = self.idle_causes.filter(cause="profiler").select("rank", "device", ours="idle_ns")
        gpu = ["rank", "device"]
        # A step may begin long before the GPU's first work.
        wall_ns = (pl.col("count") * pl.col("mean_ns")).sum().round().cast(pl.Int64, strict=False)
        steps = self.frame("step_summary").group_by(gpu).agg(wall_ns=wall_ns)
        times = self.frame("gpu_time", True)
        for more in ours, steps:
            times = times.join(more, gpu, "left", nulls_equal=True)
        known_ns = pl.max_horizontal(
            pl.col("busy_ns") + pl.col("idle_ns"), pl.col("wall_ns") - pl.col("unknown_ns")
        )
        ours_ns = pl.col("ours").fill_null(0)
        return times.with_columns(idle_ns=pl.col("idle_ns") - ours_ns, span_ns=known_ns - ours_ns)

    @cached_property
    def gpus(self) -> int:
        """How many GPUs a saving of time is spread over. One that barely works does not count."""
        spans = self.gpu_time["span_ns"]
        if spans.len():
            return int((spans >= spans.top_k(1).item() // 10).sum())
        places = self.trace.sensors.select("rank", "device").unique()
        return places.collect(engine="streaming").height or 1

    @cached_property
    def step_ns(self) -> float | None:
        """The mean step, over all GPUs and phases."""
        mean = (pl.col("count") * pl.col("mean_ns")).sum() / pl.sum("count")
        step_ns: float | None = self.frame("step_summary").select(mean.fill_nan(None)).item()
        return step_ns

    @cached_property
    def span_ns(self) -> float:
        """The time of the steady state, summed over the GPUs."""
        return total(self.gpu_time, "span_ns")

    def cost(self, time_ns: float) -> str:
        """Words for a part of that time: what it takes of a step, or else of one GPU's run."""
        if self.step_ns:
            return f"{duration(time_ns / self.span_ns * self.step_ns)} a step"
        return duration(time_ns / self.gpus)

    def cost_and_share(self, time_ns: float) -> str:
        whole = "it" if self.step_ns else "the run"
        return f"{self.cost(time_ns)}, {percent(time_ns / self.span_ns)} of {whole}"

    @cached_property
    def after_steps(self) -> "Run | None":
        """The rest of the run, if the job goes on to other work after its last step."""
        steps = self.frame("step_summary")
        if steps.is_empty():
            return None
        rest = self.trace.select(start_ns=steps.select(pl.max("end_ns")).item())
        usual = 2 * total(steps, "kernel_count") + _LAST_KERNELS * steps.height
        goes_on = total(rest.kernel_summary(), "count") > usual
        return Run(rest, self.quick) if goes_on else None

    @cached_property
    def link_bytes_per_s(self) -> float:
        """The usual rate between such a GPU and pinned host memory."""
        major = self.trace.devices.select(pl.max("compute_major")).collect().item() or 8
        return max(rate for since, rate in _PINNED_BYTES_PER_S.items() if since <= max(major, 0))

    @cached_property
    def memory(self) -> pl.DataFrame:
        return self.trace.memory_summary()

    def share(self, finding: Finding) -> float | None:
        """A saving as a part of the peak memory, a step's time or the run's energy."""
        if finding.saving is None:
            return None
        try:
            whole = self._whole(finding.saving.unit, finding)
        except MissingDataError:
            return None
        return min(finding.saving.value / whole, 1.0) if whole else None

    def worthwhile(self, found: Iterable[Finding], least: float = WORTH_SHARE) -> list[Finding]:
        """Those whose saving is at least this share."""
        return [one for one in found if (self.share(one) or 0) >= least]

    def _whole(self, unit: str, finding: Finding) -> float | None:
        if unit == "bytes":
            place = {"rank": finding.rank, "device": finding.device}
            there = self.memory.filter(True, **{k: v for k, v in place.items() if v is not None})
            peak = pl.coalesce("peak_reserved_bytes", "peak_allocated_bytes").max()
            return float(there.select(peak).item() or 0)
        if not self.timed:
            return None
        if unit == "j":
            return total(self.trace.energy_summary(), "total_j")
        if self.gpu_time.height:
            if finding.scope == "steps":
                return self.span_ns
            times = self.frame("gpu_time", False)
            return total(times, "busy_ns") + total(times, "idle_ns")
        if finding.topic == "kernel":
            return float((self.roofline["count"] * self.roofline["mean_ns"]).sum())
        start_ns, end_ns = self.trace.span_ns or (0, 0)
        return (end_ns - start_ns) * self.gpus
