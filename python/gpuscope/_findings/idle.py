"""Rules on the time in which a GPU waits for its host."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import polars as pl

from gpuscope._common.sites import short_site
from gpuscope._common.units import duration
from gpuscope._findings import host
from gpuscope._findings.finding import Edit, Finding, Saving
from gpuscope._findings.run import (
    FEWEST_REPEATS,
    STALLED_SHARE,
    WORTH_SHARE,
    Row,
    Run,
    largest,
    total,
)

if TYPE_CHECKING:
    from gpuscope._trace import Trace

RULES = ("needless-syncs", "launch-bound", "waiting-on-host")

# The gap that is left between two kernels of a CUDA graph.
_GRAPH_GAP_NS = 1500
_LOOK_BACK_NS = 10**10
_PAUSE_NS = 500_000
_IS_WAIT = pl.col("call").is_not_null()
_WAITS_RECUR = pl.sum("wait_count").over("rank", "device") >= FEWEST_REPEATS


def find(run: Run) -> Iterator[Finding]:
    if not run.timed or total(run.gpu_time, "idle_ns") <= WORTH_SHARE * run.span_ns:
        return

    # With no kernel, the job has only loaded its data.
    if run.trace.kernel_summary().is_empty():
        return
    stalls = host.stalls(run)
    lines, named_ns = ([], 0) if stalls is None else host.find(run, stalls)
    # Pauses may have no stack, or be spread over too many lines to name.
    rest = [one for one in _host(run, stalls) if one.saving and one.saving.high > 2 * named_ns]
    yield from run.worthwhile([*_syncs(run, stalls), *_launches(run), *lines, *rest], STALLED_SHARE)


def _inside(
    trace: "Trace", rank: int, start_ns: int, end_ns: int, thread: int | None = None
) -> str:
    """The outermost operator and the innermost named range that hold a span, as a phrase."""
    slack_ns = (end_ns - start_ns) // 10
    first_ns, last_ns = start_ns + slack_ns, end_ns - slack_ns
    held = trace.select(start_ns=first_ns, end_ns=first_ns + 1, rank=rank).ranges
    long = pl.col("end_ns") - pl.col("start_ns") >= end_ns - start_ns - slack_ns
    held = held.filter(pl.col("end_ns") >= last_ns, long)
    held = held if thread is None else held.filter(thread=thread)
    ranges = held.sort("start_ns", pl.col("end_ns").neg()).select("name", "kind").collect()
    operators = ranges.filter(kind="operator")["name"].head(1)
    marked = ranges.filter(pl.col("kind").fill_null("annotation") == "annotation")["name"].tail(1)
    return "".join(f", in {name[:100]}" for name in (*operators, *marked))


def _place_of_wait(trace: "Trace", row: Row) -> str:
    before_ns = row["max_start_ns"]
    near = trace.select(start_ns=before_ns - _LOOK_BACK_NS, end_ns=before_ns + 1, rank=row["rank"])
    calls = near.api_calls.filter(name=row["call"]).top_k(1, by="start_ns")
    for start_ns, end_ns, thread in calls.select("start_ns", "end_ns", "thread").collect().rows():
        return _inside(trace, row["rank"], start_ns, end_ns, thread)
    return ""


def _syncs(run: Run, stalls: pl.DataFrame | None) -> Iterator[Finding]:
    waits = run.idle_causes.filter(_IS_WAIT, _WAITS_RECUR)
    if waits.is_empty():
        return
    idle_ns, worst = total(waits, "idle_ns"), largest(waits, "idle_ns")
    kind, fix = "gpu_wait", "Wait only when the host needs a result, and queue more work first."
    more = (
        " In PyTorch, .item(), .cpu(), printing or testing a tensor, and .to(device) without "
        "non_blocking all wait: do them every few steps."
    )
    if "Free" in worst["call"]:
        kind, more = "allocator", " In PyTorch, do not call empty_cache() in each step."
        fix = (
            "Freeing memory waits for the GPU. Allocate before the loop and reuse it, or use "
            "cudaMallocAsync."
        )
    sites = () if stalls is None else stalls.filter(kind=kind)["call_site"].drop_nulls()
    site = next(iter(sites), None)
    place = f", at {short_site(site)}" if site else _place_of_wait(run.trace, worst)
    yield Finding(
        "needless-syncs",
        "time",
        site or worst["call"],
        f"The host waited for the GPU {total(waits, 'wait_count'):,.0f} times, and so had nothing "
        f"queued. The GPU then idled for {run.cost_and_share(idle_ns)}. The costliest wait is in "
        f"{worst['call']}{place}.",
        fix + more * run.is_pytorch,
        # The program may need some of them.
        Saving("ns", idle_ns, idle_ns / 2, idle_ns),
        rank=worst["rank"],
        device=worst["device"],
        start_ns=worst["max_start_ns"],
        end_ns=worst["max_start_ns"] + worst["max_ns"],
        edits=(Edit("wait", worst["call"]), *[Edit("pause", "allocator")] * (kind == "allocator")),
    )


def _launches(run: Run) -> Iterator[Finding]:
    windows = run.frame("launch_bound")
    count, busy_ns, idle_ns = (total(windows, key) for key in ("count", "busy_ns", "idle_ns"))
    saved_ns = idle_ns - count * _GRAPH_GAP_NS
    if saved_ns <= idle_ns / 4:
        return
    worst = largest(windows, "idle_ns")
    place = _inside(run.trace, worst["rank"], worst["start_ns"], worst["end_ns"])
    yield Finding(
        "launch-bound",
        "time",
        "short kernels",
        f"{count:,.0f} kernels and copies ran for {duration(busy_ns / count)} each, with "
        f"{duration(idle_ns / count)} between them while the host launched the next. The gaps add "
        f"up to {run.cost_and_share(idle_ns)}. The worst run of them lasts "
        f"{duration(worst['end_ns'] - worst['start_ns'])}{place}.",
        "Launch fewer, larger kernels: use a larger batch, fuse them"
        f"{' (torch.compile, a fused optimizer)' * run.is_pytorch}, or capture the loop in a CUDA "
        "graph.",
        # Recording makes each launch slower, so some of each gap is not the job's.
        Saving("ns", saved_ns, saved_ns / 2, idle_ns),
        rank=worst["rank"],
        device=worst["device"],
        start_ns=worst["start_ns"],
        end_ns=worst["end_ns"],
        edits=(Edit("graph"),),
    )


def _host(run: Run, stalls: pl.DataFrame | None) -> Iterator[Finding]:
    # One long wait can be charged for many pauses, which are better blamed on the host.
    pauses = _IS_WAIT & ~_WAITS_RECUR & (pl.col("idle_ns") >= pl.col("gap_count") * _PAUSE_NS)
    gaps = run.idle_causes.filter(
        pl.col("gap_count") >= FEWEST_REPEATS, pauses | (pl.col("cause") == "host")
    )
    if gaps.is_empty():
        return
    idle_ns, worst = total(gaps, "idle_ns"), largest(gaps, "max_ns")
    # The longest pause may be a single event, such as a checkpoint.
    repeated_ns = idle_ns - total(gaps, "max_ns")
    hidden_ns, saved_ns = host.moved(run, repeated_ns)
    start_ns, longest_ns = worst["max_start_ns"], worst["max_ns"]
    fix = (
        "Do that work while the GPU runs: prepare data ahead on other cores"
        f"{' (num_workers)' * run.is_pytorch}, and log or save in the background. In a trace from "
        "`gpuscope record`, `gpuscope kernels --section stalls` lists the lines."
    )
    if stalls is not None and 2 * total(stalls.drop_nulls("call_site"), "idle_ns") > idle_ns:
        fix = (
            "No one line stands out: `gpuscope kernels --section stalls` lists them. Have the host "
            f"do less for each step{', as with torch.compile' * run.is_pytorch}, or give the GPU "
            "more, as with a larger batch."
        )
    yield Finding(
        "waiting-on-host",
        "time",
        "work on the host",
        f"In {total(gaps, 'gap_count'):,.0f} pauses the host was busy with something else, and the "
        f"GPU idled for {run.cost_and_share(idle_ns)}. The longest is {duration(longest_ns)}"
        f"{_inside(run.trace, worst['rank'], start_ns, start_ns + longest_ns)}.",
        fix,
        Saving("ns", saved_ns, hidden_ns / 2, idle_ns),
        rank=worst["rank"],
        device=worst["device"],
        start_ns=start_ns,
        end_ns=start_ns + longest_ns,
        edits=(Edit("pause", share=saved_ns / (idle_ns or 1)),),
    )
