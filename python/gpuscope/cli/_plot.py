"""The `--plot` option."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from gpuscope._common.output import Output
from gpuscope.cli import _destination
from gpuscope.reports.plots import canvas


def add_arguments(parser: argparse.ArgumentParser, what: str) -> None:
    parser.add_argument(
        "--plot", type=canvas.parse_path, metavar="FILE", help=f"also draw {what}, as .png or .svg"
    )
    _destination.add_force(parser)


def output(args: argparse.Namespace, inputs: Sequence[Path]) -> Output:
    return Output(args.plot, canvas.PICTURE, args.force, inputs)
