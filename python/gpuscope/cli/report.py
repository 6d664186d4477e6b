"""`gpuscope report`."""

import argparse

from gpuscope.cli import _input, _output
from gpuscope.reports.overview import report


def configure(parser: argparse.ArgumentParser) -> None:
    _input.add_arguments(parser)
    _output.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    with _input.opened(args) as trace:
        sections = report(trace)
    _output.emit(sections, args)
    return 0
