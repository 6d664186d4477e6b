"""The options that keep a command polite on a shared machine."""

import argparse
import os
from contextlib import suppress

import gpuscope
from gpuscope._common.units import parse_size
from gpuscope._engine.limits import thread_count
from gpuscope.cli import _ulimits


def add_limits(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("resources")
    group.add_argument("--threads", type=int, metavar="N", help="default: the usable CPUs, up to 8")
    group.add_argument(
        "--memory-limit",
        type=parse_size,
        metavar="SIZE",
        help="such as 2G: use fewer threads to stay under it, and stop rather than exceed it",
    )


def apply_limits(args: argparse.Namespace) -> None:
    gpuscope.set_limits(threads=args.threads, memory_bytes=args.memory_limit)
    if (most := _ulimits.fit()) and thread_count() > most:
        gpuscope.set_limits(threads=most, memory_bytes=args.memory_limit)


def size_polars(arguments: list[str]) -> None:
    """polars sizes its pools as it is imported, which a command's own parser needs it to be."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    add_limits(parser)
    with suppress(argparse.ArgumentError):
        apply_limits(parser.parse_known_args(arguments)[0])
    os.environ.setdefault("POLARS_MAX_THREADS", str(thread_count()))
