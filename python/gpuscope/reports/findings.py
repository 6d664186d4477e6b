"""A section on what to fix."""

from contextlib import suppress
from typing import Any

import polars as pl

from gpuscope import MissingDataError, Trace
from gpuscope.reports import text
from gpuscope.reports.section import Section
from gpuscope.reports.time import is_distorted

NOTHING = "No rule found anything worth fixing."

_MOST_EVENTS = 1_000_000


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


def _unchecked(trace: Trace, nothing_found: bool) -> str | None:
    """What the rules could not look at, where that matters."""
    if is_distorted(trace):
        return "The rules on time and energy were left out, since --accesses distorts timings."
    times, counted = trace.gpu_time(), trace.counters.select("launch").head(1).collect().height
    if times["compute_ns"].sum() > times["span_ns"].sum() / 2 and not counted:
        return "Kernels take most of the time. To see what limits each, record with --counters."
    if nothing_found and times["idle_ns"].sum() > times["span_ns"].sum() / 2:
        return (
            "The GPU was mostly idle, but the rules leave out start-up and lone pauses. "
            "`gpuscope kernels --section idle` shows the causes."
        )
    return None


def ranked(trace: Trace, top: int, *, roofs: str | None = None, quick: bool = False) -> Section:
    frame = trace.findings(roofs=roofs, quick=quick)
    savings = pl.Series("saving", map(saving, frame.iter_rows(named=True)), pl.String)
    columns = {"severity": "severity", "rule": "rule", "saving": "estimated saving"}
    columns |= {"saving_share": "share", "subject": "subject"}
    if quick:
        notes = ["This trace is large, so only the quick rules ran. `gpuscope check` runs all."]
    else:
        unchecked = _unchecked(trace, frame.is_empty())
        notes = [NOTHING] * frame.is_empty() + ([unchecked] if unchecked else [])
    prose = {"message": "evidence", "fix": "fix"}
    frame = frame.with_columns(savings)
    return Section("findings", "Findings", frame, columns, top, tuple(notes), prose=prose)
