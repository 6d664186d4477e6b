"""`gpuscope info`."""

import argparse

from gpuscope.cli import _input, _output
from gpuscope.reports import info


def configure(parser: argparse.ArgumentParser) -> None:
    _input.add_arguments(parser)
    _output.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    with _input.opened(args, warn=False) as trace:
        sections = [info.run(trace), info.tables(trace), info.processes(trace), info.devices(trace)]
        sections.append(info.diagnostics(trace.diagnostics.collect()))
    _output.emit(sections, args)
    return 0
