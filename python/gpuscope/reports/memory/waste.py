"""Memory that was held but not needed."""

import math
from typing import Any

import polars as pl

from gpuscope import Trace, UsageError
from gpuscope.reports import text
from gpuscope.reports.cells import shown
from gpuscope.reports.memory.paths import with_short_sites
from gpuscope.reports.memory.run import whose
from gpuscope.reports.section import Section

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
    tables = trace.operations, trace.accesses
    return any(not table.select("time_ns").head(1).collect().is_empty() for table in tables)


def needed(trace: Trace, thresholds: Thresholds = None, layer: str | None = None) -> Section:
    frame = trace.memory_needed(thresholds, layer=layer)
    columns = {**whose(frame), "layer": "layer", "peak_bytes": "peak"}
    columns |= {"trimmed_peak_bytes": "first to last use", "mended_peak_bytes": "all fixed"}
    columns |= {"kernel_bytes": "hungriest kernel", "name": "which is"}
    notes = []
    if frame["likely"].any():
        notes.append("These are estimates, and may be low: the trace may lack some uses.")
    if frame["sampled"].any():
        notes.append("The peak with all fixed is an estimate, from sampled addresses.")
    if unknown := frame["unknown_objects"].sum():
        notes.append(f"Objects whose uses are unknown count in full: {unknown:,} of them.")
    if isinstance(stopped_ns := frame["stopped_time_ns"].min(), int):
        until = text.instant(stopped_ns, trace.origin_ns)
        notes.append(f"The search reached its limit at {until}. --from takes up the rest.")
    return Section("needed", "Memory that was needed", frame, columns, 16, tuple(notes))


def findings(trace: Trace, thresholds: Thresholds = None, layer: str | None = None) -> Section:
    """Every row of `memory_waste`."""
    frame = with_short_sites(trace.memory_waste(thresholds, layer=layer))
    columns = {**whose(frame), "saving_bytes": "off the peak", "rule": "rule", "count": "objects"}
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
    columns = {**whose(frame), "saving_bytes": "off the peak", "rule": "rule", "site": "call site"}
    notes = every.notes
    if rest := every.frame.height - frame.height:
        notes = (f"{rest:,} more matter less: --section waste lists all.", *notes)
    prose = {"evidence": "evidence", "advice": "fix"}
    return Section("fixes", "What to fix", frame, columns, None, notes, prose=prose)


def pick(trace: Trace, subject: str, time_ns: int | None, layer: str | None) -> dict[str, Any]:
    """The object at an address, or that of the first finding whose call site or rule is named."""
    if subject.lower().startswith("0x"):
        try:
            address = int(subject, 16)
        except ValueError:
            raise UsageError(f"{subject!r} is not an address") from None
        if time_ns is None:
            time_ns = trace.memory_summary(layer=layer)["peak_time_ns"][0]
        return {"address": address, "start_ns": time_ns, "layer": layer, "title": subject}
    site = pl.col("call_site").str.contains(pl.escape_regex(subject) + r"(?:\D|$)")
    for listed in (trace.memory_waste, trace.memory_at):
        frame = listed(layer=layer)
        named = site | (pl.col("rule") == subject) if "rule" in frame.columns else site
        for row in with_short_sites(frame.filter(named).head(1)).iter_rows(named=True):
            return row | {"title": f"{text.size(row['size_bytes'])} from {row['site']}"}
    raise UsageError(f"no finding, and no block at the peak, has the call site or rule {subject!r}")


def hottest(heat: pl.DataFrame) -> float:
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
        .when(written).then(pl.lit("w")).otherwise(pl.lit("arg"))
    )  # fmt: skip
    return heat.group_by("rank", "device", "step", maintain_order=True).agg(
        pl.first("time_ns", "operations", "name"),
        "offset_bytes",
        "size_bytes",
        "touches",
        exact=pl.col("exact").all(),
        mode=mode,
    )


def step_name(step: dict[str, Any]) -> str:
    name = "operations" if step["name"] is None else shown("name", step["name"])
    return name if step["operations"] == 1 else f"{step['operations']:,}× {name}"


def heatmap(
    trace: Trace, subject: str, time_ns: int | None, layer: str | None, *, drawn: bool
) -> Section:
    """People get it `drawn`, and scripts get the cells."""
    found = pick(trace, subject, time_ns, layer)
    trace = trace.select(rank=found.get("rank"), device=found.get("device"))
    place = found["address"], found["start_ns"]
    heat = trace.memory_heatmap(*place, buckets=48, steps=32, layer=found["layer"])
    title = f"Accesses to {found['title']}"
    if heat.is_empty() or not drawn:
        notes = ("No operation is known to touch it.",) * heat.is_empty()
        return Section("heatmap", title, heat, notes=notes)
    rows, top = steps(heat), hottest(heat)
    rows = rows.with_columns(
        heat=pl.Series("".join(glyph(cell, top) for cell in row) for row in rows["touches"]),
        operation=pl.Series(map(step_name, rows.iter_rows(named=True))),
    )
    columns = {**whose(rows), "time_ns": "at", "heat": "first byte to last", "mode": "mode"}
    legend = [f"{UNTOUCHED} untouched, {SHADES} up to {text.number(top)} touches a byte."] * (
        top > 0
    )
    if heat["touches"].has_nulls():
        legend.append(f"{UNCOUNTED} used, but not counted: `record --accesses addresses` counts.")
    if heat.filter(pl.col("touches").is_not_null(), ~pl.col("exact")).height:
        legend.append("Some counts are from a sample of the launches or blocks.")
    columns |= {"operation": "operation"}
    return Section("heatmap", title, rows, columns, None, tuple(legend), trace.origin_ns)
