"""The `--plot` option."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from gpuscope import UsageError
from gpuscope._common.output import Output
from gpuscope.cli import _destination
from gpuscope.reports.plots import canvas


def _picture(name: str) -> Path:
    try:
        canvas.check(Path(name))
    except UsageError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return Path(name)


def add_arguments(parser: argparse.ArgumentParser, what: str) -> None:
    parser.add_argument(
        "--plot", type=_picture, metavar="FILE", help=f"also draw {what}, as .png or .svg"
    )
    _destination.add_force(parser)


def output(args: argparse.Namespace, inputs: Sequence[Path]) -> Output:
    return Output(args.plot, canvas.PICTURE, args.force, inputs)
