"""The figures behind the page's charts."""

from contextlib import suppress
from typing import Any

import polars as pl

from gpuscope import MissingDataError, Trace
from gpuscope.reports import series

_MOST_RANKS = 16
_BUCKETS, _FEWEST_BUCKETS = 8000, 1000


def data(trace: Trace) -> dict[str, Any] | None:
    """For each GPU, its charts. Times are in seconds since the trace began."""
    ranks, notes = trace.ranks, []
    if (job := series.on_job(trace)) is not trace:
        notes.append("The charts keep to the job's own time: the power readings go on for longer.")
        trace = job
    if len(ranks) > _MOST_RANKS:
        notes.append(f"These are {_MOST_RANKS} of {len(ranks):,} ranks: --rank picks others.")
        trace = trace.select(rank=ranks[:_MOST_RANKS])
    if trace.span_ns is None:
        return None
    (first_ns, last_ns), origin_ns = trace.span_ns, trace.origin_ns or 0
    buckets = max(_BUCKETS // len(ranks), _FEWEST_BUCKETS)
    gpus: dict[str, list[object]] = {}
    for each in (series.BUSY, series.ACTIVITY, series.MEMORY, series.POWER):
        with suppress(MissingDataError):
            rounded = pl.col(*each.labels).cast(pl.Float64).fill_nan(None).round_sig_figs(4)
            for gpu, rows in series.by_gpu(each.read(trace, buckets).with_columns(rounded)).items():
                curves = [
                    {"label": label, "values": list(rows[name])}
                    for name, label in each.distinct(rows).items()
                ]
                times = [(time_ns - origin_ns) / 1e9 for time_ns in rows["time_ns"]]
                chart = {"kind": each.topic, "title": each.title, "times": times, "curves": curves}
                gpus.setdefault(gpu, []).append(chart)
    if not gpus:
        return None
    return {
        "title": "Over time",
        "span": [(first_ns - origin_ns) / 1e9, (last_ns + 1 - origin_ns) / 1e9],
        "step": (last_ns + 1 - first_ns) / buckets / 1e9,
        "note": " ".join(notes),
        "gpus": [{"name": gpu, "charts": charts} for gpu, charts in gpus.items()],
    }
