"""Memory over time, stacked by call site."""

from typing import Any

import polars as pl

from gpuscope import MissingDataError, Trace
from gpuscope.reports import text
from gpuscope.reports.memory import instant
from gpuscope.reports.memory.paths import NO_STACK, shortened

_SAMPLES = 2000
_MOST_SITES = 8
_LONGEST_NAME = 80


def _span(focus: instant.Focus) -> tuple[int, int, str]:
    """The steps around the focus, since in a long run no one step could be seen."""
    at_ns, trace = focus.shown_ns, focus.trace
    ends = trace.memory_events.select(first=pl.min("time_ns"), last=pl.max("time_ns"))
    first_ns, last_ns = ends.collect(engine="streaming").row(0)
    if first_ns is None:
        return at_ns, at_ns, ""
    if trace.step_summary()["count"].sum() <= 3:
        return min(first_ns, at_ns), max(last_ns, at_ns), ""
    starts = trace.iterations()["start_ns"].unique().sort()
    before, after = starts.filter(starts <= at_ns), starts.filter(starts > at_ns)
    start_ns = before[-2] if len(before) > 1 else min(first_ns, at_ns)
    return start_ns, after[1] if len(after) > 1 else max(last_ns, at_ns), ", over a few steps"


def data(trace: Trace) -> dict[str, Any] | None:
    """For one GPU, the live bytes of its largest call sites at evenly spaced instants."""
    try:
        focus = instant.Focus.on(trace)
    except MissingDataError:
        return None
    held = instant.call_sites(focus).frame
    if not held["call_site"].count():
        return None
    start_ns, end_ns, around = _span(focus)
    step_ns = max(-(-(end_ns - start_ns) // _SAMPLES), 1)
    # One of the instants is the focus itself.
    start_ns += (focus.shown_ns - start_ns) % step_ns
    count = (end_ns - start_ns) // step_ns + 1

    def sample(column: str, unknown: int) -> pl.Expr:
        """The first sample at or after a time."""
        return (-((start_ns - pl.col(column)) // step_ns)).clip(0, count).fill_null(unknown)

    size = pl.col("size_bytes")
    blocks = focus.trace.liveness(layer=focus.trace.memory_summary()["layer"][0])
    changes = (
        blocks.select("call_site", size, first=sample("start_ns", 0), end=sample("end_ns", count))
        .filter(pl.col("first") < pl.col("end"))
        .select("call_site", at=pl.concat_list("first", "end"), change=pl.concat_list(size, -size))
        .explode("at", "change")
        .group_by("call_site", "at")
        .agg(pl.sum("change"))
        .sort("at")
        .collect(engine="streaming")
    )
    stackless = next(iter(held.filter(pl.col("call_site").is_null())["site"]), NO_STACK)
    changes = changes.with_columns(site=shortened("call_site").fill_null(stackless))
    sites = changes.group_by("site").agg(peak=pl.col("change").cum_sum().max())
    named = sites.sort("peak", "site", descending=True)["site"].head(_MOST_SITES).to_list()
    samples = pl.DataFrame({"at": range(count)})

    def levels(rows: pl.DataFrame) -> list[int]:
        sums = samples.join(
            rows.group_by("at").agg(pl.sum("change")), "at", "left", maintain_order="left"
        )
        return sums["change"].fill_null(0).cum_sum().to_list()

    origin_ns = trace.origin_ns
    parts = {site: levels(changes.filter(site=site)) for site in named}
    # What stays longest lies at the bottom, where it leaves the rest level.
    named.sort(key=lambda site: -sum(parts[site]) / max(*parts[site], 1))
    curves = [{"label": text.cut(site, _LONGEST_NAME), "values": parts[site]} for site in named]
    if more := sites.height - len(named):
        values = levels(changes.filter(~pl.col("site").is_in(named)))
        curves.append({"label": f"{more:,} more", "values": values})
    return {
        "title": "Memory by call site",
        "note": f"The live blocks are sampled {count:,} times{around}. The line is {focus.label}.",
        "at": (focus.shown_ns - origin_ns) / 1e9,
        "step": step_ns / 1e9,
        "times": [(start_ns + n * step_ns - origin_ns) / 1e9 for n in range(count)],
        "curves": curves,
    }
