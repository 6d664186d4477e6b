"""`gpuscope capture`."""

import argparse
import shlex

from gpuscope._common.sanitize import say
from gpuscope.recording._capture import capture
from gpuscope.recording._options import seconds


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("traces", nargs="+", metavar="TRACE", help="a file, a folder or a glob")
    parser.add_argument(
        "--duration", type=seconds, default=5.0, metavar="SECONDS", help="default: 5s"
    )
    parser.epilog = "It works from any host that sees the trace, for those who may write it."


def run(args: argparse.Namespace) -> int:
    capture(args.traces, args.duration)
    say(f"done. Next: gpuscope report {shlex.join(args.traces)}")
    return 0
