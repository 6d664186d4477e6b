"""Memory over the whole run."""

from gpuscope import Trace
from gpuscope.reports.memory.paths import with_short_sites
from gpuscope.reports.section import Section, gpu_columns


def summary(trace: Trace, layer: str | None = None) -> Section:
    frame = trace.memory_summary(layer=layer)
    columns = {"rank": "rank", "device": "device", "layer": "layer"}
    notes: tuple[str, ...] = ()
    if (frame["layer"] != "driver").any():
        columns |= {"peak_requested_bytes": "peak requested"}
    elif layer is None:
        notes = ("These are the driver's allocations. No pool reported the blocks inside them.",)
    columns |= {"peak_allocated_bytes": "peak allocated", "peak_reserved_bytes": "peak reserved"}
    if (frame["peak_driver_bytes"] != frame["peak_reserved_bytes"]).any():
        columns |= {"peak_driver_bytes": "driver's peak"}
    columns |= {"final_allocated_bytes": "at the end"}
    return Section("memory", "Memory", frame, columns, 16, notes)


def timeline(trace: Trace, buckets: int, layer: str | None = None) -> Section:
    frame = trace.memory_timeline(buckets, layer=layer)
    columns = {**gpu_columns(frame), "time_ns": "from", "requested_bytes": "requested"}
    columns |= {"allocated_bytes": "allocated", "reserved_bytes": "reserved"}
    return Section("timeline", "Peaks over time", frame, columns, origin_ns=trace.origin_ns)


def fragmentation(trace: Trace, buckets: int, layer: str | None = None) -> Section:
    frame = trace.fragmentation(buckets, layer=layer)
    columns = {**gpu_columns(frame), "time_ns": "at", "free_bytes": "cached, free"}
    columns |= {"largest_free_bytes": "longest run", "fragmentation": "fragmentation"}
    columns |= {"rounding_bytes": "rounding"}
    title = "Fragmentation over time"
    if set(frame["free_bytes"]) | set(frame["rounding_bytes"]) == {0}:
        notes = ("At these times, nothing was cached or lost to rounding.",)
        return Section("fragmentation", title, frame, {}, notes=notes)
    return Section("fragmentation", title, frame, columns, origin_ns=trace.origin_ns)


def by_range(trace: Trace, layer: str | None = None) -> Section:
    frame = trace.memory_by_range(layer=layer).collect()
    columns = {**gpu_columns(frame), "end_ns": "after", "allocated_bytes": "live"}
    columns |= {"requested_bytes": "requested", "free_bytes": "free", "reserved_bytes": "cached"}
    columns |= {"change_bytes": "change", "peak_allocated_bytes": "peak"}
    columns |= {"device_used_bytes": "device used", "device_total_bytes": "of", "name": "range"}
    title = "Memory after each range"
    return Section("by_range", title, frame, columns, 100, origin_ns=trace.origin_ns)


def growth(trace: Trace, layer: str | None = None) -> Section:
    frame = with_short_sites(trace.memory_growth(layer=layer))
    columns = {**gpu_columns(frame), "growth_bytes": "growth", "last_bytes": "to"}
    columns |= {"bytes_per_s": "rate", "site": "call site"}
    return Section("growth", "Call sites that keep growing", frame, columns, 10)
