"""`gpuscope record`."""

import argparse
import re

from gpuscope.errors import UsageError
from gpuscope.recording._accesses import LEVELS, Accesses

_UNIT_S = {"ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_SEPARATE_S = 10.0


def _seconds(text: str) -> float:
    found = re.fullmatch(r"(\d{1,6}(?:\.\d*)?|\.\d+)\s*(ms|s|m|h)?", text.strip())
    if not found:
        raise argparse.ArgumentTypeError(f"{text!r} is not a time such as 2.5, 300ms or 10m")
    return float(found[1]) * _UNIT_S[found[2] or "s"]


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
    when = parser.add_argument_group("when to record")
    when.add_argument(
        "--delay",
        type=_seconds,
        default=0.0,
        metavar="SECONDS",
        help="start this long into the job",
    )
    when.add_argument(
        "--duration", type=_seconds, metavar="SECONDS", help="stop after this; the job runs on"
    )
    what = parser.add_argument_group("what to record")
    what.add_argument(
        "--no-tensors", action="store_true", help="leave out PyTorch's and CuPy's pools"
    )
    what.add_argument(
        "--operators",
        action="store_true",
        help="attribute kernels to PyTorch's operators and modules, at some cost in speed",
    )
    what.add_argument(
        "--counters",
        action="store_true",
        help="read occupancy, memory traffic and FLOPs at a few launches of each kernel",
    )
    what.add_argument(
        "--separate-energy",
        type=_seconds,
        nargs="?",
        const=_SEPARATE_S,
        metavar="SECONDS",
        help="slow a steady loop for a while, unevenly, to tell its kernels' energy apart "
        f"(default: {_SEPARATE_S:g} s)",
    )
    what.add_argument(
        "--sensors-only",
        action="store_true",
        help='only power, energy and clocks, around any command; `echo LABEL > "$GPUSCOPE_MARKS"` '
        "adds a mark",
    )
    touched = parser.add_argument_group("which memory is used (distorts times and energy)")
    touched.add_argument(
        "--accesses",
        choices=LEVELS,
        metavar="LEVEL",
        help="args: the objects that each kernel is given; objects: those that it reads and "
        "writes; addresses: which parts, and how often",
    )
    touched.add_argument(
        "--kernel",
        action="append",
        default=[],
        metavar="TEXT",
        help="patch only kernels whose names hold this; repeat it for several",
    )
    touched.add_argument(
        "--every-launch",
        type=int,
        default=1,
        metavar="N",
        help="count addresses in one in N launches of each kernel",
    )
    touched.add_argument(
        "--every-block", type=int, default=1, metavar="N", help="count addresses in one in N blocks"
    )


def run(args: argparse.Namespace) -> int:
    # These need Linux, and `--help` should work anywhere.
    from gpuscope.recording._job import pass_on
    from gpuscope.recording._launch import Options, launch

    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not command:
        raise UsageError("name the job to record: gpuscope record -o trace.bin -- python train.py")
    if args.duration == 0:
        raise UsageError("--duration must be more than zero")
    if args.sensors_only and (args.operators or args.separate_energy is not None):
        raise UsageError("--operators and --separate-energy need kernels, so not --sensors-only")
    if args.counters and args.sensors_only:
        raise UsageError("--counters needs kernels, so not --sensors-only")
    if args.accesses and (args.counters or args.sensors_only or args.separate_energy is not None):
        raise UsageError(
            "--accesses goes with none of --counters, --separate-energy and --sensors-only"
        )
    options = Options(
        force=args.force,
        tensors=not args.no_tensors,
        operators=args.operators,
        sensors_only=args.sensors_only,
        delay_s=args.delay,
        duration_s=args.duration,
        separate_energy_s=args.separate_energy,
        counters=args.counters,
        accesses=Accesses(args.accesses, tuple(args.kernel), args.every_launch, args.every_block),
    )
    return pass_on(launch(command, args.output, options))
