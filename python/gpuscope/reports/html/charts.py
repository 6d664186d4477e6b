"""The figures behind the page's charts."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import polars as pl

from gpuscope import MissingDataError, Trace
from gpuscope.reports import series, text

_MOST_RANKS = 16
_BUCKETS = 8000
_FEWEST_BUCKETS = 1000


def data(trace: Trace) -> dict[str, Any]:
    """For each GPU, its charts. Times are in seconds since the trace began."""
    ranks, notes = trace.ranks, []
    if (job := series.on_job(trace)) is not trace:
        notes.append("The charts keep to the job's own time: the power readings go on for longer.")
        trace = job
    if len(ranks) > _MOST_RANKS:
        notes.append(
            f"The charts show the first {_MOST_RANKS} of {len(ranks):,} ranks: --rank picks others."
        )
        trace = trace.select(rank=ranks[:_MOST_RANKS])
    if trace.span_ns is None:
        return {"gpus": []}
    (first_ns, last_ns), origin_ns = trace.span_ns, trace.origin_ns or 0
    buckets = max(_BUCKETS // len(ranks), _FEWEST_BUCKETS)
    kinds: list[tuple[str, str, dict[str, str], Callable[[], pl.DataFrame]]] = [
        (
            "time",
            "GPU activity",
            series.BUSY,
            lambda: series.busy(trace, buckets, first_ns, last_ns + 1),
        ),
        ("memory", "Memory", series.MEMORY, lambda: trace.memory_timeline(buckets)),
        ("energy", "Power", series.POWER, lambda: trace.power_timeline(buckets)),
    ]
    gpus: dict[tuple[Any, ...], list[object]] = {}
    for kind, title, labels, read in kinds:
        with suppress(MissingDataError):
            for gpu, rows in read().partition_by("rank", "device", as_dict=True).items():
                curves = [
                    {
                        "label": labels[name],
                        "mean": name.startswith("mean"),
                        "values": rows[name]
                        .cast(pl.Float64)
                        .fill_nan(None)
                        .round_sig_figs(4)
                        .to_list(),
                    }
                    for name in series.distinct(rows, labels)
                ]
                times = [(time_ns - origin_ns) / 1e9 for time_ns in rows["time_ns"]]
                chart = {"kind": kind, "title": title, "times": times, "curves": curves}
                gpus.setdefault(gpu, []).append(chart)
    return {
        "span": [(first_ns - origin_ns) / 1e9, (last_ns + 1 - origin_ns) / 1e9],
        "step": (last_ns + 1 - first_ns) / buckets / 1e9,
        "note": " ".join(notes),
        "gpus": [
            {"name": f"rank {rank}, GPU {text.cell('device', device)}", "charts": charts}
            for (rank, device), charts in sorted(gpus.items(), key=lambda item: item[0][0])
        ],
    }
