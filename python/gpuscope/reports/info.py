"""Sections on what a trace holds, and how complete it is."""

from datetime import datetime, timezone

import polars as pl

from gpuscope import Trace
from gpuscope._common.expressions import has_rows
from gpuscope.reports import text
from gpuscope.reports.section import Section

_PROCESS_KEYS = ("source", "host", "pid", "command")
# Any earlier time is on a clock that began with the capture or the machine.
_YEAR_2001_NS = 10**18


def run(trace: Trace) -> Section:
    """One row: when the trace began, how long it lasts, and on what."""
    start, end = trace.span_ns or (None, None)
    models = trace.devices.select(pl.col("name").drop_nulls().unique().sort()).collect()["name"]
    commands = trace.metadata.filter(key="command").select("value").head(1).collect()["value"]
    began = None
    if start is not None and start >= _YEAR_2001_NS:
        began = f"{datetime.fromtimestamp(start // 10**9, timezone.utc):%Y-%m-%d %H:%M:%S} UTC"
    row = {
        "start_ns": pl.Series([start], dtype=pl.Int64),
        "end_ns": pl.Series([end], dtype=pl.Int64),
        "began": pl.Series([began], dtype=pl.String),
        "rank_count": [len(trace.ranks)],
        "gpu": pl.Series([", ".join(models) or None], dtype=pl.String),
        "command": pl.Series([commands.first()], dtype=pl.String),
    }
    frame = pl.DataFrame(row).with_columns(span_ns=pl.col("end_ns") - pl.col("start_ns"))
    columns = {"began": "began", "span_ns": "length", "rank_count": "ranks", "gpu": "GPU"}
    return Section("run", "Run", frame, columns | {"command": "command"})


def tables(trace: Trace) -> Section:
    counts = trace.row_counts()
    frame = pl.DataFrame({"table": list(counts), "rows": list(counts.values())})
    files = [path for path in trace.paths if path.is_file()]
    size = text.size(sum(path.stat().st_size for path in files))
    notes = (f"{text.counted(len(files), 'file')}, {size}.",) if files else ()
    return Section("tables", "Tables", frame.filter(pl.col("rows") > 0), notes=notes)


def processes(trace: Trace) -> Section:
    value = pl.col("value")
    facts = (
        value.filter(pl.col("key") == key)
        .unique(maintain_order=True)
        .str.join(", ")
        .replace("", None)
        .alias(key)
        for key in _PROCESS_KEYS
    )
    frame = trace.metadata.group_by("rank").agg(facts).sort("rank").collect()
    return Section("processes", "Processes", frame, top=16)


def devices(trace: Trace) -> Section:
    columns = {"rank": "rank", "device": "device", "name": "GPU", "sm_count": "SMs"}
    columns |= {"memory_bytes": "memory", "power_limit_w": "power limit"}
    return Section(
        "devices", "Devices", trace.devices.sort("rank", "device").collect(), columns, 16
    )


def messages(diagnostics: pl.DataFrame) -> list[tuple[str, str]]:
    """Each severity and message, the gravest first. One that repeats for each GPU is said once."""
    gpu = r"\b(?:[Rr]ank \d+,? )?(?:GPU|[Dd]evice) \d+|\b[Rr]ank \d+|^\S+ was not closed"
    words = pl.col("message")
    groups = diagnostics.group_by("severity", form=words.str.replace(gpu, ""), maintain_order=True)
    merged = groups.agg(words.first(), pl.sum("count"), others=words.n_unique() - 1)
    merged = merged.sort(pl.col("severity") == "info", "severity", maintain_order=True)
    lines = []
    for severity, _, message, count, others in merged.rows():
        more = f" (and so for {others:,} more)" if others else f" ({count:,} in all)" * (count > 1)
        lines.append((severity, message + more))
    return lines


def warnings(trace: Trace) -> pl.DataFrame:
    """The diagnostics to warn of. A trace with no sensors says so only where energy is shown."""
    found = trace.known_diagnostics().filter(pl.col("severity") != "info")
    unmetered = "sensor-absent" in found["code"] and not has_rows(trace.sensors)
    return found.filter(pl.col("code") != "sensor-absent") if unmetered else found


def diagnostics(frame: pl.DataFrame) -> Section:
    """Messages are sentences, so people get them as notes, which wrap."""
    notes = tuple(map(": ".join, messages(frame)))
    whole = ("Nothing was lost, skipped, repaired or assumed.",)
    return Section("diagnostics", "Diagnostics", frame, columns={}, notes=notes or whole)
