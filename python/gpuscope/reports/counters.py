"""A section on hardware counters."""

import polars as pl

from gpuscope import Trace
from gpuscope.reports.performance import NO_COUNTERS
from gpuscope.reports.section import Section

# What a reader of Nsight Compute looks at first, by its names on the details and the raw page.
_HEADLINES = [
    "Duration",
    "gpu__time_duration.sum",
    "Compute (SM) Throughput",
    "sm__throughput.avg.pct_of_peak_sustained_elapsed",
    "DRAM Throughput",
    "gpu__dram_throughput.avg.pct_of_peak_sustained_elapsed",
    "Achieved Occupancy",
    "sm__warps_active.avg.pct_of_peak_sustained_active",
    "Waves Per SM",
    "launch__waves_per_multiprocessor",
]


def means(trace: Trace, top: int) -> Section:
    """The mean of each metric over each kernel's launches, the headline metrics first."""
    numbers = trace.counters.drop_nulls("value")
    groups = numbers.group_by("name", "section", "metric", "unit", maintain_order=True)
    frame = groups.agg(launches=pl.len(), mean=pl.mean("value"))
    frame = frame.sort(~pl.col("metric").is_in(_HEADLINES), maintain_order=True)
    columns = {"mean": "mean", "unit": "unit", "metric": "metric", "launches": "launches"}
    found = frame.collect()
    notes = (NO_COUNTERS,) * found.is_empty()
    return Section("counters", "Counters", found, columns | {"name": "kernel"}, top, notes)
