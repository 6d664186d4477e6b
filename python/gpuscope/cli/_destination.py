"""The output of a command that writes files."""

import argparse
from pathlib import Path

import gpuscope


def add_arguments(parser: argparse.ArgumentParser, what: str) -> None:
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="PATH", help=what)
    add_force(parser)


def add_force(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-f", "--force", action="store_true", help="replace whatever file is at the output's path"
    )


def check_free(args: argparse.Namespace) -> None:
    """Refuse before any long work, if the output would replace something."""
    output: Path = args.output
    taken = any(output.iterdir()) if output.is_dir() else output.exists()
    if taken and not args.force:
        raise gpuscope.WriteError(f"cannot write {output}: it exists. --force replaces it")
