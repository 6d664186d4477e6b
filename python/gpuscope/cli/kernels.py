"""`gpuscope kernels`."""

import argparse

from gpuscope.cli import _input, _output
from gpuscope.reports import counters, time

_TABLES = {
    "kernels": time.kernels,
    "copies": time.copies,
    "api_calls": time.api_calls,
    "ranges": time.ranges,
    "counters": counters.means,
}


def configure(parser: argparse.ArgumentParser) -> None:
    _input.add_arguments(parser)
    _output.add_arguments(parser)
    parser.epilog = (
        "--section copies, api_calls, ranges or counters lists those in place of kernels."
    )


def run(args: argparse.Namespace) -> int:
    with _input.opened(args) as trace:
        keys = [args.section or "kernels"]
        # An unknown section is reported with the names of all the real ones.
        sections = [_TABLES[key](trace, 30) for key in (keys if keys[0] in _TABLES else _TABLES)]
        if args.section is None and sections[0].frame.is_empty():
            # A file from Nsight Compute has kernels, but no timeline.
            measured = counters.means(trace, 30)
            sections = sections if measured.frame.is_empty() else [measured]
    _output.emit(sections, args)
    return 0
