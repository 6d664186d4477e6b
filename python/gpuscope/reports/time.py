"""Sections on where the time went."""

import polars as pl

from gpuscope import Trace
from gpuscope.reports.section import Section

HOW_TO_RECORD = "To get them, run the job with `gpuscope record -o trace.bin -- COMMAND`."

_TOTALS = {"count": "count", "total_ns": "total", "share": "share"}
_SPREAD = {"median_ns": "median", "max_ns": "max"}


def is_distorted(trace: Trace) -> bool:
    """Whether the way it was recorded changed its times."""
    return "timings-distorted" in trace.known_diagnostics()["code"]


def _summary(
    key: str, title: str, frame: pl.DataFrame, columns: dict[str, str], top: int
) -> Section:
    total = pl.col("total_ns").cast(pl.Float64)
    frame = frame.with_columns(share=(total / total.sum()).fill_nan(None))
    notes = (f"There are no {key.replace('api_', 'API ')} here. {HOW_TO_RECORD}",)
    return Section(key, title, frame, columns, top, notes if frame.is_empty() else ())


def gpu_time(trace: Trace) -> Section:
    busy = (pl.col("busy_ns") / pl.col("span_ns")).fill_nan(None)
    frame = trace.gpu_time().with_columns(busy_share=busy)
    columns = {"rank": "rank", "device": "device", "span_ns": "span", "busy_ns": "busy"}
    columns |= {
        "busy_share": "share",
        "idle_ns": "idle",
        "compute_ns": "compute",
        "copy_ns": "copies",
    }
    if (frame["comm_ns"] > 0).any():
        columns |= {"comm_ns": "comm", "overlap_ns": "overlap"}
    notes = (f"There are no kernels or copies here. {HOW_TO_RECORD}",) if frame.is_empty() else ()
    return Section("gpu_time", "GPU time", frame, columns, 16, notes)


def kernels(trace: Trace, top: int) -> Section:
    columns = {**_TOTALS, **_SPREAD, "name": "kernel"}
    return _summary("kernels", "Kernels", trace.kernel_summary(), columns, top)


def copies(trace: Trace, top: int) -> Section:
    columns = {"kind": "kind", **_TOTALS, "size_bytes": "size", "bytes_per_s": "rate", **_SPREAD}
    return _summary("copies", "Copies", trace.copy_summary(), columns, top)


def api_calls(trace: Trace, top: int) -> Section:
    columns = {**_TOTALS, **_SPREAD, "name": "call"}
    return _summary("api_calls", "API calls", trace.api_summary(), columns, top)


def ranges(trace: Trace, top: int) -> Section:
    frame = trace.range_summary().sort(
        "gpu_ns", descending=True, nulls_last=True, maintain_order=True
    )
    columns = {"count": "count", "total_ns": "host time", "gpu_ns": "GPU time"}
    columns |= {"kernel_count": "kernels", "energy_j": "energy (est.)", "peak_bytes": "peak memory"}
    columns |= {"name": "range"}
    notes = ("There are no ranges here. Mark some with NVTX, or with `gpuscope.range(name)`.",)
    return Section("ranges", "Ranges", frame, columns, top, notes if frame.is_empty() else ())
