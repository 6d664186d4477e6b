"""Rules on the time in which a GPU waits for its host."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import polars as pl

from gpuscope._common.units import duration, percent
from gpuscope._findings.finding import Finding, Saving
from gpuscope._findings.run import (
    FEWEST_REPEATS,
    STALLED_SHARE,
    WORTH_SHARE,
    Run,
    graded,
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

Lost = Callable[[float], str]
"""Words for an amount of idle time."""


def find(run: Run) -> Iterator[Finding]:
    if run.quick or not run.timed:
        return
    if total(run.gpu_time, "idle_ns") <= WORTH_SHARE * total(run.gpu_time, "span_ns"):
        return
    trace, times = run.loop.trace, run.loop.gpu_time
    causes, span_ns = trace.idle_causes(), total(times, "span_ns")
    part = "the run" if run.loop is run else "the job's loop"

    def lost(idle_ns: float) -> str:
        return f"{duration(idle_ns)}, {percent(idle_ns / span_ns)} of {part}"

    if span_ns > 0:
        found = (*_syncs(trace, causes, lost), *_launches(trace, lost))
        for finding in (*found, *_host(trace, causes, total(times, "busy_ns"), lost)):
            # A short recording is mostly start-up, but a long run is mostly its loop.
            yield from graded(finding, run.loop.share(finding), STALLED_SHARE)


def _inside(trace: "Trace", rank: int, time_ns: int, thread: int | None = None) -> str:
    """The innermost named range and the outermost operator that were open, as a phrase."""
    now = trace.select(start_ns=time_ns, end_ns=time_ns + 1, rank=rank).ranges
    now = now if thread is None else now.filter(thread=thread)
    ranges = now.sort("start_ns", pl.col("end_ns").neg()).select("name", "kind").collect()
    operators = ranges.filter(kind="operator")["name"].head(1)
    marked = ranges.filter(pl.col("kind").fill_null("annotation") == "annotation")["name"].tail(1)
    return "".join(f", in {name[:100]}" for name in (*operators, *marked))


def _place_of_wait(trace: "Trace", row: dict[str, Any]) -> str:
    before_ns = row["max_start_ns"]
    near = trace.select(start_ns=before_ns - _LOOK_BACK_NS, end_ns=before_ns + 1, rank=row["rank"])
    calls = near.api_calls.filter(name=row["call"]).top_k(1, by="start_ns")
    for start_ns, end_ns, thread in calls.select("start_ns", "end_ns", "thread").collect().rows():
        return _inside(trace, row["rank"], (start_ns + end_ns) // 2, thread)
    return ""


def _syncs(trace: "Trace", causes: pl.DataFrame, lost: Lost) -> Iterator[Finding]:
    waits = causes.filter(_IS_WAIT, _WAITS_RECUR)
    if waits.is_empty():
        return
    idle_ns, worst = total(waits, "idle_ns"), largest(waits, "idle_ns")
    fix = (
        "Wait only when the host needs a result. In PyTorch, .item(), .cpu(), printing or testing "
        "a tensor, and .to(device) without non_blocking all wait: do them every few steps."
    )
    if "Free" in worst["call"]:
        fix = (
            "Freeing memory waits for the GPU. Allocate before the loop and reuse it, or use "
            "cudaMallocAsync. In PyTorch, do not call empty_cache() in each step."
        )
    yield Finding(
        "needless-syncs",
        "time",
        worst["call"],
        f"The host waited for the GPU {total(waits, 'wait_count'):,.0f} times, and so had nothing "
        f"queued. The GPU then idled for {lost(idle_ns)}. The costliest wait is in "
        f"{worst['call']}{_place_of_wait(trace, worst)}.",
        fix,
        # The program may need some of them.
        Saving("ns", idle_ns, idle_ns / 2, idle_ns),
        rank=worst["rank"],
        device=worst["device"],
        start_ns=worst["max_start_ns"],
        end_ns=worst["max_start_ns"] + worst["max_ns"],
    )


def _launches(trace: "Trace", lost: Lost) -> Iterator[Finding]:
    stretches = trace._handle.frame("launch_bound")
    count, busy_ns, idle_ns = (total(stretches, key) for key in ("count", "busy_ns", "idle_ns"))
    saved_ns = idle_ns - count * _GRAPH_GAP_NS
    if saved_ns <= idle_ns / 4:
        return
    worst = largest(stretches, "idle_ns")
    place = _inside(trace, worst["rank"], (worst["start_ns"] + worst["end_ns"]) // 2)
    yield Finding(
        "launch-bound",
        "time",
        "stretches of short kernels",
        f"{count:,.0f} kernels and copies ran for {duration(busy_ns / count)} each, with "
        f"{duration(idle_ns / count)} between them while the host launched the next. The gaps add "
        f"up to {lost(idle_ns)}. The worst stretch lasts "
        f"{duration(worst['end_ns'] - worst['start_ns'])}{place}.",
        "Launch fewer, larger kernels: use a larger batch, fuse them (torch.compile, a fused "
        "optimizer), or capture the loop in a CUDA graph.",
        # Recording makes each launch slower, so some of each gap is not the job's.
        Saving("ns", saved_ns, saved_ns / 2, idle_ns),
        rank=worst["rank"],
        device=worst["device"],
        start_ns=worst["start_ns"],
        end_ns=worst["end_ns"],
    )


def _host(trace: "Trace", causes: pl.DataFrame, busy_ns: float, lost: Lost) -> Iterator[Finding]:
    # One long wait can be charged for many pauses, which are better blamed on the host.
    pauses = _IS_WAIT & ~_WAITS_RECUR & (pl.col("idle_ns") >= pl.col("gap_count") * _PAUSE_NS)
    gaps = causes.filter(
        pl.col("gap_count") >= FEWEST_REPEATS, pauses | (pl.col("cause") == "host")
    )
    if gaps.is_empty():
        return
    idle_ns, worst = total(gaps, "idle_ns"), largest(gaps, "max_ns")
    # The longest pause may be a single event, such as a checkpoint.
    repeated_ns = idle_ns - total(gaps, "max_ns")
    # Work that is only moved hides behind the GPU's own at most. Two workers would halve it.
    hidden_ns = min(repeated_ns, busy_ns)
    start_ns, longest_ns = worst["max_start_ns"], worst["max_ns"]
    yield Finding(
        "waiting-on-host",
        "time",
        "work on the host",
        f"In {total(gaps, 'gap_count'):,.0f} pauses the host was busy with something else, and the "
        f"GPU idled for {lost(idle_ns)}. The longest is {duration(longest_ns)}"
        f"{_inside(trace, worst['rank'], start_ns + longest_ns // 2)}.",
        "Do that work while the GPU runs: load and prepare data in other processes (num_workers, "
        "prefetching), and log or save in the background. A CPU profiler shows what it is.",
        Saving("ns", max(hidden_ns, repeated_ns / 2), hidden_ns / 2, idle_ns),
        rank=worst["rank"],
        device=worst["device"],
        start_ns=start_ns,
        end_ns=start_ns + longest_ns,
    )
