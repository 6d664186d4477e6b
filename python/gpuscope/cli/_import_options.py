"""Options that settle what another tool's file leaves open."""

import argparse
from typing import Any


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options to a command that reads traces."""


def keywords(args: argparse.Namespace) -> dict[str, Any]:
    """The arguments for `gpuscope.load`."""
    return {}
