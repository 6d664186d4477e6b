"""`gpuscope kernels`."""

import argparse

from gpuscope.cli import _input, _output
from gpuscope.reports import time

_TABLES = {
    "kernels": time.kernels,
    "copies": time.copies,
    "api_calls": time.api_calls,
    "ranges": time.ranges,
}


def configure(parser: argparse.ArgumentParser) -> None:
    _input.add_arguments(parser)
    _output.add_arguments(parser)
    parser.epilog = "--section copies, api_calls or ranges lists those in place of kernels."


def run(args: argparse.Namespace) -> int:
    with _input.opened(args) as trace:
        keys = [args.section or "kernels"]
        # An unknown section is reported with the names of all the real ones.
        sections = [_TABLES[key](trace, 30) for key in (keys if keys[0] in _TABLES else _TABLES)]
    _output.emit(sections, args)
    return 0
