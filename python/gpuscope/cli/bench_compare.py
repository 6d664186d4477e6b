"""`gpuscope bench compare`."""

import argparse
from pathlib import Path

from gpuscope import bench
from gpuscope.bench._compare import read_all
from gpuscope.cli import _output, _plot
from gpuscope.reports import machines
from gpuscope.reports.plots.machines import draw


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "results",
        nargs="+",
        metavar="FILE",
        help="a file from `gpuscope bench`, or `reference`. The first is the baseline",
    )
    _plot.add_arguments(parser, "grouped bars of time and energy")
    _output.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    results = read_all(args.results)
    frame = bench.compare(results)
    wide = _output.for_people(args)
    if args.plot:
        labels = [result.machine.label for result in results]
        draw(frame, labels, _plot.output(args, [*map(Path, args.results)]))
    _output.emit(machines.sections(results, frame, wide=wide), args)
    return 0
