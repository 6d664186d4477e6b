"""The rule on ranks that keep the others waiting."""

from collections.abc import Iterator

import polars as pl

from gpuscope._common.units import counted, duration
from gpuscope._findings.finding import Finding, Saving
from gpuscope._findings.run import FEWEST_REPEATS, STALLED_SHARE, Run, largest, total

RULES = ("late-rank",)

# Lateness must be this many times the error of the clocks, which is large if ranks are mismatched.
_CLOCK_ERRORS = 2
_NAMED = 3


def find(run: Run) -> Iterator[Finding]:
    if not run.timed or len(run.trace.ranks) < 2 or not total(run.gpu_time, "comm_ns"):
        return
    steps, noun = run.trace.stragglers().filter(~pl.col("warmup")), "step"
    if steps.height <= FEWEST_REPEATS:
        steps, noun = run.frame("stragglers", True).filter(~pl.col("warmup")), "collective"
    # The worst may be a single event, such as a slow start or a checkpoint.
    repeated = steps.filter(pl.col("late_ns") > 0).sort("late_ns", "step", descending=True).slice(1)
    if repeated.height < FEWEST_REPEATS:
        return
    blamed = repeated.group_by("late_rank").agg(pl.len(), pl.sum("late_ns"))
    blamed = blamed.sort("late_ns", "late_rank", descending=[True, False])
    rank, count, its_ns = blamed.row(0)
    waits = run.frame("rank_waits")
    own = waits.row(by_predicate=pl.col("rank") == rank, named=True)
    error_ns = max(own["clock_error_ns"], waits.select(pl.median("clock_error_ns")).item())
    if own["late_ns"] <= _CLOCK_ERRORS * error_ns * own["late_count"]:
        return

    times = run.gpu_time.group_by("rank").agg(
        pl.sum("compute_ns", "idle_ns", "span_ns"),
        exposed_ns=(pl.col("comm_ns") - pl.col("overlap_ns")).sum(),
    )
    times = waits.join(times, "rank", "left").fill_null(0)
    others = times.filter(pl.col("rank") != rank)
    more = (times.filter(rank=rank) - others.median()).row(0, named=True)
    late_ns = total(repeated, "late_ns")
    # A wait costs only the time in which the rank has nothing else to run.
    if count >= FEWEST_REPEATS and its_ns >= late_ns * max(1.5 / waits.height, 0.5):
        cost_ns = min(its_ns, -more["exposed_ns"]) * waits.height
        # If it has more work, the others have to take their share of that.
        saving = Saving("ns", cost_ns, cost_ns / 2, max(cost_ns, own["late_ns"] * waits.height))
        subject, (cause, fix) = f"rank {rank}", _cause(rank, more)
        who = f"Rank {rank} is the latest in {(steps['late_rank'] == rank).sum():,} of "
        who += f"{counted(steps.height, noun)}, and the others wait for it."
    else:
        waited = times.select(ns=pl.min_horizontal("wait_ns", "exposed_ns"))
        cost_ns = min(late_ns * waits.height, total(waited, "ns"))
        saving, subject, cause = Saving.of_time(0, cost_ns), "ranks in turn", ""
        first = ", ".join(map(str, blamed["late_rank"].head(_NAMED)))
        who = f"The ranks wait for each other in turn, and longest for these: {first}."
        fix = (
            "Give every rank as much work in each step: group samples of like length, and collect "
            "garbage on all ranks at once. `gpuscope report` lists the steps that waited longest."
        )
    worst = largest(repeated.filter(late_rank=rank), "late_ns")
    finding = Finding(
        "late-rank",
        "time",
        subject,
        f"{who} That holds up each GPU by as much as {duration(cost_ns / waits.height)}.{cause}",
        fix,
        saving,
        rank=rank,
        start_ns=worst["start_ns"] + own["clock_offset_ns"],
        end_ns=worst["end_ns"] + own["clock_offset_ns"],
    )
    yield from run.worthwhile(finding, STALLED_SHARE)


def _cause(rank: int, more: dict[str, float]) -> tuple[str, str]:
    """The evidence and the fix, from how much more time it has than the median of the others."""
    alone = f"`gpuscope check --rank {rank}` looks at it alone."
    compute_ns, idle_ns = more["compute_ns"], more["idle_ns"]
    if compute_ns > max(idle_ns, 0):
        return (
            f" Its kernels take {duration(compute_ns)} longer than the median rank's.",
            f"See whether it has more work than the others, or a slower or hotter GPU. {alone}",
        )
    if idle_ns > 0:
        return (
            f" Its GPU idles {duration(idle_ns)} longer than the median rank's.",
            f"See what its host does that the others' do not, such as loading or logging. {alone}",
        )
    return "", f"Compare its copies and its idle time with another rank's. {alone}"
