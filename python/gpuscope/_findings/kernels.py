"""Rules on how a kernel uses the GPU. A kernel gets only the first that applies to it."""

import math
from collections.abc import Iterator
from dataclasses import replace

from gpuscope._common.units import counted, duration, number, percent, rate, size
from gpuscope._findings.finding import Edit, Finding, Saving
from gpuscope._findings.kernel_facts import (
    NEAR_ROOF_SHARE,
    SMALL_FILL,
    STREAM_SHARE,
    Kernel,
    fill,
    is_offloaded,
    kernels,
)
from gpuscope._findings.pointers import HOST_FIX, host_pointers
from gpuscope._findings.run import WORTH_SHARE, Row, Run

RULES = (
    "kernel-reads-host-memory",
    "too-few-blocks",
    "cache-rereads",
    "low-occupancy",
    "bandwidth-bound",
)

_LOW_OCCUPANCY_PCT = 34
# Reading each byte once gives 1. Two halves of L2 and the edges of tiles raise that a little.
_REREADS = 2.2
_HOST_BYTES = 64 << 10
_HOST_BYTES_PER_S = 2e9
# Scattered accesses to the host's memory may be as slow as this, and a stream as fast as this.
_SLOWEST_LINK_BYTES_PER_S, _FASTEST_LINK_BYTES_PER_S = 5e8, 5e10


def find(run: Run) -> Iterator[Finding]:
    if not run.timed:
        yield from host_pointers(run)
        return
    every = list(kernels(run))
    times_ns = [*(kernel.total_ns or 0 for kernel in every), *run.claimed_ns.values()]
    worth_ns = WORTH_SHARE * sum(times_ns)

    def is_worthwhile(one: Finding) -> bool:
        if one.saving is None:
            return True
        return one.saving.value >= worth_ns and (run.share(one) or 0) >= WORTH_SHARE / 10

    rules = (_host_memory, _few_blocks, _rereads, _low_occupancy, _low_achieved, _bandwidth)
    for kernel in every:
        found = filter(None, (rule(kernel) for rule in rules))
        if one := next(filter(is_worthwhile, found), None):
            share = one.saving.value / kernel.total_ns if one.saving and kernel.total_ns else 0
            yield replace(one, edits=(Edit("work", kernel.name, share=share),) * bool(share))


def _host_memory(kernel: Kernel) -> Finding | None:
    row = kernel.counted
    host, dram, mean_ns = row["host_bytes"] or 0, row["dram_bytes"], row["mean_ns"]
    host_per_s = host / mean_ns * 1e9 if mean_ns else None
    much = dram is not None and host >= dram / 4
    fast = (host_per_s or 0) >= _HOST_BYTES_PER_S
    if host < _HOST_BYTES or not (fast or (much and not kernel.computes)):
        return None
    # The part of its time that the same traffic would take in the GPU's own memory.
    roof = row["roof_bytes_per_s"] or 1e12
    needed = (host + (dram or 0)) / roof * 1e9 / mean_ns if mean_ns else 0
    low, likely, high = (max(1 - needed * slack, 0) for slack in (4, 2, 1))
    if host_per_s is not None:
        # A little traffic cannot be what takes a long kernel its time.
        low = min(low, host_per_s / _FASTEST_LINK_BYTES_PER_S)
        likely = min(likely, host_per_s / _HOST_BYTES_PER_S)
        high = min(high, host_per_s / _SLOWEST_LINK_BYTES_PER_S)
    spare = max(1 - (row["compute_share"] or 0), 0)
    pace = f", and takes {duration(mean_ns)}: {rate(host_per_s)}" if mean_ns else ""
    own = f" Only {size(dram)} goes through DRAM." if dram is not None and dram < host else ""
    return kernel.finding(
        "kernel-reads-host-memory",
        f"Each launch moves {size(host)} to or from the host's memory{pace}.{own}",
        HOST_FIX,
        Saving("ns", min(likely, spare), min(low, spare) / 2, min(high, spare)),
    )


def _occupancy(shape: Row) -> str:
    achieved = shape["achieved_occupancy_pct"]
    measured = "" if achieved is None else f", and {achieved:.3g}% achieved"
    return f"Occupancy is {shape['occupancy_pct']:.3g}% in theory{measured}"


