"""What the rules on kernels know of each one."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import polars as pl

from gpuscope import _core
from gpuscope._analysis.kernels.gpus import WARP_THREADS
from gpuscope._findings.finding import Finding, Saving, Severity
from gpuscope._findings.run import WORTH_SHARE, Row, Run, total

STREAM_SHARE = 0.93
"""The share of the data sheet's bandwidth that a plain stream reaches."""
NEAR_ROOF_SHARE = 0.6
SMALL_FILL = 0.5

# No shape makes a launch much shorter than this.
_FLOOR_NS = 10_000
_BUSY_SM_PCT = 80
_TENSOR_PCT = 10
# This many warps on each SM are enough to hide most latency.
_ENOUGH_WARPS = 32
# Matrix kernels reread tiles from L2, and trade occupancy for registers, on purpose.
_TILED = re.compile(r"(?i)gemm|nvjet|cutlass|cudnn|xmma|fmha|flash|cublas|triton_tem")
_FROM_A_LIBRARY = re.compile(
    r"\b(at|c10|cub|thrust|cutlass|cudnn|cublas\w*|cusparse|cusolver|flash|flashinfer|vllm|xla)::"
    r"|^(void )?(triton_|nvjet|cudnn|cublas|cutlass|cupy_|fmha|sm\d+_xmma|Cijk_)"
    r"|^(volta|turing|ampere|hopper)_"
)
# How compilers name the kernels of OpenMP's and OpenACC's regions.
_OFFLOADED = re.compile(r"__omp_offloading|^nvkernel_|\$_omp_fn|\$ck_L\d|_\d+_gpu\b")
# The user cannot edit a library's kernel.
_OTHER_KERNEL = (
    "This is a library's kernel, so change what it is given: contiguous inputs, another shape or "
    "another type may select a better one. So may a newer version of the library."
)
_FIXES_FROM_OUTSIDE = {
    "too-few-blocks": "This is a library's kernel, whose grid follows from its inputs' shapes. Use "
    "larger ones, join several calls into one, or let a compiler or a newer version replace it.",
    "cache-rereads": _OTHER_KERNEL,
    "low-occupancy": _OTHER_KERNEL,
}


def waits_for_ranks(name: str) -> bool:
    """Such a kernel is small by design, and its time is mostly that of other GPUs."""
    return _core.category(name) == "communication"


def is_offloaded(name: str) -> bool:
    return bool(_OFFLOADED.search(name))


def fill(shape: Row) -> float:
    """The grid as a share of what would keep every SM busy."""
    blocks, sm_count = shape["blocks"], shape["sm_count"]
    if not (blocks and sm_count):
        return 1
    wanted = math.ceil(_ENOUGH_WARPS / math.ceil((shape["threads"] or 1024) / WARP_THREADS))
    # Where it is not known how many blocks fit, one on every SM may be all that does.
    fit = shape["blocks_per_sm"] or (2 if blocks < sm_count * 0.75 else 1)
    return float(blocks / (sm_count * min(fit, wanted)))


@dataclass(frozen=True)
class Concurrency:
    """How launches with small grids share the GPU."""

    exposed: float
    """The wall time that they take, as a part of what `Kernel.total_ns` gives them."""
    abreast: float
    """How many of them run at once."""


