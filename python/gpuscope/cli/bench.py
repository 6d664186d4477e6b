"""`gpuscope bench`. It prints plain text, so that it works on a GPU node that has no polars."""

import argparse
from pathlib import Path

from gpuscope import bench
from gpuscope._common.output import Output
from gpuscope._common.sanitize import say
from gpuscope._common.signals import unwinding
from gpuscope._core import mask_secrets
from gpuscope.bench._jobs import BUILT_IN, Command
from gpuscope.bench._runner import chosen_jobs
from gpuscope.cli import _destination
from gpuscope.reports import text

FAILED = 1


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "gpuscope bench [options]\n       gpuscope bench compare FILE [FILE ...]"
    add = parser.add_argument
    add("--suite", metavar="FILE", help="your own jobs in TOML, in place of the built-in ones")
    add(
        "-o",
        "--output",
        type=Path,
        default="bench.json",
        metavar="PATH",
        help="default: bench.json",
    )
    _destination.add_force(parser)
    add("--only", metavar="JOB", help=f"some of the jobs, such as {','.join(list(BUILT_IN)[:2])}")
    add("--list", action="store_true", help="check the suite and list its jobs, but run nothing")
    add("--device", metavar="N", help="the GPUs as in `nvidia-smi -L`, such as 0 or 0,1")
    add(
        "--seconds",
        type=float,
        default=1.0,
        help="how long each built-in case is measured (default: 1)",
    )
    add("--label", metavar="NAME", help="the machine's name in tables (default: its GPU and host)")
    add("--host", metavar="NAME", help="store this in place of the host's name; '' for none")
    parser.epilog = "Then: gpuscope bench compare bench.json reference"


def _row(time: str, spread: str, memory: str, energy: str, rate: str, job: str) -> str:
    return f"{time:>8} {spread:>7} {memory:>9} {energy:>8} {rate:>12}  {text.printable(job)}"


def _line(one: bench.Measurement) -> str:
    job = f"{one.job}: {one.case}" if one.case else one.job
    if one.median_ns is None:
        return _row(one.status, "", "", "", "", f"{job}: {one.message}")
    spread = None if one.stddev_ns is None else one.stddev_ns / one.median_ns
    rate = text.rate(one.bytes_per_s) if one.bytes_per_s else text.flop_rate(one.flops_per_s)
    figures = text.percent(spread), text.size(one.peak_bytes), text.energy(one.energy_j), rate
    return _row(text.duration(one.median_ns), *figures, job)


def _warn(machine: bench.Machine) -> None:
    if machine.gpu is None:
        say("warning: no GPU was found, so only time is measured")
    elif machine.shared:
        say("warning: the GPU is busy with other work")


# Jobs have process groups of their own, so a signal to ours must leave time to end them.
@unwinding()
def run(args: argparse.Namespace) -> int:
    only = args.only and [name.strip() for name in args.only.split(",")]
    jobs = chosen_jobs(args.suite, only)
    if args.list:
        for job in jobs:
            what = job.line if isinstance(job, Command) else job.summary
            print(text.printable(f"{job.name:<12} {mask_secrets(what)}"))
        return 0
    _destination.check_free(args)
    Output(args.output, force=args.force, inputs=[Path(args.suite)] if args.suite else []).check()

    def keep(result: bench.Result) -> None:
        """Saved after every case, so that a job that is killed leaves what it has measured."""
        result.save(args.output, force=args.force)
        if result.measurements:
            print(_line(result.measurements[-1]), flush=True)
            return
        _warn(result.machine)
        print(text.printable(result.machine.label))
        print(_row("median", "spread", "memory", "energy", "rate", "job"), flush=True)

    result = bench.run(
        args.suite,
        only=only,
        devices=args.device and args.device.split(","),
        seconds=args.seconds,
        label=args.label,
        host=args.host,
        on_progress=keep,
    )
    print(f"\nWrote {args.output}. Next: gpuscope bench compare {args.output} reference")
    statuses = {one.status for one in result.measurements}
    return FAILED if "failed" in statuses or "ok" not in statuses else 0
