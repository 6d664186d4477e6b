"""`gpuscope energy`."""

import argparse

from gpuscope import Trace
from gpuscope.cli import _input, _output, _plot
from gpuscope.reports import energy
from gpuscope.reports.plots.energy import draw
from gpuscope.reports.section import Section

_TOP = 30


def configure(parser: argparse.ArgumentParser) -> None:
    _input.add_arguments(parser)
    _output.add_arguments(parser)
    _plot.add_arguments(parser, "power over time and the energy of kernels")
    parser.epilog = "--section iterations lists every iteration, and --section sensors every mark."


def _sections(trace: Trace, wanted: str | None) -> list[Section]:
    if wanted in ("period", "iterations"):
        return energy.iterations(trace, _TOP)
    if wanted == "sensors":
        return [energy.sensors(trace, _TOP)]
    totals = energy.summary(trace)
    if wanted == "range_energy":
        return [energy.ranges(trace, _TOP)]
    if wanted == "energy":
        return [totals]
    if wanted == "kernel_energy":
        return [energy.kernels(trace, _TOP)]
    period, every = energy.iterations(trace, _TOP)
    if totals.frame["kernel_j"].is_null().all():
        usual = [energy.sensors(trace, _TOP), totals, period]
    else:
        ranges = energy.ranges(trace, 10)
        usual = [
            energy.kernels(trace, _TOP),
            totals,
            period,
            *([ranges] if ranges.frame.height else []),
        ]
    # An unknown section is reported with the names of the real ones.
    return [*usual, every] if wanted else usual


def run(args: argparse.Namespace) -> int:
    with _input.opened(args) as trace:
        sections = _sections(trace, args.section)
        if args.plot:
            draw(_plot.output(args, trace.paths), trace, args.top)
    _output.emit(sections, args)
    return 0
