"""Sections on how the ranks of a job differ, and on how they communicate."""

from contextlib import suppress

import polars as pl

from gpuscope import MissingDataError, Trace
from gpuscope._common.expressions import has_rows
from gpuscope._common.units import spans
from gpuscope.reports.section import Section

_NAMED = 3
_GROUP = {"communicator": "group", "description": "description"}


def _listed(frame: pl.DataFrame, column: str) -> pl.DataFrame:
    """With a column of lists of ranks as text, which CSV can hold."""
    texts = [spans(ranks, most=len(ranks)) for ranks in frame[column].to_list()]
    return frame.with_columns(pl.Series(column, texts, pl.String))


def hang(trace: Trace) -> Section:
    frame = _listed(trace.explain_hang(), "waiting_ranks")
    columns = {"rank": "rank", "cause": "cause", "communicator": "group", "sequence": "collective"}
    notes = (*frame["message"].head(_NAMED),) or (
        "No rank is at fault: nothing here shows a hang.",
    )
    columns["waiting_ranks"] = "waited for by"
    return Section("hang", "Hang", frame, columns, notes=notes)


def summary(trace: Trace) -> Section:
    """The ranks, outliers first."""
    order = [pl.col("outlier").is_not_null(), "late_ns"]
    frame = trace.rank_summary().sort(order, descending=True, nulls_last=True, maintain_order=True)
    columns = {"rank": "rank", "compute_ns": "compute", "comm_ns": "comm", "wait_ns": "waiting"}
    columns |= {"transfer_ns": "transfer", "late_ns": "late by", "clock_offset_ns": "clock (est.)"}
    columns |= {"peak_allocated_bytes": "peak memory", "energy_j": "energy"}
    notes: list[str] = []
    with suppress(MissingDataError):
        notes += trace.explain_hang()["message"].head(_NAMED).to_list()
    try:
        notes += [*trace.explain_waits()["message"]] or ["No rank holds the others up."] * (
            not notes
        )
        notes += _guessed_ranks(trace)
        rough = trace.known_diagnostics().filter(code="groups-unknown")["message"]
        notes += [f"{message.capitalize()}." for message in rough]
    except MissingDataError as error:
        notes = notes or [str(error)]
    if trace.gpu_time().is_empty() and has_rows(trace.communicators):
        # Flight Recorder dumps have no figures to show.
        frame = frame.filter(pl.any_horizontal(pl.exclude("rank").is_not_null()))
    return Section("ranks", "Ranks", frame, columns | {"outlier": "outlier in"}, notes=(*notes,))


def stragglers(trace: Trace) -> Section:
    frame = trace.stragglers().sort(
        "late_ns", "mean_wait_ns", descending=True, nulls_last=True, maintain_order=True
    )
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


def chain(trace: Trace) -> Section:
    columns = {"depth": "link", "rank": "rank", "waiting_ranks": "keeps waiting", **_GROUP}
    frame = _listed(trace.wait_chain(), "waiting_ranks")
    notes = ("No one rank holds the others up.",) * frame.is_empty()
    if frame.height and trace.pipeline_summary().height:
        notes = ("Waits between a pipeline's stages include its bubbles.",)
    return Section("chain", "Chain of waits", frame, columns | {"wait_ns": "for"}, notes=notes)


def communicators(trace: Trace) -> Section:
    frame = trace.communicator_summary().sort("exposed_ns", descending=True, maintain_order=True)
    columns = _GROUP | {"members": "ranks", "kind": "kind", "count": "count", "wait_ns": "waiting"}
    columns |= {"transfer_ns": "transfer", "exposed_ns": "exposed", "bus_bytes_per_s": "bus rate"}
    members = pl.Series(
        [spans(ranks, most=4) for ranks in frame["ranks"].to_list()], dtype=pl.String
    )
    notes = ["Times are summed over a group's ranks. Exposed is what no compute hid."]
    if frame["communicator"].null_count():
        notes.append("Where the trace names no group, kernels of one name are taken as one.")
    frame = _listed(frame.with_columns(members=members), "ranks")
    return Section("communicators", "Groups", frame, columns, notes=(*notes,) * bool(frame.height))


def bandwidth(trace: Trace) -> Section:
    """Groups of one description and size are taken together."""
    rate = pl.col("bus_bytes_per_s")
    frame = (
        trace.communicator_summary(by_size=True)
        .drop_nulls("bus_bytes_per_s")
        .group_by("description", "kind", "from_bytes", rank_count=pl.col("ranks").list.len())
        .agg(
            pl.sum("count"),
            (rate * pl.col("transfer_ns")).sum() / pl.sum("transfer_ns"),
            low_bytes_per_s=rate.min(),
        )
        .sort("description", "rank_count", "kind", "from_bytes")
    )
    columns = {"description": "groups", "rank_count": "ranks", "kind": "kind"}
    columns |= {"from_bytes": "messages from", "count": "count", "bus_bytes_per_s": "bus rate"}
    columns["low_bytes_per_s"] = "slowest group"
    lack = "Bandwidth needs the sizes of messages, and the traces of two members of a group."
    title = "Bus bandwidth by message size"
    return Section("bandwidth", title, frame, columns, notes=(lack,) * frame.is_empty())


def pipeline(trace: Trace) -> Section:
    frame = _listed(trace.pipeline_summary(), "ranks")
    columns = {"stage": "stage", "ranks": "ranks", "compute_ns": "compute", "bubble_ns": "bubbles"}
    note = "A bubble is time in sends and receives with no compute. Times are means over ranks."
    if frame.is_empty():
        note = "The trace has no sends and receives that pair up."
    return Section(
        "pipeline", "Pipeline", frame, columns | {"bubble_share": "share"}, notes=(note,)
    )
