"""`gpuscope tune`."""

import argparse
import os
import shutil
import sys
from dataclasses import asdict
from pathlib import Path

from gpuscope._common.units import parse_share
from gpuscope.cli import _output
from gpuscope.errors import UsageError
from gpuscope.recording._job import Supervisor, pass_on
from gpuscope.reports.tuning import sections
from gpuscope.tuning import Curve, Report, Run, Tuner
from gpuscope.tuning._goal import OBJECTIVES, Goal
from gpuscope.tuning._runs import read_runs
from gpuscope.tuning._search import STRATEGIES

_CLOCK_STEP_MHZ = 15


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "gpuscope tune [options] -- COMMAND [ARGUMENT ...]"
    add = parser.add_argument
    add("command", nargs=argparse.REMAINDER, help="the job, unmodified")
    add(
        "--apply",
        action="store_true",
        help="search, and lock the best clocks while the job runs; this needs root, and "
        "affects everyone on the GPU. Without it, clocks are only read",
    )
    add("--objective", choices=OBJECTIVES, default="energy", help="what to minimise")
    add(
        "--max-slowdown",
        type=parse_share,
        metavar="PART",
        help="default: 5%% for energy, and no limit for edp and ed2p",
    )
    add(
        "--min-saving",
        type=parse_share,
        default=0.1,
        metavar="PART",
        help="the energy that --objective time must save (default: 10%%)",
    )
    add("--strategy", choices=list(STRATEGIES), default="local", help="how --apply searches")
    add("--device", metavar="N", help="the job's GPUs as in `nvidia-smi -L`, such as 0 or 0,1")
    add(
        "--window",
        type=float,
        default=5.0,
        metavar="SECONDS",
        help="the length of a measurement: five iterations or more (default: 5)",
    )
    add(
        "--runs",
        type=Path,
        metavar="CSV",
        help="predict from measured runs, with the columns sm_clock_mhz, seconds, joules and "
        "optionally memory_clock_mhz; no command is needed then",
    )
    _output.add_arguments(parser)


def _from_runs(runs: list[Run], goal: Goal) -> Report:
    """Predictions between the lowest and the highest measured clock."""
    report, curve = Report(), Curve.fit(runs)
    measured = [round(run.sm_clock_mhz) for run in runs]
    sms = sorted({*measured, *range(max(measured), min(measured), -_CLOCK_STEP_MHZ)})
    memories = {round(run.memory_clock_mhz) if run.memory_clock_mhz else None for run in runs}
    report.advise(curve, dict.fromkeys(memories, sms), goal)
    return report


def run(args: argparse.Namespace) -> int:
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    limit = 0.05 if args.max_slowdown is None and args.objective == "energy" else args.max_slowdown
    goal = Goal(args.objective, limit, args.min_saving)
    runs = read_runs(args.runs) if args.runs else None
    if not command:
        if runs is None or args.apply:
            raise UsageError("name the job to tune: gpuscope tune -- python train.py")
        _output.emit(sections(_from_runs(runs, goal), from_runs=True), args)
        return 0

    tuner = Tuner(
        apply=args.apply,
        strategy=args.strategy,
        devices=args.device and args.device.split(","),
        window_s=args.window,
        runs=runs,
        **asdict(goal),
    )
    if shutil.which(command[0]) is None:
        raise UsageError(f"{command[0]}: no such command")
    with Supervisor() as supervisor, tuner:
        status = supervisor.run(command, os.environ)
    if tuner.report.predictions or tuner.report.applied:
        _output.emit(sections(tuner.report, from_runs=runs is not None), args)
    sys.stdout.flush()
    return pass_on(status)
