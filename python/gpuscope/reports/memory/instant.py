"""One device's memory at one instant."""

from dataclasses import dataclass
from functools import cached_property

import polars as pl

from gpuscope import Trace
from gpuscope.reports import text
from gpuscope.reports.memory.paths import with_short_sites
from gpuscope.reports.section import Bars, Section, StackedBar, with_share

_SMALL_BYTES = 2**20
# Each part's meaning, its short label and its colour.
_LEDGER = {
    "allocated_bytes": ("live blocks", "allocated", "hue1"),
    "requested_bytes": ("requested by live blocks", "requested", "hue1"),
    "rounding_bytes": ("lost to rounding them up", "rounding", "hue5"),
    "free_bytes": ("cached, but free", "cached", "hue4"),
    "other_bytes": ("other libraries' allocations", "other libraries", "hue0"),
    "remainder_bytes": ("the rest: context, code and other processes", "context etc.", "quiet"),
}


@dataclass(frozen=True)
class Focus:
    """The device and the instant that most need explaining."""

    trace: Trace
    layer: str | None
    time_ns: int | None
    """`None` is the peak, which may lie between two events of the same time."""
    shown_ns: int
    label: str

    @classmethod
    def on(cls, trace: Trace, layer: str | None = None, time_ns: int | None = None) -> "Focus":
        """`time_ns` if given, else the first fatal failure, else the highest peak."""
        summary = trace.memory_summary(layer=layer)
        row = summary.sort("peak_allocated_bytes", descending=True).row(0, named=True)
        what, shown_ns = "the peak", row["peak_time_ns"]
        if time_ns is not None:
            what, shown_ns = "", time_ns
        elif summary["failures"].sum():
            fatal = trace.explain_oom(layer=layer).filter("fatal").sort("time_ns")
            if fatal.height:
                row = fatal.row(0, named=True)
                what, shown_ns = "the failure", row["time_ns"]
                time_ns = shown_ns
        when = text.instant(shown_ns, trace.origin_ns)
        label = f"at {what} ({when})" if what else f"at {when}"
        if summary.height > 1:
            label += f", on rank {row['rank']}, device {text.cell('device', row['device'])}"
            trace = trace.select(rank=row["rank"], device=row["device"])
        return cls(trace, layer, time_ns, shown_ns, label)

    @cached_property
    def live(self) -> pl.DataFrame:
        return self.trace.memory_at(self.time_ns, layer=self.layer)

    @cached_property
    def map(self) -> pl.DataFrame:
        return self.trace.memory_map(self.time_ns, layer=self.layer)


def ledger(focus: Focus) -> Section:
    found = focus.trace.memory_ledger(focus.time_ns, layer=focus.layer)
    title = f"Ledger {focus.label}"
    if found.is_empty():
        return Section("ledger", title, notes=("No memory event comes before this time.",))
    row = found.row(0, named=True)
    parts = dict(_LEDGER)
    if row["requested_bytes"] is not None:
        del parts["allocated_bytes"]
    sizes = [(label, row[key], color) for key, (_, label, color) in parts.items() if row[key]]
    used, total = row["device_used_bytes"], row["device_total_bytes"]
    device = [used and f"{text.size(used)} used", total and f"{text.size(total)} on the GPU"]
    stack = StackedBar(" of ".join(filter(None, device)), "size_bytes", sizes)
    rows = [(row[key], key.removesuffix("_bytes"), part[0]) for key, part in parts.items()]
    rows.append((row["device_used_bytes"], "device_used", "in all, as nvidia-smi shows it"))
    schema = {"size_bytes": pl.Int64, "part": pl.String, "meaning": pl.String}
    frame = pl.DataFrame(rows, schema, orient="row").drop_nulls("size_bytes")
    notes = []
    if row["layer"] == "pytorch":
        allocated, reserved = text.size(row["allocated_bytes"]), text.size(row["reserved_bytes"])
        notes.append(f"PyTorch counts {allocated} as allocated and {reserved} as reserved.")
    if row["device_used_bytes"] is None and row["layer"] != "host":
        notes.append("`gpuscope record` adds what the device reports beyond this.")
    columns = {"size_bytes": "size", "meaning": ""}
    return Section("ledger", title, frame, columns, notes=tuple(notes), stacks=(stack,))


def _held_by(focus: Focus, key: str) -> pl.DataFrame:
    groups = focus.live.group_by(key, maintain_order=True)
    return _ranked(groups.agg(pl.col("size_bytes").sum(), blocks=pl.len()))


