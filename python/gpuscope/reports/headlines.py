"""The figure to lead with for each of time, memory and energy.

Each raises `MissingDataError` if the trace cannot give it.
"""

from dataclasses import dataclass

import polars as pl

from gpuscope import MissingDataError, Trace
from gpuscope.reports import steps, text
from gpuscope.reports.energy import summary as energy_summary
from gpuscope.reports.section import Row
from gpuscope.reports.time import HOW_TO_RECORD, is_distorted


@dataclass(frozen=True)
class Headline:
    figure: str
    meaning: str
    details: list[str]
    alarming: bool = False


def _timed(trace: Trace, figure: str, meaning: str, details: list[str]) -> Headline:
    return Headline(figure, meaning, ["distorted by --accesses"] * is_distorted(trace) + details)


def time(trace: Trace) -> Headline:
    for step in steps.phases(trace)[:1]:
        busy = text.percent(
            step["gpu_ns"] / step["mean_ns"]
            if step["gpu_ns"] is not None and step["mean_ns"]
            else None
        )
        details = [
            f"{busy} busy",
            text.counted(step["count"], f"{step['phase'] or ''} step".strip()),
        ]
        return _timed(trace, text.duration(step["mean_ns"]), "a step", details)
    times = trace.gpu_time()
    if times.is_empty():
        raise MissingDataError(f"There are no kernels or copies here. {HOW_TO_RECORD}")
    known_ns = (pl.col("span_ns") - pl.col("unknown_ns").fill_null(0)).mean()
    span_ns, busy_ns, copy_ns = times.select(known_ns, pl.mean("busy_ns", "copy_ns")).row(0)
    details = [f"{text.duration(busy_ns)} of {text.duration(span_ns)}"]
    if times.height > 1:
        details.append(f"mean of {times.height:,} GPUs")
    elif copy_ns:
        details.append(f"{text.duration(copy_ns)} in copies")
    return _timed(
        trace, text.percent(busy_ns / span_ns if span_ns else None), "of the run busy", details
    )


def fullest_first(trace: Trace) -> pl.DataFrame:
    """The memory summary, with a GPU that ran out first, and then the fullest."""
    order = pl.col("failures") > 0, "peak_allocated_bytes"
    return trace.memory_summary().sort(order, descending=True, nulls_last=True, maintain_order=True)


def failures(trace: Trace) -> list[Row]:
    """The failed allocations: any that was fatal, and then the latest first."""
    if not trace.memory_summary()["failures"].sum():
        return []
    return trace.explain_oom().sort("fatal", "time_ns").reverse().to_dicts()


def counts_events(trace: Trace) -> bool:
    """Whether its source has an order but no clock."""
    return set(trace.metadata.filter(key="clock").collect()["value"]) == {"index"}


def memory(trace: Trace) -> Headline:
    summary = fullest_first(trace)
    first = summary.row(0, named=True)
    peak = text.size(first["peak_allocated_bytes"])
    failure = next(iter(failures(trace)), None)
    rank, device = (text.cell(key, (failure or first)[key]) for key in ("rank", "device"))
    where = f"on rank {rank} GPU {device}" if summary.height > 1 else None
    if failure:
        asked, held = (text.size(failure[f"{key}_bytes"]) for key in ("request", "allocated"))
        details = [f"cause: {failure['cause'].replace('_', ' ')}", f"{asked} on top of {held}"]
        details += [where] if where else []
        survived = "(survived)" if failure["fatal"] is False else ""
        return Headline("Out of memory", survived, details, alarming=True)
    reserved = f"{text.size(first['peak_reserved_bytes'])} reserved"
    time_ns = first["peak_time_ns"]
    when = f"event {time_ns:,}" if counts_events(trace) else text.instant(time_ns, trace.origin_ns)
    return Headline(peak, "at the peak", [reserved, where or f"at {when}"])


def energy(trace: Trace) -> Headline:
    summary = energy_summary(trace).frame.drop_nulls("total_j")
    total_j = float(summary["total_j"].sum())
    for step in steps.phases(trace)[:1]:
        if step["energy_j"] is not None:
            watts = text.power(step["energy_j"] / max(step["mean_ns"], 1) * 1e9)
            details = [f"{watts} in a step", f"{text.energy(total_j)} in the whole run"]
            return _timed(
                trace,
                text.energy(step["energy_j"]),
                "a step" + " a GPU" * (step["gpus"] > 1),
                details,
            )
    watts = f"{text.power(summary.select(pl.mean('mean_power_w')).item())} mean"
    details = [watts + (f" on {summary.height:,} GPUs" if summary.height > 1 else "")]
    if total_j and not summary["idle_j"].has_nulls():
        details.append(f"about {float(summary['idle_j'].sum()) / total_j:.0%} while idle")
    return _timed(trace, text.energy(total_j), "in all", details)


BY_TOPIC = {"time": time, "memory": memory, "energy": energy}
