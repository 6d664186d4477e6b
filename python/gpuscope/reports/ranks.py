"""Sections on how the ranks of a job differ."""

import polars as pl

from gpuscope import MissingDataError, Trace
from gpuscope.reports import text
from gpuscope.reports.section import Section

# A rank is a straggler only if it is last this many times as often as chance would have it.
_UNFAIR = 1.5
_NAMED = 3


def summary(trace: Trace) -> Section:
    """The ranks, outliers first."""
    order = [pl.col("outlier").is_not_null(), "late_ns"]
    frame = trace.rank_summary().sort(order, descending=True, nulls_last=True, maintain_order=True)
    columns = {"rank": "rank", "compute_ns": "compute", "comm_ns": "comm", "wait_ns": "waiting"}
    columns |= {"transfer_ns": "transfer", "late_ns": "late by", "clock_offset_ns": "clock (est.)"}
    columns |= {"peak_allocated_bytes": "peak memory", "energy_j": "energy"}
    try:
        notes = (*_verdict(trace.stragglers(), frame), *_guessed_ranks(trace))
    except MissingDataError as error:
        notes = (str(error),)
    return Section("ranks", "Ranks", frame, columns | {"outlier": "outlier in"}, notes=notes)


def stragglers(trace: Trace) -> Section:
    frame = trace.stragglers().sort("late_ns", descending=True, maintain_order=True)
    columns = {"step": "step", "start_ns": "at", "late_rank": "late rank", "late_ns": "late by"}
    columns |= {"mean_wait_ns": "mean wait", "name": "latest at"}
    title = "Steps that waited longest"
    return Section(
        "stragglers", title, frame, columns, notes=_guessed_ranks(trace), origin_ns=trace.origin_ns
    )


def _guessed_ranks(trace: Trace) -> tuple[str, ...]:
    """The files of the latest ranks, where their numbers are a guess."""
    late = trace.stragglers().group_by("late_rank").agg(pl.sum("late_ns"))
    ranks = late.filter(pl.col("late_ns") > 0).top_k(_NAMED, by="late_ns")["late_rank"].to_list()
    guessed = trace.known_diagnostics().filter(pl.col("rank").is_in(ranks), code="rank-assigned")
    return tuple(guessed["message"] + ".")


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
