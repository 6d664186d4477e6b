"""`gpuscope export`."""

import argparse

from gpuscope._common.sanitize import say
from gpuscope.cli import _destination, _input

# A browser tab has about 2 GB for the whole trace.
_LARGE_TIMELINE_BYTES = 10**9


def configure(parser: argparse.ArgumentParser) -> None:
    _destination.add_arguments(parser, "a folder for parquet and csv, and a file for the others")
    parser.add_argument(
        "--format",
        choices=["parquet", "csv", "perfetto", "folded"],
        help="default: perfetto for a .json or .json.gz path, folded for .folded, else parquet",
    )
    parser.add_argument(
        "--weight",
        choices=["time", "idle", "memory"],
        help="what folded stacks show: GPU time by range, or idle time or peak memory by stack",
    )
    parser.add_argument(
        "--objects",
        action="store_true",
        help="for perfetto: a track for each allocation, with its uses and idle stretches",
    )
    _input.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    _destination.check_free(args)
    with _input.opened(args) as trace:
        trace.export(
            args.output, args.format, weight=args.weight, objects=args.objects, force=args.force
        )
    say(f"wrote {args.output}")
    if args.output.stat().st_size > _LARGE_TIMELINE_BYTES:
        say("a browser may not open this much; --from and --to cut it")
    return 0
