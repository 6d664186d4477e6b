"""Memory that was held but not needed."""

import math
import re

import polars as pl

from gpuscope import Trace, UsageError
from gpuscope._common.expressions import has_rows
from gpuscope.reports import text
from gpuscope.reports.memory.paths import with_short_sites
from gpuscope.reports.section import Row, Section, gpu_columns

Thresholds = dict[str, float] | None

SHADES = "░▒▓█"
UNTOUCHED, UNCOUNTED = "·", "/"

_LIKELY = (
    "A finding is only likely where the trace may lack some uses: a kernel is known only by its "
    "arguments, or the recording ended before the program did."
)
_LEAKS_ONLY = "`gpuscope record --accesses objects` finds nine more kinds of waste."


def is_recorded(trace: Trace) -> bool:
    """Whether the trace knows what its operations touched."""
    return has_rows(trace.operations) or has_rows(trace.accesses)


def needed(trace: Trace, thresholds: Thresholds = None, layer: str | None = None) -> Section:
    frame = trace.memory_needed(thresholds, layer=layer)
    columns = {**gpu_columns(frame), "layer": "layer", "peak_bytes": "peak"}
    columns |= {"trimmed_peak_bytes": "first to last use", "mended_peak_bytes": "all fixed"}
    columns |= {"kernel_bytes": "largest working set", "name": "kernel"}
    notes = []
    if frame["likely"].any():
        notes.append("These are estimates, and may be low: the trace may lack some uses.")
    if frame["sampled"].any():
        notes.append("The peak with all fixed is an estimate, from sampled addresses.")
    if unknown := frame["unknown_objects"].sum():
        notes.append(f"Objects whose uses are unknown count in full: {unknown:,} of them.")
    if isinstance(stopped_ns := frame["stopped_time_ns"].min(), int):
        until = text.instant(stopped_ns, trace.origin_ns)
        notes.append(f"The search ends at {until}: there it met a limit, or the accesses end.")
    return Section("needed", "Memory that was needed", frame, columns, 16, tuple(notes))


def findings(trace: Trace, thresholds: Thresholds = None, layer: str | None = None) -> Section:
    """Every row of `memory_waste`."""
    frame = with_short_sites(trace.memory_waste(thresholds, layer=layer))
    columns = {
        **gpu_columns(frame),
        "saving_bytes": "off the peak",
        "rule": "rule",
        "count": "objects",
    }
    columns |= {"affected_bytes": "largest", "distance": "distance"}
    columns |= {"likely": "likely"} if frame["likely"].any() else {}
    columns |= {"sampled_share": "sampled", "site": "call site"}
    notes = ["No object breaks a rule."] * frame.is_empty()
    notes += [_LIKELY] * frame["likely"].any()
    notes += [_LEAKS_ONLY] * (not is_recorded(trace))
    return Section("waste", "Wasted memory", frame, columns, 30, tuple(notes))


def advice(trace: Trace, thresholds: Thresholds = None, layer: str | None = None) -> Section:
    """The few rows that matter most, in words."""
    every = findings(trace, thresholds, layer)
    frame = every.frame.filter("notable")
    columns = {**gpu_columns(every.frame), "saving_bytes": "off the peak", "rule": "rule"}
    columns |= {"site": "call site"}
    notes = [note for note in every.notes if note != _LIKELY or frame["likely"].any()]
    if rest := every.frame.height - frame.height:
        minor = text.counted(rest, "minor finding")
        notes.insert(
            0, "Nothing stands out. " * frame.is_empty() + f"--section waste adds {minor}."
        )
    prose = {"evidence": "evidence", "advice": "fix"}
    return Section("fixes", "What to fix", frame, columns, None, tuple(notes), prose=prose)


def _holds(subject: str) -> pl.Expr:
    if not re.fullmatch(r"0x[0-9a-f]{1,16}", subject.lower()):
        raise UsageError(f"{subject!r} is not an address")
    address = int.from_bytes(int(subject, 16).to_bytes(8, "big"), "big", signed=True)
    offset = pl.lit(address, pl.Int128) - pl.col("address")
    return offset.is_between(0, pl.col("size_bytes"), "left")


