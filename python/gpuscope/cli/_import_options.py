"""Options that settle what another tool's file leaves open."""

import argparse
from typing import Any


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options to a command that reads traces."""
    group = parser.add_argument_group("logs of nvidia-smi and dcgmi")
    group.add_argument(
        "--timezone",
        metavar="ZONE",
        help="the zone of a log's timestamps: UTC, UTC-08:00, Europe/Berlin or local",
    )
    group.add_argument(
        "--interval-ms",
        type=float,
        metavar="MS",
        help="the time between the readings of a log that has no timestamps",
    )


def keywords(args: argparse.Namespace) -> dict[str, Any]:
    """The arguments for `gpuscope.load`."""
    return {"timezone": args.timezone, "interval_ms": args.interval_ms}
