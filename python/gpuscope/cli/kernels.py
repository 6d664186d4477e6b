"""`gpuscope kernels`."""

import argparse
from collections.abc import Callable
from functools import partial

from gpuscope import Trace, UsageError
from gpuscope.cli import _input, _output, _plot, _roofs
from gpuscope.reports import counters, performance, time
from gpuscope.reports.plots import roofline
from gpuscope.reports.plots.time import draw
from gpuscope.reports.section import Section

_TABLES: dict[str, Callable[[Trace, int], Section]] = {
    "kernels": time.kernels,
    "copies": time.copies,
    "api_calls": time.api_calls,
    "ranges": time.ranges,
    "counters": counters.means,
    "idle": performance.idle,
    "launch_delays": performance.launch_delays,
    "occupancy": performance.occupancy,
}


def configure(parser: argparse.ArgumentParser) -> None:
    _input.add_arguments(parser)
    _output.add_arguments(parser)
    _plot.add_arguments(parser, "the table as bars, under how busy the GPU was")
    _roofs.add_arguments(parser)
    others = ", ".join([*_TABLES, "roofline"][1:])
    parser.epilog = f"In place of kernels, --section lists one of: {others}."


def run(args: argparse.Namespace) -> int:
    tables = dict(_TABLES)
    tables["roofline"] = partial(performance.roofline, roofs=args.roofs)
    key = args.section or ("roofline" if args.roofs else "kernels")
    _output.check_section(key, tables)
    if args.roofs and key != "roofline":
        raise UsageError(f"--roofs is for the section roofline, and not for {key}")
    with _input.opened(args) as trace:
        section = tables[key](trace, 30)
        if args.section is None and section.frame.is_empty():
            # A file from Nsight Compute has kernels, but no timeline.
            measured = counters.means(trace, 30)
            section = section if measured.frame.is_empty() else measured
        if args.plot and key == "roofline":
            roofline.draw(_plot.output(args, trace.paths), section.frame, args.top)
        elif args.plot:
            draw(_plot.output(args, trace.paths), trace, section, args.top)
    _output.emit([section], args)
    return 0