@dataclass(frozen=True)
class Kernel:
    name: str
    total_ns: float | None
    """Of its launches in the steady state, less any part that other kernels hide."""
    shapes: list[Row]
    """Rows of `occupancy()`."""
    counted: Row
    """Its row of `roofline()`. With no counters, every value is `None`."""
    concurrency: Concurrency
    kept_bytes: int
    """How much of its data may have been in L2 when it was counted."""

    @property
    def bandwidth_share(self) -> float | None:
        """Of the data sheet's roof, or its equal where the roof was measured."""
        share: float | None = self.counted["bandwidth_share"]
        return share and share * (STREAM_SHARE if self.counted["measured_roofs"] else 1)

    @property
    def computes(self) -> bool:
        """Integer and special instructions fill an SM without any FLOPs."""
        busy = (self.counted["sm_throughput_pct"] or 0) >= _BUSY_SM_PCT
        return busy or (self.counted["compute_share"] or 0) >= NEAR_ROOF_SHARE

    @property
    def is_near_a_roof(self) -> bool:
        return self.computes or (self.bandwidth_share or 0) >= NEAR_ROOF_SHARE

    @property
    def uses_tensor_cores(self) -> bool:
        return bool((self.counted["tensor_pct"] or 0) >= _TENSOR_PCT)

    @property
    def is_tiled(self) -> bool:
        return self.uses_tensor_cores or bool(_TILED.search(self.name))

    @property
    def keeps_tiles(self) -> bool:
        """Whatever its name, it does not if it has no shared memory to keep them in."""
        bare = bool(self.shapes) and all(s["shared_memory_bytes"] == 0 for s in self.shapes)
        return self.uses_tensor_cores if bare else self.is_tiled

    @cached_property
    def _shapes_ns(self) -> int:
        return sum(shape["total_ns"] or 0 for shape in self.shapes)

    def part_of(self, shape: Row) -> float:
        """The share of the kernel's time that this shape has, and that another might shorten."""
        if not self._shapes_ns:
            return 1 / len(self.shapes)
        spare_ns = (shape["total_ns"] or 0) - shape["count"] * _FLOOR_NS
        return float(max(spare_ns, 0) / self._shapes_ns)

    def finding(
        self, rule: str, message: str, fix: str, shares: Saving, severity: Severity | None = None
    ) -> Finding:
        """`shares` is the saving as parts of the kernel's time."""
        ns = self.total_ns
        if _FROM_A_LIBRARY.search(self.name):
            fix = _FIXES_FROM_OUTSIDE.get(rule, fix)
        saving = Saving("ns", shares.value * ns, shares.low * ns, shares.high * ns) if ns else None
        return Finding(rule, "kernel", self.name, message, fix, saving, severity)


def _concurrency(small_ns: float, summed_ns: float, wall_ns: float) -> Concurrency:
    """Overlap is taken to hide small grids first: behind large ones, and then each other."""
    hidden_ns = summed_ns - wall_ns
    if hidden_ns <= 0 or wall_ns <= 0:
        return Concurrency(1, 1)
    if (own_ns := small_ns - hidden_ns) <= 0:
        return Concurrency(0, 1)
    behind_ns = min(hidden_ns, summed_ns - small_ns)
    return Concurrency(own_ns / small_ns * summed_ns / wall_ns, (small_ns - behind_ns) / own_ns)


def _kept_bytes(run: Run) -> int:
    """Nsight Compute empties the caches before it counts, and gpuscope does not."""
    if run.trace.metadata.filter(key="source", value="ncu").collect().height:
        return 0
    return max(run.trace.devices.select(pl.max("l2_bytes")).collect().item() or 0, 0)


def kernels(run: Run) -> Iterator[Kernel]:
    def totals(frame: pl.DataFrame, sign: int) -> pl.DataFrame:
        return frame.select("name", sign * pl.col("total_ns").cast(pl.Float64))

    parts = totals(run.trace.kernel_summary(), 1), totals(run.frame("unsteady_kernels"), -1)
    summary = pl.concat(parts).group_by("name", maintain_order=True).sum()
    timed = {name: ns for name, ns in summary.iter_rows() if not waits_for_ranks(name)}
    shapes: dict[str, list[Row]] = {}
    small_ns = 0.0
    # Launch shapes take a pass of their own, and matter only if some kernel is worth a finding.
    worth = run.trace._handle.has("counters") or max(
        timed.values(), default=0
    ) >= WORTH_SHARE * sum(timed.values())
    for shape in () if run.quick or not worth else run.trace.occupancy().iter_rows(named=True):
        shapes.setdefault(shape["name"], []).append(shape)
        if timed.get(shape["name"]) and fill(shape) < SMALL_FILL:
            small_ns += min(shape["total_ns"] or 0, timed[shape["name"]])
    summed_ns, wall_ns = sum(timed.values()), total(run.gpu_time, "compute_ns")
    concurrency = _concurrency(small_ns, summed_ns, wall_ns)
    # Kernels that run side by side save less than their own time.
    exposed = min(wall_ns / summed_ns, 1) if summed_ns else 1
    every = {name: max(ns - run.claimed_ns.get(name, 0), 0) * exposed for name, ns in timed.items()}

    counted = run.roofline.unique("name", keep="first", maintain_order=True)
    rows = {row["name"]: row for row in counted.iter_rows(named=True)}
    for name, row in rows.items():
        every.setdefault(name, row["mean_ns"] and row["count"] * row["mean_ns"])
    unknown, kept_bytes = dict.fromkeys(counted.columns), _kept_bytes(run) if rows else 0
    for name, total_ns in every.items():
        if total_ns != 0 and not waits_for_ranks(name):
            row = rows.get(name, unknown)
            yield Kernel(name, total_ns, shapes.get(name, []), row, concurrency, kept_bytes)