def _ranked(frame: pl.DataFrame) -> pl.DataFrame:
    frame = with_share(frame, "size_bytes")
    # With nothing to tell the blocks apart, the one row would only repeat the total.
    known = frame.to_series().null_count() < frame.height
    return frame.sort("size_bytes", descending=True, maintain_order=True).head(frame.height * known)


_HELD = {"size_bytes": "size", "share": "share", "blocks": "blocks"}


def call_sites(focus: Focus) -> Section:
    held = focus.trace.memory_by_call_site(focus.time_ns, layer=focus.layer)
    frame = _ranked(held.drop("layer", "device", "rank"))
    live = focus.live if frame["call_site"].has_nulls() else None
    frame = with_short_sites(frame, live)
    columns = {**_HELD, "site": "call site", "inside": "inside"}
    bars = Bars.counting("size_bytes", ("site", "inside"), "blocks", "block")
    return Section("call_sites", f"Call sites {focus.label}", frame, columns, 10, bars=bars)


def kinds(focus: Focus) -> Section:
    frame = _held_by(focus, "kind")
    notes = ("Kinds are inferred from stacks, ranges and lifetimes.",) * bool(frame.height)
    return Section("kinds", f"Kinds {focus.label}", frame, {**_HELD, "kind": "kind"}, None, notes)


def ranges(focus: Focus) -> Section:
    title = f"Ranges that made what is live {focus.label}"
    return Section("ranges", title, _held_by(focus, "range"), {**_HELD, "range": "range"}, 10)


def blocks(focus: Focus) -> Section:
    columns = {"size_bytes": "size", "address": "address", "start_ns": "from", "end_ns": "to"}
    columns |= {"kind": "kind", "range": "range", "site": "call site"}
    frame, title = with_short_sites(focus.live, focus.live), f"Blocks {focus.label}"
    return Section("blocks", title, frame, columns, 30, origin_ns=focus.trace.origin_ns)


def pools(focus: Focus) -> Section:
    size, kind = pl.col("size_bytes"), pl.col("size_class")
    gaps, longest = size.filter(pl.col("state") == "free"), pl.col("largest_request_bytes")
    frame = focus.map.group_by("pool", "size_class", "stream", maintain_order=True).agg(
        segments=pl.col("segment_address").n_unique(),
        reserved_bytes=size.sum(),
        free_bytes=gaps.sum(),
        largest_request_bytes=gaps.max().fill_null(0),
    )
    # PyTorch sends a request to one pool or the other by its size.
    small = pl.when(kind == "small").then(longest.clip(upper_bound=_SMALL_BYTES))
    served = small.when((kind == "large") & (longest <= _SMALL_BYTES)).then(0).otherwise(longest)
    frame = frame.with_columns(largest_request_bytes=served)
    columns = {"pool": "pool", "size_class": "blocks", "stream": "stream", "segments": "segments"}
    columns |= {"reserved_bytes": "reserved", "free_bytes": "free"}
    columns |= {"largest_request_bytes": "largest request that fits"}
    frame = frame.sort("reserved_bytes", descending=True, maintain_order=True)
    return Section("pools", f"Pools {focus.label}", frame, columns, 10)


def culprits(focus: Focus) -> Section:
    """The blocks that keep more bytes from the driver than they hold themselves."""
    pinning = focus.map.filter(pl.col("pinned_bytes") > pl.col("size_bytes"))
    frame = pinning.group_by("call_site", "origin", maintain_order=True).agg(
        pl.col("pinned_bytes", "size_bytes").sum(), pl.col("start_ns").min(), blocks=pl.len()
    )
    frame = with_short_sites(frame.sort("pinned_bytes", descending=True, maintain_order=True))
    columns = {"pinned_bytes": "free, pinned", "size_bytes": "by", "blocks": "blocks"}
    columns |= {"start_ns": "since", "site": "call site", "inside": "inside"}
    title = f"Small blocks that pin large segments {focus.label}"
    return Section("culprits", title, frame, columns, 5, origin_ns=focus.trace.origin_ns)


def address_map(focus: Focus) -> Section:
    columns = {"segment_address": "segment", "address": "address", "size_bytes": "size"}
    columns |= {"state": "state", "stream": "stream", "pool": "pool", "site": "call site"}
    frame = with_short_sites(focus.map)
    frame = frame.with_columns(site=pl.when(pl.col("state") != "free").then("site"))
    notes = ("This layer has no known segments here.",) * frame.is_empty()
    return Section("map", f"Address map {focus.label}", frame, columns, 100, notes)
