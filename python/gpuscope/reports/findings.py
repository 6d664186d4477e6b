"""A section on what to fix."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import polars as pl

from gpuscope import MissingDataError, Trace
from gpuscope.reports import text
from gpuscope.reports.section import Section
from gpuscope.reports.time import is_distorted

NOTHING = "No rule found anything worth fixing."

_MOST_EVENTS = 1_000_000
_LEFT_OUT = "the rules leave out start-up and lone pauses"


def saving(row: dict[str, Any], *, interval: bool = True) -> str:
    """A finding's estimated saving, in whichever unit it has."""
    for unit in ("bytes", "ns", "j"):
        if row[f"saving_{unit}"] is not None:
            likely, low, high = (
                text.cell(f"saving_{unit}", row[f"saving_{end}{unit}"])
                for end in ("", "low_", "high_")
            )
            return f"{likely} ({low} to {high})" if interval and low != high else likely
    return text.UNKNOWN


def is_large(trace: Trace) -> bool:
    """Whether the rules' own passes would make a report noticeably slower."""
    events = int(trace.kernel_summary()["count"].sum())
    with suppress(MissingDataError):
        events += int(trace.memory_summary()["allocations"].sum())
    return events > _MOST_EVENTS


def _unchecked(trace: Trace, found: pl.DataFrame) -> Iterator[str]:
    """What the rules could not look at or do not explain, where that matters."""
    if is_distorted(trace):
        yield "The rules on time and energy were left out, since --accesses distorts timings."
        return
    times = trace.gpu_time()
    if times.is_empty():
        if found.is_empty():
            yield "There is no timeline of kernels here, so the rules on waiting could not run."
        return

    def is_most(column: str) -> bool:
        part, whole = times.select(pl.col(column, "span_ns").cast(pl.Float64).sum()).row(0)
        return bool(part > whole / 2)

    if is_most("compute_ns"):
        if trace.devices.select(pl.max("sm_count")).collect().item() is None:
            yield "The trace does not describe its GPU, so launch shapes were not checked."
        if trace.roofline().is_empty():
            yield "Kernels take most of the time. To see what limits each, record with --counters."
    elif "time" in found["topic"]:
        return
    elif is_most("copy_ns"):
        yield "Copies take most of the time. `gpuscope kernels --section copies` lists them."
    elif is_most("idle_ns"):
        cause = trace.idle_causes().group_by("cause").agg(pl.sum("idle_ns"))
        unknown = cause.top_k(1, by=["idle_ns", "cause"])["cause"][0] == "unknown"
        why = "the trace does not show why" if unknown else _LEFT_OUT
        yield f"The GPU was mostly idle, but {why}. `gpuscope kernels --section idle` has more."


def ranked(trace: Trace, top: int, *, roofs: str | None = None, quick: bool = False) -> Section:
    frame = trace.findings(roofs=roofs, quick=quick)
    savings = pl.Series("saving", map(saving, frame.iter_rows(named=True)), pl.String)
    columns = {"severity": "severity", "rule": "rule", "saving": "estimated saving"}
    columns |= {"saving_share": "share", "subject": "subject"}
    if quick:
        notes = ["This trace is large, so only the quick rules ran. `gpuscope check` runs all."]
    else:
        notes = [NOTHING] * frame.is_empty() + [*_unchecked(trace, frame)]
    prose = {"message": "evidence", "fix": "fix"}
    frame = frame.with_columns(savings)
    return Section("findings", "Findings", frame, columns, top, tuple(notes), prose=prose)
