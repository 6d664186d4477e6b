"""Rules on copies between the host and the GPU."""

from collections.abc import Iterator

import polars as pl

from gpuscope._common.units import duration, number, rate, size
from gpuscope._findings.finding import Finding, Saving
from gpuscope._findings.kernel_facts import is_offloaded
from gpuscope._findings.run import (
    FEWEST_REPEATS,
    WARNING_SHARE,
    Run,
    largest,
    total,
)

RULES = ("copies-around-every-launch", "pageable-copies")

# Copies go both ways if each direction has this share of their time.
_BOTH_WAYS = 0.05
# Smaller copies are results that the host waits for, which is the business of another rule.
_SMALLEST_BYTES = 1024
_COPY_LATENCY_NS = 2000
# A rate measured on copies of this mean size or more is the link's own.
_LONG_COPY_BYTES = 1 << 20
_DIRECTIONS = {"h2d": "to the GPU", "d2h": "to the host"}


def find(run: Run) -> Iterator[Finding]:
    if not run.timed:
        return
    yield from run.worthwhile(_around_launches(run))
    repeated = run.worthwhile(_pageable(run, steady=True))
    yield from repeated or run.worthwhile(_pageable(run, steady=False), WARNING_SHARE)


def _around_launches(run: Run) -> Iterator[Finding]:
    launches = dict(run.trace.kernel_summary().select("name", "count").iter_rows())
    surrounded = run.frame("surrounded_kernels")
    for (name,), rows in surrounded.group_by("name", maintain_order=True):
        bursts, copies, moved, copy_ns, exposed_ns, kernel_ns = (
            total(rows, column)
            for column in (
                "burst_count",
                "count",
                "size_bytes",
                "total_ns",
                "exposed_ns",
                "kernel_ns",
            )
        )
        usual = bursts >= max(FEWEST_REPEATS * rows.height, launches[name] / 8)
        if not usual or exposed_ns <= kernel_ns / 2 or 0 < moved < _SMALLEST_BYTES * copies:
            continue
        kind = "pageable " if total(rows, "pageable_count") == copies else ""
        each = f"{round(copies / bursts, 1):g} {kind}{'copy' if copies == bursts else 'copies'}"
        times = f", {number(copy_ns / kernel_ns)} times the kernel time" if kernel_ns else ""
        # The data has to come and go once, which pinned memory may make quicker.
        pinned_ns = moved / _pinned_rate(run)[0] * 1e9 if moved else exposed_ns
        once_ns = min(pinned_ns, exposed_ns) * rows.height / bursts
        saved_ns, way = exposed_ns - once_ns, "between the host and the GPU"
        fix = "Keep the data on the GPU: copy it in before the loop, and out after it."
        if is_offloaded(name):
            fix += " In OpenMP, use `target enter data`; in OpenACC, a `data` region."
        if not _BOTH_WAYS <= (up := total(rows, "upload_ns") / copy_ns) <= 1 - _BOTH_WAYS:
            # Each may be of new data, which kernels can only hide.
            saved_ns = min(saved_ns, kernel_ns)
            way = "mostly " * (0 < up < 1) + _DIRECTIONS["h2d" if up > 0.5 else "d2h"]
            fix += " If it is new each time, copy it on a second stream while the kernel runs."
        example, steady = largest(rows, "exposed_ns"), total(rows, "steady_count") / bursts
        yield Finding(
            "copies-around-every-launch",
            "time",
            name,
            f"Each of {bursts:,.0f} launches comes with {each} {way}. "
            f"They move {size(moved or None)} and take {duration(copy_ns)}{times}.",
            fix,
            Saving("ns", steady * saved_ns, steady * saved_ns / 2, steady * exposed_ns),
            rank=example["rank"],
            start_ns=example["start_ns"],
            end_ns=example["end_ns"],
        )


def _pinned_rate(run: Run) -> tuple[float, bool]:
    """The rate of pinned copies, and whether it was measured in this run."""
    long = pl.col("size_bytes") >= pl.col("count") * _LONG_COPY_BYTES
    pinned = run.frame("host_copies").filter(~pl.col("pageable"), long, pl.col("total_ns") > 0)
    if pinned.height:
        return total(pinned, "size_bytes") / total(pinned, "total_ns") * 1e9, True
    return run.link_bytes_per_s, False


def _pageable(run: Run, steady: bool) -> Iterator[Finding]:
    sized = pl.col("size_bytes") > 0, pl.col("total_ns") > 0
    slow = run.frame("host_copies").filter("pageable", *sized, steady=steady)
    if slow.is_empty():
        return
    count, moved, copy_ns, exposed_ns = (
        total(slow, column) for column in ("count", "size_bytes", "total_ns", "exposed_ns")
    )
    pinned, measured = _pinned_rate(run)

    def saved(bytes_per_s: float) -> float:
        pinned_ns = count * _COPY_LATENCY_NS + moved / bytes_per_s * 1e9
        return exposed_ns * max(1 - pinned_ns / copy_ns, 0)

    # At best, what is left of them is hidden behind kernels.
    most_ns = min(saved(pinned) + total(run.gpu_time, "compute_ns"), exposed_ns)
    example = largest(slow, "exposed_ns")
    ways = " and ".join(way for kind, way in _DIRECTIONS.items() if kind in slow["kind"])
    yield Finding(
        "pageable-copies",
        "time",
        f"copies {ways}" + ("" if steady else ", outside the steps"),
        f"{count:,.0f} {'copy' if count == 1 else 'copies'} of pageable memory moved {size(moved)} "
        f"in {duration(copy_ns)}, at {rate(moved / copy_ns * 1e9)}. Pinned copies "
        + (f"reach {rate(pinned)} here." if measured else f"usually reach about {rate(pinned)}."),
        "Use pin_memory=True and .to(device, non_blocking=True), which also lets copies overlap "
        "work."
        if run.is_pytorch
        else "Pin the host's buffers, with cudaMallocHost or cudaHostRegister.",
        Saving("ns", saved(pinned), saved(pinned * (0.8 if measured else 0.5)), most_ns),
        None if steady else "info",
        scope="steps" if steady else "startup",
        rank=example["rank"],
        start_ns=example["start_ns"],
        end_ns=example["end_ns"],
    )
