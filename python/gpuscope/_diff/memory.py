"""Each run's peak memory, and the call sites that hold it."""

import polars as pl

from gpuscope._diff.estimates import TOTAL, Estimate, Key, Measure, Noise
from gpuscope._trace import Trace
from gpuscope.errors import MissingDataError, UsageError


def memory_measure(size_bytes: int, count: int | None = None) -> Measure:
    return Measure(Estimate(size_bytes, Noise.memory * size_bytes, count=count))


def _summary(trace: Trace, layer: str | None = None) -> pl.DataFrame:
    try:
        return trace.memory_summary(layer=layer)
    except (MissingDataError, UsageError):
        return pl.DataFrame(schema={"layer": pl.String})


def common_layer(before: Trace, after: Trace) -> str | None:
    """The driver, if only one run has a pool: tensors are no match for the driver's allocations."""
    layers = [set(_summary(trace)["layer"]) for trace in (before, after)]
    return "driver" if all(layers) and layers.count({"driver"}) == 1 else None


def memory(trace: Trace, layer: str | None) -> dict[Key, Measure]:
    """Each estimate is that of the GPU where it is highest."""
    summary = _summary(trace, layer)
    if summary.is_empty():
        return {}
    found = {}
    for metric, column in (("peak_bytes", "allocated"), ("reserved_bytes", "reserved")):
        if peaks := summary[f"peak_{column}_bytes"].drop_nulls().to_list():
            found["run", TOTAL, metric] = memory_measure(max(peaks))
    live = trace.memory_by_call_site(layer=layer).drop_nulls("call_site")
    held = live.group_by("call_site", "rank", "device").agg(pl.sum("size_bytes", "blocks"))
    most = held.group_by("call_site").agg(pl.max("size_bytes", "blocks")).sort("call_site")
    return found | {
        ("call_site", name, "peak_bytes"): memory_measure(*rest) for name, *rest in most.rows()
    }
