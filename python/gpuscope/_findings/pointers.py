"""Finds kernels that use the host's memory from their recorded accesses, with no timings."""

from collections.abc import Iterator

import polars as pl

from gpuscope._common.units import rate, size
from gpuscope._findings.finding import Finding, Saving
from gpuscope._findings.kernel_facts import waits_for_ranks
from gpuscope._findings.run import FEWEST_REPEATS, Run

HOST_FIX = (
    "It was given pointers to pinned or managed host memory. Copy the data to the GPU once, and "
    "pass the device's pointers."
)
# Flags and small results in the host's memory are usual, and cheap.
_SMALLEST_BYTES = 1 << 20


def host_pointers(run: Run) -> Iterator[Finding]:
    if run.quick:
        return
    spans = run.trace.accesses.filter(pl.col("device").is_null())
    # A sampled launch has both exact spans and whole objects.
    sums = spans.group_by("rank", "time_ns", "exact").agg(
        pl.col("size_bytes").cast(pl.Float64).sum()
    )
    large = sums.group_by("rank", "time_ns").agg(pl.max("size_bytes"))
    touched = large.filter(pl.col("size_bytes") >= _SMALLEST_BYTES).collect(engine="streaming")
    if touched.is_empty():
        return
    kernels = run.trace.operations.filter(kind="kernel").drop_nulls(["name", "device"])
    launches = kernels.select("rank", "time_ns", "name").join(touched.lazy(), ["rank", "time_ns"])
    names = (
        launches.group_by("name").agg(pl.len(), pl.sum("size_bytes")).collect(engine="streaming")
    )
    names = names.filter(pl.col("len") >= FEWEST_REPEATS)
    for name, count, size_bytes in names.sort("size_bytes", "name", descending=True).iter_rows():
        if waits_for_ranks(name):
            continue
        link_ns = size_bytes / run.link_bytes_per_s * 1e9
        yield Finding(
            "kernel-reads-host-memory",
            "kernel",
            name,
            f"{count:,} launches each had {size(size_bytes / count)} of the host's memory to work "
            f"on. The GPU reaches that at about {rate(run.link_bytes_per_s)}.",
            HOST_FIX,
            # It may use only a little of what it is given, or fetch each byte several times.
            Saving("ns", link_ns, 0, 3 * link_ns),
            "warning",
        )
