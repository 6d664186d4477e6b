"""`gpuscope operators`."""

import argparse

from gpuscope.cli import _input, _output
from gpuscope.reports import operators, steps


def configure(parser: argparse.ArgumentParser) -> None:
    _input.add_arguments(parser)
    _output.add_arguments(parser)
    parser.add_argument("--unfold", action="store_true", help="show each numbered layer alone")


def run(args: argparse.Namespace) -> int:
    with _input.opened(args) as trace:
        sections = [operators.operators(trace), operators.modules(trace, not args.unfold)]
        if _output.for_people(args) and args.section is None:
            sections = [part for section in sections for part in operators.each_phase(section)]
        # CSV holds the first table.
        sections.insert(2 if args.format == "csv" else 0, steps.summary(trace))
    _output.emit(sections, args)
    return 0
