"""Sections on where the time went."""

from dataclasses import replace

import polars as pl

from gpuscope import Trace
from gpuscope.reports import text
from gpuscope.reports.section import Bars, Section, with_share

HOW_TO_RECORD = "To get them, run the job with `gpuscope record -o trace.bin -- COMMAND`."
TOP = 30

_TOTALS = {"share": "share", "total_ns": "total", "energy_j": "≈energy", "count": "count"}
_SPREAD = {"median_ns": "median", "max_ns": "max", "mean_power_w": "≈power"}


def is_distorted(trace: Trace) -> bool:
    """Whether the way it was recorded changed its times."""
    return "timings-distorted" in trace.known_diagnostics()["code"]


def if_empty(frame: pl.DataFrame, what: str) -> tuple[str, ...]:
    return (f"There are no {what} here. {HOW_TO_RECORD}",) * frame.is_empty()


def _summary(key: str, title: str, frame: pl.DataFrame, columns: dict[str, str]) -> Section:
    frame, notes = with_share(frame, "total_ns"), if_empty(frame, key.replace("api_", "API "))
    label = next(name for name in ("name", "function", "kind") if name in columns)
    bars = Bars.counting("total_ns", (label,), "count", "run")
    return Section(key, title, frame, columns, TOP, notes, bars=bars)


def gpu_time(trace: Trace) -> Section:
    busy = (pl.col("busy_ns") / (pl.col("busy_ns") + pl.col("idle_ns"))).fill_nan(None)
    frame = trace.gpu_time().with_columns(busy_share=busy)
    columns = {"rank": "rank", "device": "device", "span_ns": "span", "busy_ns": "busy"}
    columns |= {"busy_share": "share", "idle_ns": "idle", "compute_ns": "compute"}
    columns |= {"copy_ns": "copies"}
    if frame["unknown_ns"].sum():
        columns |= {"unknown_ns": "not recorded"}
    if (frame["comm_ns"] > 0).any():
        columns |= {"comm_ns": "comm", "overlap_ns": "overlap"}
    notes = if_empty(frame, "kernels or copies")
    return Section("gpu_time", "GPU time over the whole run", frame, columns, 16, notes)


def kernels(trace: Trace) -> Section:
    frame = trace.kernel_summary()
    purpose = "operator" if frame["operator"].count() else "category"
    columns = {**_TOTALS, **_SPREAD, "min_ns": "min", purpose: purpose, "name": "kernel"}
    return _summary("kernels", "Kernels", frame, columns)


def kernels_with_energy(trace: Trace) -> Section:
    section, energy = kernels(trace), trace.kernel_energy().drop("count", "total_ns")
    return replace(section, frame=section.frame.join(energy, "name", "left", maintain_order="left"))


def functions(trace: Trace) -> Section:
    """Kernels grouped across their template arguments."""
    frame = kernels_with_energy(trace).frame
    names = [text.shown("name", name).partition("<")[0] or name for name in frame["name"]]
    groups = frame.group_by(function=pl.Series(names, dtype=pl.String), maintain_order=True)
    frame = groups.agg(
        pl.sum("count", "total_ns"),
        pl.when(pl.col("energy_j").null_count() == 0).then(pl.sum("energy_j")),
        pl.max("max_ns"),
        kernels=pl.len(),
    ).sort("total_ns", descending=True, maintain_order=True)
    columns = {**_TOTALS, "kernels": "kernels", "max_ns": "max", "function": "function"}
    return _summary("functions", "Functions", frame, columns)


def copies(trace: Trace) -> Section:
    columns = {"kind": "kind", **_TOTALS, "size_bytes": "size", "bytes_per_s": "rate", **_SPREAD}
    return _summary("copies", "Copies", trace.copy_summary(), columns)


def api_calls(trace: Trace) -> Section:
    columns = {**_TOTALS, **_SPREAD, "name": "call"}
    return _summary("api_calls", "API calls", trace.api_summary(), columns)


def ranges(trace: Trace) -> Section:
    frame = trace.range_summary()
    frame = frame.sort("gpu_ns", descending=True, nulls_last=True, maintain_order=True)
    columns = {"count": "count", "total_ns": "host time", "gpu_ns": "GPU time"}
    columns |= {"kernel_count": "kernels", "energy_j": "≈energy", "peak_bytes": "peak memory"}
    columns |= {"name": "range"}
    bars = Bars.counting(
        "gpu_ns" if frame["gpu_ns"].sum() else "total_ns", ("name",), "count", "run"
    )
    notes = ("There are no ranges here. Mark some with NVTX, or with `gpuscope.range(name)`.",)
    return Section("ranges", "Ranges", frame, columns, TOP, notes * frame.is_empty(), bars=bars)
