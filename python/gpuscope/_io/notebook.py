"""The summary that a notebook shows for a trace."""

import html
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

import polars as pl

from gpuscope._common import units
from gpuscope._common.progress import watch_progress
from gpuscope._common.sanitize import printable
from gpuscope.errors import MissingDataError

if TYPE_CHECKING:
    from gpuscope._trace import Trace

_PATIENCE_S = 1.5
_MOST_WARNINGS = 5
_LONGEST = 300


class _TooSlow(Exception):
    """Showing a value must not start minutes of work."""


def summary(trace: "Trace", title: str) -> str:
    """An HTML table of what the trace is, and of as many figures as can be had at once."""
    deadline = time.monotonic() + _PATIENCE_S

    def watch(*_: int) -> None:
        if time.monotonic() >= deadline:
            raise _TooSlow

    rows = list(_facts(trace))
    try:
        with watch_progress(watch):
            for figures in (_time, _memory, _energy, _tables):
                watch()
                with suppress(MissingDataError):
                    rows += figures(trace)
    except _TooSlow:
        methods = "gpu_time(), memory_summary(), energy_summary() and row_counts()"
        rows.append(("More", f"The trace is large: {methods} give the rest."))
    warnings = trace.known_diagnostics().filter(pl.col("severity") != "info")["message"]
    messages = warnings.unique(maintain_order=True).to_list()
    if len(messages) > _MOST_WARNINGS:
        messages[_MOST_WARNINGS:] = [f"{len(messages) - _MOST_WARNINGS:,} more: see diagnostics"]
    rows += [("Warning", message) for message in messages]

    left = 'style="text-align: left"'
    body = "".join(f"<tr><th {left}>{key}</th><td {left}>{_text(v)}</td></tr>" for key, v in rows)
    # These classes keep MathJax from reading the text between dollar signs as a formula.
    return (
        '<div class="tex2jax_ignore mathjax_ignore">'
        f"<b>gpuscope trace of {_text(title)}</b><table>{body}</table></div>"
    )


def _text(words: str) -> str:
    return html.escape(printable(words if len(words) <= _LONGEST else f"{words[:_LONGEST]}…"))


def _facts(trace: "Trace") -> Iterator[tuple[str, str]]:
    if trace.span_ns:
        yield "Length", units.duration(trace.span_ns[1] - trace.span_ns[0])
    yield "Ranks", f"{len(trace.ranks):,}"
    if models := sorted(set(trace.devices.select("name").collect()["name"].drop_nulls())):
        yield "GPU", ", ".join(models)


def _time(trace: "Trace") -> Iterator[tuple[str, str]]:
    phases = trace.step_summary().group_by("phase", maintain_order=True)
    steps = phases.agg(pl.max("count"), pl.mean("mean_ns", "gpu_ns")).rows()
    for phase, count, mean_ns, gpu_ns in steps:
        busy = f", {units.percent(gpu_ns / mean_ns)} busy" if gpu_ns and mean_ns else ""
        yield (
            f"{phase or ''} steps".strip().capitalize(),
            f"{count:,} of {units.duration(mean_ns)}{busy}",
        )
    known_ns = (pl.col("span_ns") - pl.col("unknown_ns").fill_null(0)).mean()
    span_ns, busy_ns = trace.gpu_time().select(known_ns, pl.mean("busy_ns")).row(0)
    if span_ns and not steps:
        yield "Time", f"{units.percent(busy_ns / span_ns)} busy over {units.duration(span_ns)}"


def _memory(trace: "Trace") -> Iterator[tuple[str, str]]:
    levels = trace.memory_summary()
    peak = f"{units.size(levels.select(pl.max('peak_allocated_bytes')).item())} at the peak"
    yield "Memory", peak + ". It ran out: see explain_oom()" * bool(levels["failures"].sum())


def _energy(trace: "Trace") -> Iterator[tuple[str, str]]:
    if totals_j := trace.energy_summary()["total_j"].drop_nulls().to_list():
        yield "Energy", units.energy(sum(totals_j))


def _tables(trace: "Trace") -> Iterator[tuple[str, str]]:
    counts = (f"{name} {count:,}" for name, count in trace.row_counts().items() if count)
    yield "Rows", " · ".join(counts) or "none"
