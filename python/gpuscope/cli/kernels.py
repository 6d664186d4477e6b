"""`gpuscope kernels`."""

import argparse

from gpuscope import UsageError
from gpuscope._engine.arguments import check_name
from gpuscope.cli import _input, _output, _plot
from gpuscope.reports import performance, series
from gpuscope.reports.catalog import TIME
from gpuscope.reports.plots import picture, roofline


def configure(parser: argparse.ArgumentParser) -> None:
    _input.add_arguments(parser)
    _output.add_arguments(parser)
    _plot.add_arguments(parser, "the table as bars, under how busy the GPU was")
    _input.add_roofs(parser)
    others = ", ".join([*TIME][1:])
    parser.epilog = f"In place of kernels, --section lists one of: {others}."


def run(args: argparse.Namespace) -> int:
    key = args.section or ("roofline" if args.roofs else "kernels")
    check_name("section", key, TIME)
    if args.roofs and key != "roofline":
        raise UsageError(f"--roofs is for the section roofline, and not for {key}")
    with _input.opened(args) as trace:
        section = performance.roofline(trace, args.roofs) if args.roofs else TIME[key].build(trace)
        if args.section is None and section.frame.is_empty():
            # A file from Nsight Compute has kernels, but no timeline.
            measured = performance.counters(trace)
            section = section if measured.frame.is_empty() else measured
        if args.plot and key == "roofline":
            roofline.draw(_plot.output(args, trace.paths), section.frame, args.top)
        elif args.plot:
            picture.draw(_plot.output(args, trace.paths), trace, series.BUSY, section, args.top)
    _output.emit([section], args)
    return 0
