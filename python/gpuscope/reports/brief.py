"""The report in one screen: the steps, what to fix, and a few lines on everything else."""

from collections.abc import Iterator
from dataclasses import replace

import polars as pl

from gpuscope import Trace
from gpuscope.reports import headlines, performance, text
from gpuscope.reports.catalog import report
from gpuscope.reports.memory.paths import NO_STACK
from gpuscope.reports.section import Section

_FIRST = ("history", "steps", "step_breakdown", "findings")
_LISTED = ("kernels", "operators", "stalls", "counters", "ranks", "communicators", "hang")
_NAME_WIDTH = 48
_COUNTERS = 8
# Stalls that cost less of the GPU's time are left to their own table.
_LEAST_STALL = 0.02
_MORE = (
    "`gpuscope check` lists every finding, --all prints every table, and --html FILE has charts."
)

_Sections = dict[str, Section]


def of(trace: Trace) -> list[Section]:
    sections = report(trace, _LISTED)
    found = {section.key: section for section in sections}
    shown = [found[key] for key in _FIRST if key in found]
    if "kernels" not in found and "counters" in found:
        # A file from Nsight Compute has only these.
        both = performance.roofline(trace), found["counters"]
        shown += [replace(one, top=_COUNTERS) for one in both if one.frame.height]
    topics = {
        "Time": _time(trace, found),
        "Memory": _memory(trace, found),
        "Energy": _energy(found),
        "Ranks": _ranks(found),
        "Missing": _missing(found),
        "Run": _run(found["run"]),
    }
    lines = [(title, words) for title, parts in topics.items() if (words := " ".join(parts))]
    return shown + [
        Section(title.lower(), title, summary=(words,), tight=True)
        for title, words in [*lines, ("More", _MORE)]
    ]


def _first(section: Section, column: str) -> str:
    """A column's value in the first row."""
    return text.abridged(section.cell(column, section.frame[column][0]), _NAME_WIDTH)


def _see(*commands: str) -> str:
    return f"See {' and '.join(f'`gpuscope {command}`' for command in commands)}."


def _time(trace: Trace, found: _Sections) -> Iterator[str]:
    if not (kernels := found.get("kernels")):
        return
    more = ["kernels", *["operators"] * ("operators" in found)]
    name, share = _first(kernels, "name"), _first(kernels, "share")
    if kernels.frame.height > 1:
        yield f"Of {kernels.frame.height:,} kernels, {name} has the most of their time: {share}."
    else:
        yield f"The only kernel is {name}, with a median of {_first(kernels, 'median_ns')}."
    stalls = found.get("stalls")
    if stalls and stalls.frame["call_site"][0]:
        steps_ns = trace.step_summary().select((pl.col("count") * pl.col("mean_ns")).max()).item()
        if stalls.frame["idle_ns"][0] > _LEAST_STALL * (steps_ns or 0):
            site, idle = _first(stalls, "call_site"), _first(stalls, "idle_ns")
            yield f"The GPU waited longest for {site}: {idle} in all."
            more[0] = "kernels --section stalls"
    yield _see(*more)


def _memory(trace: Trace, found: _Sections) -> Iterator[str]:
    if found["memory"].frame.is_empty():
        return
    fullest = headlines.fullest_first(trace)
    row = fullest.row(0, named=True)
    peak, reserved = (text.size(row[f"peak_{level}_bytes"]) for level in ("allocated", "reserved"))
    words = f"{peak} at the peak" + f", with {reserved} reserved" * (
        reserved not in (peak, text.UNKNOWN)
    )
    if fullest.height > 1:
        words += f", on rank {row['rank']}, GPU {text.cell('device', row['device'])}"
    yield f"{words}."
    if failures := int(fullest["failures"].sum()):
        yield f"{text.counted(failures, 'allocation')} failed."
    if (sites := found["call_sites"]).frame.height:
        held = sites.frame.group_by("site", maintain_order=True).agg(pl.sum("size_bytes"))
        site, size_bytes = held.row(held["size_bytes"].arg_max() or 0)
        if site != NO_STACK:
            when = " at the failure" * ("failure" in sites.title)
            site = text.abridged(text.shown("call_site", site), _NAME_WIDTH)
            yield f"{site} holds the most{when}: {text.size(size_bytes)}."
    yield _see("memory")


def _energy(found: _Sections) -> Iterator[str]:
    if (section := found["energy"]).frame.is_empty():
        return
    metered = section.frame.drop_nulls("total_j")
    total, watts = float(metered["total_j"].sum()), metered.select(pl.mean("mean_power_w")).item()
    # Ranks may share a GPU, and then each has a part of its power.
    each = (" a rank" if metered["rank"].is_unique().all() else " a GPU") * (metered.height > 1)
    yield f"{text.energy(total)} measured in the whole run, at a mean of {text.power(watts)}{each}."
    if total and not metered["idle_j"].has_nulls():
        yield f"About {float(metered['idle_j'].sum()) / total:.0%} of it went outside kernels."
    yield _see("energy")


def _missing(found: _Sections) -> Iterator[str]:
    kinds = {
        "gpu_time": "timeline of kernels",
        "memory": "memory events",
        "energy": "usable power readings",
    }
    if absent := [kind for key, kind in kinds.items() if found[key].frame.is_empty()]:
        *others, last = absent
        yield f"This trace has no {', '.join(others)}{' or ' * bool(others)}{last}."
        yield "--all says why, and how to record more."


def _ranks(found: _Sections) -> Iterator[str]:
    communicates = "communicators" in found or "hang" in found
    if communicates and (section := found.get("ranks") or found.get("hang")):
        # A verdict that is a finding has been said already.
        said = " ".join(found["findings"].frame["message"].head(found["findings"].top or 0))
        yield from (
            "The verdict is among the findings." if note in said else note
            for note in section.notes[:1]
        )
        yield _see("ranks")


def _run(run: Section) -> Iterator[str]:
    row = run.frame.row(0, named=True)
    facts = [
        row["span_ns"] and text.duration(row["span_ns"]),
        row["rank_count"] > 1 and f"{row['rank_count']:,} ranks",
        row["gpu"],
        row["began"],
        row["command"] and text.cut(row["command"], 2 * _NAME_WIDTH),
    ]
    yield ", ".join(filter(None, facts))
