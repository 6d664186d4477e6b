"""Failed allocations, and replays under other settings."""

import polars as pl

from gpuscope import Trace
from gpuscope.reports import text
from gpuscope.reports.section import Row, Section, gpu_columns

_DEFAULTS = "(PyTorch's defaults)"


def failures(trace: Trace, capacity_bytes: int | None = None, layer: str | None = None) -> Section:
    """Fatal failures first. The first of all is explained under the table."""
    title = "Out of memory"
    if not trace.memory_summary(layer=layer)["failures"].sum():
        return Section("failures", title)
    frame = trace.explain_oom(capacity_bytes, layer=layer)
    frame = frame.sort("fatal", descending=True, maintain_order=True)
    columns = {**gpu_columns(frame), "time_ns": "at", "request_bytes": "request", "cause": "cause"}
    columns |= {"fatal": "fatal", "allocated_bytes": "allocated", "free_bytes": "cached, free"}
    columns |= {"largest_free_bytes": "longest run"}
    first = frame.row(0, named=True)
    notes = (_limit_reached(first), first["advice"])
    return Section("failures", title, frame, columns, 10, notes, trace.origin_ns)


def _limit_reached(row: Row) -> str:
    capacity, free = text.size(row["capacity_bytes"]), row["device_free_bytes"]
    if row["limit"] == "device":
        limit = "The device was full" + ("" if free is None else f" but for {text.size(free)}")
    elif row["capacity_assumed"]:
        limit = f"The device had room, so the process had a cap: {capacity} is assumed"
    else:
        limit = f"The process reached its cap of {capacity}"
    site = f" The request came from {row['call_site']}." if row["call_site"] else ""
    return f"{limit}.{site}"


def replayed(trace: Trace, settings: str, capacity_bytes: int | None, layer: str | None) -> Section:
    return _table("replay", "Replay", trace.replay(settings, capacity_bytes, layer=layer))


def advice(trace: Trace, capacity_bytes: int | None = None, layer: str | None = None) -> Section:
    frame = trace.memory_advice(capacity_bytes, layer=layer)
    return _table("advice", "Allocator settings, best first", frame)


def _table(key: str, title: str, frame: pl.DataFrame) -> Section:
    settings, peak = pl.col("settings"), pl.col("peak_reserved_high_bytes")
    mark = pl.when(settings == pl.col("recorded_settings")).then(pl.lit("  <- recorded"))
    frame = frame.with_columns(
        # The peak of a replay that stopped early is not the job's.
        change_bytes=pl.when("fits").then(peak - pl.col("recorded_reserved_bytes")),
        label=settings.replace("", _DEFAULTS) + mark.fill_null(""),
    )
    columns = {**gpu_columns(frame), "peak_reserved_bytes": "peak reserved"}
    if frame["estimate"].any():
        columns |= {"peak_reserved_low_bytes": "low", "peak_reserved_high_bytes": "high"}
    columns |= {"change_bytes": "change at worst" if frame["estimate"].any() else "change"}
    if frame["capacity_bytes"].is_not_null().any() or not frame["fits"].all():
        columns |= {"fits": "fits", "retries": "retries"}
    columns |= {"label": "settings"}
    worst = frame.sort("lower_bound_bytes", descending=True).row(0, named=True)
    notes = [f"No allocator can reserve less than {text.size(worst['lower_bound_bytes'])}."]
    if worst["capacity_bytes"] is not None:
        notes[0] += f" The capacity is {text.size(worst['capacity_bytes'])}."
    if shares := frame["match_share"].drop_nulls().to_list():
        share = "all" if min(shares) == 1 else text.percent(min(*shares, 0.999))
        notes.append(f"A replay of the recorded settings repeats {share} of the recording.")
    else:
        notes.append("There are no recorded settings and segments to check the replay against.")
    doubts = dict.fromkeys(part for note in frame["note"].drop_nulls() for part in note.split("; "))
    if doubts:
        lead = "These are estimates" if frame["estimate"].any() else "Note"
        notes.append(f"{lead}: {'; '.join(doubts)}.")
    return Section(key, title, frame, columns, 32, tuple(notes))
