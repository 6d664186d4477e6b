"""Rules on how a kernel uses the GPU. A kernel gets only the first that applies to it."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import polars as pl

from gpuscope._common.units import counted, duration, number, percent, rate, size
from gpuscope._kernels.gpus import WARP_THREADS
from gpuscope._rules.finding import Finding, Saving, Severity
from gpuscope._rules.pointers import HOST_FIX, host_pointers
from gpuscope._rules.run import COMMUNICATES, WORTH_SHARE, Run, total

RULES = (
    "kernel-reads-host-memory",
    "too-few-blocks",
    "cache-rereads",
    "low-occupancy",
    "bandwidth-bound",
)

_MOST_OF_A_RULE = 3
# No shape makes a launch much shorter than this.
_FLOOR_NS = 10_000
# The share of the data sheet's bandwidth that a plain stream reaches.
_STREAM_SHARE = 0.93
_NEAR_ROOF_SHARE = 0.6
_BUSY_SM_PCT = 80
# This many warps on each SM are enough to hide most latency.
_ENOUGH_WARPS = 32
_LOW_OCCUPANCY_PCT = 34
# Reading each byte once gives 1. Two halves of L2 and the edges of tiles raise that a little.
_REREADS = 2.2
_HOST_BYTES = 64 << 10
_HOST_BYTES_PER_S = 2e9
# Matrix kernels reread tiles from L2, and trade occupancy for registers, on purpose.
_TILED = re.compile(r"(?i)gemm|nvjet|cutlass|cudnn|xmma|fmha|flash|cublas|triton_tem")


@dataclass(frozen=True)
class _Kernel:
    name: str
    count: int
    total_ns: float | None
    """Of all its launches, less any part that other kernels hide."""
    shapes: list[dict[str, Any]]
    """Rows of `occupancy()`."""
    counted: dict[str, Any]
    """Its row of `roofline()`. With no counters, every value is `None`."""

    @property
    def bandwidth_share(self) -> float | None:
        """Of the data sheet's roof, or its equal where the roof was measured."""
        share: float | None = self.counted["bandwidth_share"]
        return share and share * (_STREAM_SHARE if self.counted["measured_roofs"] else 1)

    @property
    def computes(self) -> bool:
        """Integer and special instructions fill an SM without any FLOPs."""
        busy = (self.counted["sm_throughput_pct"] or 0) >= _BUSY_SM_PCT
        return busy or (self.counted["compute_share"] or 0) >= _NEAR_ROOF_SHARE

    @property
    def is_near_a_roof(self) -> bool:
        return self.computes or (self.bandwidth_share or 0) >= _NEAR_ROOF_SHARE

    @property
    def is_tiled(self) -> bool:
        return bool(_TILED.search(self.name)) or (self.counted["tensor_pct"] or 0) >= 10

    @cached_property
    def shapes_ns(self) -> int:
        return sum(shape["total_ns"] or 0 for shape in self.shapes)

    def part_of(self, shape: dict[str, Any]) -> float:
        """The share of the kernel's time that this shape has, and that another might shorten."""
        if not self.shapes_ns:
            return 1 / len(self.shapes)
        spare_ns = (shape["total_ns"] or 0) - shape["count"] * _FLOOR_NS
        return float(max(spare_ns, 0) / self.shapes_ns)

    def finding(
        self, rule: str, message: str, fix: str, shares: Saving, severity: Severity | None = None
    ) -> Finding:
        """`shares` is the saving as parts of the kernel's time."""
        ns = self.total_ns
        saving = Saving("ns", shares.value * ns, shares.low * ns, shares.high * ns) if ns else None
        return Finding(rule, "kernel", self.name, message, fix, saving, severity)


def find(run: Run) -> Iterator[Finding]:
    if not run.timed:
        yield from host_pointers(run)
        return
    kernels = list(_kernels(run))
    worth_ns = WORTH_SHARE * sum(kernel.total_ns or 0 for kernel in kernels)
    worth_ns = max(worth_ns, WORTH_SHARE / 10 * total(run.gpu_time, "span_ns"))

    def saved_ns(finding: Finding) -> float:
        return finding.saving.value if finding.saving else worth_ns

    found = []
    for kernel in kernels:
        rules = (_host_memory, _few_blocks, _rereads, _low_occupancy, _bandwidth)
        each = (rule(kernel) for rule in rules)
        found += [finding for finding in each if finding and saved_ns(finding) >= worth_ns][:1]
    seen: Counter[str] = Counter()
    for finding in sorted(found, key=saved_ns, reverse=True):
        seen[finding.rule] += 1
        if seen[finding.rule] <= _MOST_OF_A_RULE:
            yield finding