def _few_blocks(kernel: Kernel) -> Finding | None:
    exposed, abreast = kernel.concurrency.exposed, kernel.concurrency.abreast
    small = [
        (kernel.part_of(shape) * exposed, shape)
        for shape in kernel.shapes
        if fill(shape) * abreast < SMALL_FILL
    ]
    if not small or kernel.is_near_a_roof:
        return None
    low = likely = high = 0.0
    for part, shape in small:
        low += part * max(1 - shape["blocks"] * abreast / shape["sm_count"], 0) / 2
        likely += part * (1 - math.sqrt(fill(shape) * abreast))
        high += part * (1 - fill(shape) * abreast)
    shape = max(small, key=lambda pair: pair[0])[1]
    blocks, threads, sms = shape["blocks"], shape["threads"], shape["sm_count"]
    grid = counted(blocks, "block") + (f" of {counted(threads, 'thread')}" if threads else "")
    grid += f" on {sms:,} SMs"
    if shape["waves"] is not None and shape["occupancy_pct"] is not None:
        waves = f"{shape['waves']:.2f}" if shape["waves"] >= 0.01 else f"{shape['waves']:.1g}"
        grid += f": {waves} waves. {_occupancy(shape)}"
    return kernel.finding(
        "too-few-blocks",
        f"It launches {grid}.",
        f"Spread the work over at least {sms * (shape['blocks_per_sm'] or 1):,} blocks: give each "
        "thread less, make the inner loops parallel too"
        + (" with `collapse`." if is_offloaded(kernel.name) else ", or use a larger batch."),
        Saving("ns", likely, low, high),
    )


def _rereads(kernel: Kernel) -> Finding | None:
    row, share = kernel.counted, kernel.bandwidth_share
    l2, dram = row["l2_read_bytes"], row["dram_read_bytes"]
    if not (l2 and dram) or l2 < _REREADS * dram or kernel.computes or kernel.keeps_tiles:
        return None
    # What L2 still held from an earlier launch is read once, and never from DRAM.
    if l2 - dram < kernel.kept_bytes:
        return None
    # With next to no traffic to DRAM, rereads matter only if they are faster than DRAM could be.
    if share is not None and share < 0.05 and share * l2 / (row["dram_bytes"] or dram) < 1:
        return None
    reached = "" if share is None else f" It reaches {percent(row['bandwidth_share'])} of the roof."
    return kernel.finding(
        "cache-rereads",
        f"Each launch reads {size(l2)} from L2 for {size(dram)} from DRAM, {number(l2 / dram)} "
        f"times as much: it fetches the same data again, or uses little of each line.{reached}",
        "Let each block reuse what it loads: give it a square tile (16 × 16 threads, not one row), "
        "stage the tile in shared memory, and have adjacent threads read adjacent addresses.",
        Saving.of_time(0, min(1 - dram / l2, 1 - (share or 0) / STREAM_SHARE)),
    )


_MORE_ROOM = {
    "registers": "Use fewer registers: add __launch_bounds__, try --maxrregcount, or split it.",
    "shared_memory": "Use less shared memory in each block, or more threads with the same amount.",
    "blocks": "Use larger blocks, of 128 threads or more.",
    "warps": "Use a block size that divides the threads of an SM, such as 256.",
    "barriers": "Use fewer named barriers, or larger blocks.",
}


def _low_occupancy(kernel: Kernel) -> Finding | None:
    def is_low(shape: Row) -> bool:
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


def _low_achieved(kernel: Kernel) -> Finding | None:
    """Its blocks fit and are many, or nothing is known of them, and yet few warps run."""
    achieved = kernel.counted["achieved_occupancy_pct"]
    if achieved is None or achieved >= _LOW_OCCUPANCY_PCT / 2:
        return None
    roomy = [
        shape
        for shape in kernel.shapes
        if (shape["occupancy_pct"] or 100) >= 3 * achieved and (shape["waves"] or fill(shape)) >= 1
    ]
    if not roomy or kernel.is_near_a_roof or kernel.is_tiled:
        return None
    shape = max(roomy, key=kernel.part_of)
    fix = (
        "Blocks or warps end unevenly, or too soon to keep an SM full. Share the work out evenly, "
        "and launch no threads that have none."
    )
    message = f"It achieves an occupancy of {achieved:.3g}%"
    if shape["waves"] is None:
        fix = "Launch more blocks, or use fewer registers and less shared memory in each."
        message += ". The trace does not show what limits that"
    else:
        message += f", though {number(shape['waves'])} waves of blocks would allow more"
    return kernel.finding(
        "low-occupancy",
        f"{message}.",
        fix,
        Saving.of_time(0, sum(map(kernel.part_of, roomy)) * (1 - achieved / 50)),
        "info" if kernel.bandwidth_share is None else None,
    )


def _bandwidth(kernel: Kernel) -> Finding | None:
    row, share = kernel.counted, kernel.bandwidth_share
    if share is None or share < NEAR_ROOF_SHARE or row["bound"] == "compute":
        return None
    if kernel.computes and (row["sm_throughput_pct"] or 0) > 100 * share:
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
        Saving.of_time(0, 1 - min(share / STREAM_SHARE, 1) / 2),
        # This is how a well-made kernel ends up.
        "info",
    )
