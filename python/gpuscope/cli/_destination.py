"""The output of a command that writes files."""

import argparse
import os
from pathlib import Path

import gpuscope


def add_arguments(parser: argparse.ArgumentParser, what: str) -> None:
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="PATH", help=what)
    parser.add_argument("-f", "--force", action="store_true", help="replace it if it exists")


def check_free(args: argparse.Namespace) -> None:
    """Refuse before any long work, if the output would replace something."""
    output: Path = args.output
    taken = any(output.iterdir()) if output.is_dir() else output.exists()
    if taken and not args.force:
        raise gpuscope.WriteError(f"cannot write {output}: it exists. --force replaces it")


def check_not_input(args: argparse.Namespace, trace: "gpuscope.Trace") -> None:
    output: Path = args.output
    if output.exists() and any(p.exists() and os.path.samefile(p, output) for p in trace.paths):
        raise gpuscope.WriteError(f"cannot write {output}: it is one of the inputs")
