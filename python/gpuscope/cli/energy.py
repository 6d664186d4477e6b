"""`gpuscope energy`."""

import argparse
from dataclasses import replace

import polars as pl

from gpuscope import Trace
from gpuscope._engine.arguments import check_name
from gpuscope.cli import _input, _output, _plot
from gpuscope.reports import energy, operators, series, text
from gpuscope.reports.catalog import ENERGY
from gpuscope.reports.plots import picture
from gpuscope.reports.section import Section


def configure(parser: argparse.ArgumentParser) -> None:
    _input.add_arguments(parser)
    _output.add_arguments(parser)
    _plot.add_arguments(parser, "power over time and the energy of kernels")
    parser.epilog = "--section iterations lists every iteration, and --section sensors every mark."


def _sections(trace: Trace, wanted: str | None, for_people: bool) -> list[Section]:
    if wanted in ("period", "iterations", "sensors"):
        return [ENERGY[wanted].build(trace)]
    totals = energy.summary(trace)
    if wanted:
        check_name("section", wanted, ENERGY)
        return [ENERGY[wanted].build(trace)]
    if totals.frame["kernel_j"].is_null().all():
        return [energy.sensors(trace), totals, energy.period(trace)]
    ranges = replace(energy.ranges(trace), top=10)
    kernels, categories = energy.kernels(trace), energy.categories(trace)
    rest = [energy.period(trace), *[ranges][: ranges.frame.height]]
    if for_people:
        return [totals, *operators.each_phase(categories), kernels, *rest]
    # CSV holds the first table.
    return [kernels, totals, *rest, categories]


def _draw(trace: Trace, args: argparse.Namespace) -> None:
    totals = energy.summary(trace).frame
    title = f"Power: {text.energy(float(totals['total_j'].sum()))} in all, measured"
    power = series.POWER._replace(title=title)
    # The total leaves out any other job that a long power log holds, so the curve does too.
    start_ns, end_ns = totals.select(pl.min("start_ns"), pl.max("end_ns")).row(0)
    picture.draw(
        _plot.output(args, trace.paths),
        trace.select(start_ns=start_ns, end_ns=end_ns + 1),
        power,
        energy.kernels(trace),
        args.top,
    )


def run(args: argparse.Namespace) -> int:
    with _input.opened(args) as trace:
        sections = _sections(trace, args.section, _output.for_people(args))
        if args.plot:
            _draw(trace, args)
    _output.emit(sections, args)
    return 0