def _kernels(run: Run) -> Iterator[_Kernel]:
    timed = run.trace.kernel_summary().select("name", "count", pl.col("total_ns").cast(pl.Float64))
    communicates = pl.col("name").str.contains(COMMUNICATES)
    # Kernels that run side by side save less than their own time.
    if summed_ns := total(timed.filter(~communicates), "total_ns"):
        exposed = min(total(run.gpu_time, "compute_ns") / summed_ns, 1)
        timed = timed.with_columns(pl.col("total_ns") * exposed)
    counted = run.roofline.unique("name", keep="first", maintain_order=True)
    others = counted.select("name", "count", total_ns=pl.col("count") * pl.col("mean_ns"))
    every = pl.concat([timed, others.join(timed, "name", "anti")]).filter(~communicates)
    shapes: dict[str, list[dict[str, Any]]] = {}
    for shape in () if run.quick else run.trace.occupancy().iter_rows(named=True):
        shapes.setdefault(shape["name"], []).append(shape)
    rows = {row["name"]: row for row in counted.iter_rows(named=True)}
    unknown = dict.fromkeys(counted.columns)
    for name, count, total_ns in every.iter_rows():
        yield _Kernel(name, count, total_ns, shapes.get(name, []), rows.get(name, unknown))


def _host_memory(kernel: _Kernel) -> Finding | None:
    row = kernel.counted
    host, dram, mean_ns = row["host_bytes"] or 0, row["dram_bytes"], row["mean_ns"]
    host_per_s = host / mean_ns * 1e9 if mean_ns else None
    much = dram is not None and host >= dram / 4
    if host < _HOST_BYTES or not (much or (host_per_s or 0) >= _HOST_BYTES_PER_S):
        return None
    # The part of its time that the same traffic would take in the GPU's own memory.
    roof = row["roof_bytes_per_s"] or 1e12
    needed = (host + (dram or 0)) / roof * 1e9 / mean_ns if mean_ns else 0
    low, likely, high = (max(1 - needed * slack, 0) for slack in (4, 2, 1))
    pace = f", and takes {duration(mean_ns)}: {rate(host_per_s)}" if mean_ns else ""
    own = f" Only {size(dram)} goes through DRAM." if dram is not None and dram < host else ""
    return kernel.finding(
        "kernel-reads-host-memory",
        f"Each launch moves {size(host)} to or from the host's memory{pace}.{own}",
        HOST_FIX,
        Saving("ns", likely, low / 2, high),
    )


def _fill(shape: dict[str, Any]) -> float:
    """The grid as a share of what would keep every SM busy."""
    if not (shape["blocks"] and shape["threads"] and shape["sm_count"]):
        return 1
    warps = math.ceil(shape["threads"] / WARP_THREADS)
    # Where it is not known how many blocks fit, one may be all that does.
    wanted = min(shape["blocks_per_sm"] or 1, math.ceil(_ENOUGH_WARPS / warps))
    return float(shape["blocks"] / (shape["sm_count"] * wanted))


def _occupancy(shape: dict[str, Any]) -> str:
    achieved = shape["achieved_occupancy_pct"]
    measured = "" if achieved is None else f", and {achieved:.3g}% achieved"
    return f"Occupancy is {shape['occupancy_pct']:.3g}% in theory{measured}"


def _few_blocks(kernel: _Kernel) -> Finding | None:
    small = [(kernel.part_of(shape), shape) for shape in kernel.shapes if _fill(shape) < 0.5]
    if not small or kernel.is_near_a_roof:
        return None
    low = likely = high = 0.0
    for part, shape in small:
        low += part * max(1 - shape["blocks"] / shape["sm_count"], 0) / 2
        likely += part * (1 - math.sqrt(_fill(shape)))
        high += part * (1 - _fill(shape))
    shape = max(small, key=lambda pair: pair[0])[1]
    blocks, threads, sms = shape["blocks"], shape["threads"], shape["sm_count"]
    grid = f"{counted(blocks, 'block')} of {threads:,} threads on {sms:,} SMs"
    if shape["waves"] is not None and shape["occupancy_pct"] is not None:
        waves = f"{shape['waves']:.2f}" if shape["waves"] >= 0.01 else f"{shape['waves']:.1g}"
        grid += f": {waves} waves. {_occupancy(shape)}"
    return kernel.finding(
        "too-few-blocks",
        f"It launches {grid}.",
        f"Spread the work over at least {sms * (shape['blocks_per_sm'] or 1):,} blocks: give each "
        "thread less, make the inner loops parallel too (in OpenMP, `collapse`), or use a larger "
        "batch.",
        Saving("ns", likely, low, high),
    )


