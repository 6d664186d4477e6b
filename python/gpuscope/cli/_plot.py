"""The `--plot` option."""

import argparse
from pathlib import Path

from gpuscope import UsageError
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
