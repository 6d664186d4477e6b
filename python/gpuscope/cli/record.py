"""`gpuscope record`."""

import argparse

from gpuscope.errors import UsageError
from gpuscope.recording import _options


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "gpuscope record [-o PATH] [options] -- COMMAND [ARGUMENT ...]"
    parser.add_argument("command", nargs=argparse.REMAINDER, help="the job, unmodified")
    parser.add_argument(
        "-o",
        "--output",
        default="trace.bin",
        metavar="PATH",
        help="default: trace.bin; %%h, %%p and %%r become the host, the process id and the rank",
    )
    parser.add_argument("-f", "--force", action="store_true", help="replace an existing trace")
    _options.add_flags(parser)


def run(args: argparse.Namespace) -> int:
    # These need Linux, and `--help` should work anywhere.
    from gpuscope.recording._job import pass_on
    from gpuscope.recording._launch import launch

    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not command:
        raise UsageError("name the job to record: gpuscope record -o trace.bin -- python train.py")
    return pass_on(launch(command, args.output, _options.from_flags(args), force=args.force))