def _rereads(kernel: _Kernel) -> Finding | None:
    row, share = kernel.counted, kernel.bandwidth_share
    l2, dram = row["l2_read_bytes"], row["dram_read_bytes"]
    if not (l2 and dram) or l2 < _REREADS * dram or kernel.computes or kernel.is_tiled:
        return None
    # With next to no traffic, the data stays in L2 from one launch to the next.
    if share is not None and share < 0.05:
        return None
    reached = "" if share is None else f" It reaches {percent(row['bandwidth_share'])} of the roof."
    return kernel.finding(
        "cache-rereads",
        f"Each launch reads {size(l2)} from L2 for {size(dram)} from DRAM, {number(l2 / dram)} "
        f"times as much: it fetches the same data again, or uses little of each line.{reached}",
        "Let each block reuse what it loads: give it a square tile (16 × 16 threads, not one row), "
        "stage the tile in shared memory, and have adjacent threads read adjacent addresses.",
        Saving.of_time(0, min(1 - dram / l2, 1 - (share or 0) / _STREAM_SHARE)),
    )


_MORE_ROOM = {
    "registers": "Use fewer registers: add __launch_bounds__, try --maxrregcount, or split it.",
    "shared_memory": "Use less shared memory in each block, or more threads with the same amount.",
    "blocks": "Use larger blocks, of 128 threads or more.",
    "warps": "Use a block size that divides the threads of an SM, such as 256.",
    "barriers": "Use fewer named barriers, or larger blocks.",
}


def _low_occupancy(kernel: _Kernel) -> Finding | None:
    def is_low(shape: dict[str, Any]) -> bool:
        # Many registers together with much shared memory are the mark of a tiled kernel.
        tiled = (shape["registers"] or 0) >= 128 and (shape["shared_memory_bytes"] or 0) >= 16 << 10
        low = (shape["occupancy_pct"] or 100) < _LOW_OCCUPANCY_PCT
        return low and not tiled and (shape["waves"] or 1) >= 1

    low = [(kernel.part_of(shape), shape) for shape in kernel.shapes if is_low(shape)]
    if not low or kernel.is_near_a_roof or kernel.is_tiled:
        return None
    shape = max(low, key=lambda pair: pair[0])[1]
    held = shape["blocks_per_sm"]
    limit = {
        "registers": f"{shape['registers'] or 'its'} registers a thread",
        "shared_memory": f"{size(shape['shared_memory_bytes'])} of shared memory a block",
    }.get(shape["limiter"], f"the SM's limit on {shape['limiter']}")
    unchecked = kernel.bandwidth_share is None
    return kernel.finding(
        "low-occupancy",
        f"{_occupancy(shape)}: with {limit}, an SM holds only {counted(held, 'block')}."
        + " With no counters, it is not known whether that slows it." * unchecked,
        _MORE_ROOM[shape["limiter"]],
        Saving.of_time(0, sum(part * (1 - each["occupancy_pct"] / 50) for part, each in low)),
        "info" if unchecked else None,
    )


def _bandwidth(kernel: _Kernel) -> Finding | None:
    row, share = kernel.counted, kernel.bandwidth_share
    if share is None or share < _NEAR_ROOF_SHARE or row["bound"] == "compute":
        return None
    facts = [f"A launch takes {duration(row['mean_ns'])}"] * (row["mean_ns"] is not None)
    roof = "the measured roof" if row["measured_roofs"] else "the data sheet's roof"
    facts.append(f"it runs at {percent(row['bandwidth_share'])} of {roof}")
    if row["dram_bytes_per_s"] and row["roof_bytes_per_s"]:
        facts[-1] += (
            f" ({row['dram_bytes_per_s'] / 1e9:,.0f} of {row['roof_bytes_per_s'] / 1e9:,.0f} GB/s)"
        )
    sentence = " and ".join(facts)
    if row["flops_per_byte"] is not None:
        sentence += f", with {row['flops_per_byte']:.2g} FLOP a byte"
    return kernel.finding(
        "bandwidth-bound",
        f"{sentence[0].upper()}{sentence[1:]}. DRAM sets its speed.",
        "Tuning will gain little. Move fewer bytes: use a narrower type, or fuse it with the "
        "kernels or the steps beside it. A lower clock may save energy: see `gpuscope tune`.",
        # At best, half of the bytes at the rate of a plain stream.
        Saving.of_time(0, 1 - min(share / _STREAM_SHARE, 1) / 2),
        # This is how a well-made kernel ends up.
        "info",
    )
