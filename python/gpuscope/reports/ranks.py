"""Sections on how the ranks of a job differ."""

import polars as pl

from gpuscope import MissingDataError, Trace
from gpuscope.reports import text
from gpuscope.reports.section import Section

# A rank that is last no more often than this many times its turn is not to blame.
_UNFAIR = 1.5
_NAMED = 3


def overview(trace: Trace) -> list[Section]:
    """The ranks, those that stand out first, and the steps that waited longest."""
    frame = trace.rank_summary()
    columns = {"rank": "rank", "compute_ns": "compute", "comm_ns": "comm", "wait_ns": "waiting"}
    columns |= {"transfer_ns": "transfer", "late_ns": "late by", "clock_offset_ns": "clock (est.)"}
    columns |= {
        "peak_allocated_bytes": "peak memory",
        "energy_j": "energy",
        "outlier": "outlier in",
    }
    order = [pl.col("outlier").is_not_null(), "late_ns"]
    frame = frame.sort(order, descending=True, nulls_last=True, maintain_order=True)
    try:
        steps = trace.stragglers()
    except MissingDataError as error:
        return [Section("ranks", "Ranks", frame, columns, 8, (str(error),))]

    step_columns = {
        "step": "step",
        "start_ns": "at",
        "late_rank": "late rank",
        "late_ns": "late by",
    }
    step_columns |= {"mean_wait_ns": "mean wait", "name": "latest at"}
    worst = steps.sort("late_ns", descending=True, maintain_order=True)
    origin = trace.origin_ns
    return [
        Section("ranks", "Ranks", frame, columns, 8, _verdict(steps, frame)),
        Section("stragglers", "Steps that waited longest", worst, step_columns, 5, (), origin),
    ]


def _verdict(steps: pl.DataFrame, ranks: pl.DataFrame) -> tuple[str, ...]:
    turn = steps.height / ranks["wait_ns"].count()
    late = steps.group_by("late_rank").agg(pl.len(), pl.sum("late_ns"))
    blamed = late.filter(pl.col("len") > turn * _UNFAIR).sort(
        "late_ns", "late_rank", descending=True
    )
    if blamed.is_empty():
        return ("No rank is the straggler: they take turns to be last.",)
    named = [
        f"Rank {rank} is the straggler in {count:,} of {steps.height:,} steps, "
        f"behind the median rank by {text.duration(late_ns)} in all."
        for rank, count, late_ns in blamed.head(_NAMED).iter_rows()
    ]
    return (*named, f"To see why, run `gpuscope report --rank {blamed['late_rank'][0]}` on it.")
