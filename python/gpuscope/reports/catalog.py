"""The list of sections. To add one, write a function from a trace to a `Section`, and list it.

It then has a `--section` name, a tab in the TUI, and a place in `report` and on the HTML page.
"""

from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from gpuscope import MissingDataError, Trace
from gpuscope.reports import (
    energy,
    findings,
    history,
    host,
    info,
    operators,
    performance,
    ranks,
    steps,
    time,
)
from gpuscope.reports.memory import fit, instant, replay, run
from gpuscope.reports.section import Section


class Entry(NamedTuple):
    build: Callable[[Trace], Section]
    tab: str | None
    """Its name in the TUI, if it is there."""
    report_rows: int = 0
    """How many rows `report` shows. With 0, it leaves the section out."""


TIME = {
    "kernels": Entry(time.kernels, "Kernels", 8),
    "functions": Entry(time.functions, "Functions"),
    "copies": Entry(time.copies, "Copies", 8),
    "api_calls": Entry(time.api_calls, "API calls", 5),
    "ranges": Entry(time.ranges, "Ranges", 8),
    "occupancy": Entry(performance.occupancy, "Occupancy"),
    "roofline": Entry(performance.roofline, "Roofline", 8),
    "idle": Entry(performance.idle, "Idle", 8),
    "stalls": Entry(host.stalls, "Stalls", 8),
    "slow_steps": Entry(host.slow_steps, None, 5),
    "counters": Entry(performance.counters, None, 16),
    "launch_delays": Entry(performance.launch_delays, None),
}
"""For `gpuscope kernels`, and the Kernels screen."""

MODEL = {
    "modules": Entry(operators.modules, "Modules", 16),
    "operators": Entry(operators.operators, "Operators", 8),
}
"""For `gpuscope operators`, and the Model screen."""

ENERGY = {
    "kernel_energy": Entry(energy.kernels, "Kernels", 8),
    "category_energy": Entry(energy.categories, "Categories"),
    "range_energy": Entry(energy.ranges, "Ranges"),
    "iterations": Entry(energy.iterations, "Iterations"),
    "period": Entry(energy.period, None),
    "energy": Entry(energy.summary, "GPUs"),
    "sensors": Entry(energy.sensors, "Sensors"),
}
"""For `gpuscope energy`, and the Energy screen."""

RANKS = {
    "ranks": Entry(ranks.summary, "Ranks", 8),
    "stragglers": Entry(ranks.stragglers, "Slow steps", 5),
    "chain": Entry(ranks.chain, "Chain", 5),
    "communicators": Entry(ranks.communicators, "Groups", 5),
    "bandwidth": Entry(ranks.bandwidth, "Bandwidth"),
    "pipeline": Entry(ranks.pipeline, "Pipeline", 8),
    "hang": Entry(ranks.hang, "Hang", 8),
}
"""For `gpuscope ranks`, a job of several GPUs, and the Ranks screen."""


def _energy(trace: Trace) -> Section:
    try:
        return energy.summary(trace)
    except MissingDataError as error:
        return Section("energy", "Energy", notes=(str(error),))


def _memory(trace: Trace, *, explained: bool) -> list[Section]:
    try:
        sites = replace(instant.call_sites(instant.Focus.on(trace)), top=5)
    except MissingDataError as error:
        return [Section("memory", "Memory", notes=(str(error),))]
    if not explained:
        return [run.summary(trace), sites]
    failures = replace(replay.failures(trace), top=3)
    is_full = failures.frame.height and failures.frame.filter("fatal", cause="capacity").height
    return [run.summary(trace), failures, *([fit.ways_out(trace)] if is_full else []), sites]


def _is_parallel(trace: Trace) -> bool:
    return len(trace.ranks) > 1 or (trace.gpu_time()["comm_ns"] > 0).sum() > 1


def report(trace: Trace, only: Container[str] | None = None) -> list[Section]:
    """Every section that the trace has data for, and a note on each kind that it lacks.

    With `only`, it has the summaries, and just those of the other sections.
    """

    def listed(entries: Mapping[str, Entry]) -> Iterator[Section]:
        for key, entry in entries.items():
            with suppress(MissingDataError):
                wanted = entry.report_rows and (only is None or key in only)
                if wanted and (section := entry.build(trace)).frame.height:
                    yield replace(section, top=entry.report_rows)

    totals = _energy(trace)
    return [
        *filter(None, [history.of(trace)]),
        steps.summary(trace),
        steps.breakdown(trace),
        findings.ranked(trace, 3),
        *listed(MODEL if operators.are_described(trace) else {}),
        info.run(trace),
        time.gpu_time(trace),
        *listed(TIME),
        *_memory(trace, explained=only is None),
        totals,
        *listed(ENERGY if totals.frame.height and totals.frame["kernel_j"].count() else {}),
        *listed(RANKS if _is_parallel(trace) else {}),
    ]
