"""`gpuscope convert`."""

import argparse

from gpuscope._common.sanitize import say
from gpuscope.cli import _destination, _input
from gpuscope.reports import text


def configure(parser: argparse.ArgumentParser) -> None:
    _destination.add_arguments(parser, "the trace to write")
    _input.add_arguments(parser)
    parser.epilog = "Several inputs, such as the ranks of a job and its power log, become one file."


def run(args: argparse.Namespace) -> int:
    _destination.check_free(args)
    with _input.opened(args) as trace:
        trace.save(args.output, force=args.force)
    size = text.size(args.output.stat().st_size)
    say(f"wrote {args.output} ({size})")
    return 0
