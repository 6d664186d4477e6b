"""Rules on failed allocations and the allocator's settings."""

from collections.abc import Iterator

import polars as pl

from gpuscope._common.units import percent, size
from gpuscope._findings.finding import Finding, Saving
from gpuscope._findings.run import Row, Run

RULES = ("out-of-memory", "allocator-settings")

_WORTH_SHARE = 0.05
_WORTH_BYTES = 64 << 20
_MOST_REPLAYED = 200_000
"""Allocations. A dozen settings are tried, and the later steps of a loop add little."""


def find(run: Run) -> Iterator[Finding]:
    if run.memory["failures"].sum():
        yield from _failures(run)
    if not run.quick:
        yield from _settings(run)


def _failures(run: Run) -> Iterator[Finding]:
    """The first failure of each cause, since one often brings on the next."""
    failures = run.trace.explain_oom().sort("time_ns", maintain_order=True)
    for _, alike in failures.group_by("fatal", "cause", maintain_order=True):
        row = alike.row(0, named=True)
        obstacle, evidence = _obstacle(row)
        again = f" There were {alike.height:,} such failures." if alike.height > 1 else ""
        yield Finding(
            "out-of-memory",
            "memory",
            row["call_site"] or f"a request for {size(row['request_bytes'])}",
            f"A request for {size(row['request_bytes'])} failed with "
            f"{size(row['allocated_bytes'])} allocated. The cause is {row['cause']}: "
            f"{evidence}.{again}",
            (_ways_out(run) if row["fatal"] and row["cause"] == "capacity" else "") + row["advice"],
            obstacle,
            severity="warning" if row["fatal"] is False else "error",
            rank=row["rank"],
            device=row["device"],
            start_ns=row["time_ns"],
            end_ns=row["time_ns"],
        )


def _ways_out(run: Run) -> str:
    fixes = run.trace.memory_fixes().select("fix", "saving_bytes").iter_rows()
    listed = "; ".join(f"{fix}, about {size(saving)}" for fix, saving in fixes)
    return f"These would free the most: {listed}. " * bool(listed)


def _obstacle(row: Row) -> tuple[Saving, str]:
    """The bytes that a fix must find for the request, and what stood in its way."""
    request, own, other, spare, outside = (
        max(row[f"{name}_bytes"] or 0, 0)
        for name in ("request", "free", "other_free", "device_free", "outside")
    )
    evidence = {
        "fragmentation": f"{size(own)} was cached and free, but in smaller pieces"
        if own
        else "blocks took more memory than was asked for",
        "other_pool": f"{size(other)} was cached and free in other pools or streams",
        "outside_allocator": f"{size(outside or None)} was held outside the allocator",
        "capacity": "too little was free anywhere",
    }[row["cause"]]
    least = max(request - spare - (own + other) * (row["cause"] == "capacity"), 0)
    return Saving("bytes", request, least, request), evidence


def _settings(run: Run) -> Iterator[Finding]:
    """Replays only the GPU that wastes the most, since one setting serves a whole job."""
    reserved = pl.col("peak_reserved_bytes")
    slack = reserved - pl.col("peak_allocated_bytes")
    wasteful = run.memory.filter(
        slack >= reserved * _WORTH_SHARE, slack >= _WORTH_BYTES, layer="pytorch"
    ).sort(slack, descending=True, maintain_order=True)
    chosen = wasteful.select("rank", "device", "allocations").head(1)
    for rank, device, allocations in chosen.iter_rows():
        trace, scope = run.trace.select(rank=rank, device=device), ""
        if allocations > _MOST_REPLAYED:
            times = trace.memory_events.filter(action="alloc", layer="pytorch").select("time_ns")
            end_ns = times.head(_MOST_REPLAYED).collect()["time_ns"].sort()[-1] + 1
            trace = trace.select(end_ns=end_ns)
            scope = f" for its first {_MOST_REPLAYED:,} requests"
        advice = trace.memory_advice()
        others = advice.filter("fits", pl.col("settings").ne_missing(pl.col("recorded_settings")))
        for row in others.head(1).iter_rows(named=True):
            before = row["recorded_reserved_bytes"]
            likely, least, most = (
                before - row[f"peak_reserved{end}_bytes"] for end in ("", "_high", "_low")
            )
            if least < max(before * _WORTH_SHARE, _WORTH_BYTES):
                continue
            settings, memory = row["settings"], trace.devices.collect()["memory_bytes"]
            yield Finding(
                "allocator-settings",
                "memory",
                settings or "PyTorch's defaults",
                f"The allocator reserved {size(before)}{scope}. In a replay under "
                f"these settings it reserves {size(row['peak_reserved_bytes'])}, "
                f"{percent(likely / before)} less.",
                row["advice"],
                Saving("bytes", likely, least, most),
                severity="info" if (memory > 2 * before).any() else None,
                rank=rank,
                device=device,
            )