def _pick(trace: Trace, subject: str, time_ns: int | None, layer: str | None) -> Row:
    """The object that a rule, a call site or an address stands for."""
    if subject.lower().startswith("0x"):
        named, order = _holds(subject), [pl.col("layer") == "driver", pl.col("start_ns")]
    else:
        pattern = r"\b" * subject[:1].isalnum() + pl.escape_regex(subject) + r"(?:\D|$)"
        named, order = pl.col("call_site").str.contains(pattern), [-pl.col("size_bytes")]
        found = trace.memory_waste(layer=layer)
        found = found.filter((pl.col("rule") == subject) | named & (time_ns is None))
        if found.height:
            return with_short_sites(found).row(0, named=True)
    blocks = trace.liveness(layer=layer).filter(named, (pl.col("layer") != "host") | bool(layer))
    if time_ns is not None:
        ends_later = (pl.col("end_ns") > time_ns).fill_null(True)
        blocks = blocks.filter(pl.col("start_ns") <= time_ns, ends_later)
    found = blocks.bottom_k(1, by=order).collect(engine="streaming")
    if found.is_empty():
        when = "" if time_ns is None else f" at {text.instant(time_ns, trace.origin_ns)}"
        raise UsageError(f"no object has the call site, rule or address {subject!r}{when}")
    return with_short_sites(found).row(0, named=True)


def most_touches(heat: pl.DataFrame) -> float:
    return float(heat.select(pl.max("touches")).item() or 0)


def glyph(touches: float | None, top: float) -> str:
    """How a cell of `memory_heatmap` is drawn."""
    if not touches:
        return UNCOUNTED if touches is None else UNTOUCHED
    return SHADES[min(math.ceil(touches / top * len(SHADES)), len(SHADES)) - 1]


def steps(heat: pl.DataFrame) -> pl.DataFrame:
    """A row for each step of `memory_heatmap`, with its cells in lists."""
    read, written = pl.col("read").any(), pl.col("written").any()
    mode = (
        pl.when(read & written).then(pl.lit("rw")).when(read).then(pl.lit("r"))
        .when(written).then(pl.lit("w")).otherwise(pl.lit("?"))
    )  # fmt: skip
    return heat.group_by("rank", "device", "step", maintain_order=True).agg(
        pl.first("time_ns", "operations", "name"),
        "offset_bytes",
        "size_bytes",
        "touches",
        exact=pl.col("exact").all(),
        mode=mode,
    )


def step_name(step: Row) -> str:
    name = "operations" if step["name"] is None else text.shown("name", step["name"])
    return name if step["operations"] == 1 else f"{step['operations']:,}× {name}"


def heatmap(
    trace: Trace, subject: str, time_ns: int | None, layer: str | None, *, drawn: bool
) -> Section:
    """People get it `drawn`, and scripts get the cells."""
    found = _pick(trace, subject, time_ns, layer)
    trace = trace.select(rank=found["rank"], device=found["device"])
    place = found["address"], found["start_ns"]
    heat = trace.memory_heatmap(*place, buckets=48, steps=32, layer=found["layer"])
    title = f"Accesses to {text.size(found['size_bytes'])} from {found['site']}"
    if heat.is_empty() or not drawn:
        notes = ("No operation is known to touch it.",) * heat.is_empty()
        return Section("heatmap", title, heat, notes=notes)
    rows, top = steps(heat), most_touches(heat)
    rows = rows.with_columns(
        heat=pl.Series("".join(glyph(cell, top) for cell in row) for row in rows["touches"]),
        operation=pl.Series(map(step_name, rows.iter_rows(named=True))),
    )
    columns = {"time_ns": "at", "heat": "first byte to last", "mode": "mode"}
    legend = [f"{UNTOUCHED} untouched, {SHADES} up to {text.number(top)} touches a byte."] * (
        top > 0
    )
    if heat["touches"].has_nulls():
        legend.append(
            f"{UNCOUNTED} used, or may be, but not counted: `record --accesses addresses` counts."
        )
    if heat.filter(pl.col("touches").is_not_null(), ~pl.col("exact")).height:
        legend.append("Some counts are from a sample of the launches or blocks.")
    columns |= {"operation": "operation"}
    return Section("heatmap", title, rows, columns, None, tuple(legend), trace.origin_ns)
