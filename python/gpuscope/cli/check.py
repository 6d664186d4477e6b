"""`gpuscope check`."""

import argparse

import polars as pl

from gpuscope._findings import RULES, SEVERITIES
from gpuscope._findings.needs import missing
from gpuscope.cli import _gates, _input, _output
from gpuscope.reports import findings


def _names(text: str) -> list[str]:
    names = [name.strip() for name in text.split(",")]
    for name in names:
        if name not in (*SEVERITIES, *RULES):
            choices = ", ".join((*SEVERITIES, *RULES))
            raise argparse.ArgumentTypeError(f"{name!r} is none of: {choices}")
    return names


def configure(parser: argparse.ArgumentParser) -> None:
    _input.add_arguments(parser)
    _output.add_arguments(parser)
    _input.add_roofs(parser)
    parser.add_argument(
        "--fail-on",
        type=_names,
        action="extend",
        default=[],
        metavar="WHAT",
        help="exit with 1 on a finding of this severity or worse (error, warning, info), or of "
        "this rule. Several may be given, with commas",
    )


def _matches(names: list[str]) -> pl.Expr:
    mildest = max((SEVERITIES.index(name) for name in names if name in SEVERITIES), default=-1)
    severities = list(SEVERITIES[: mildest + 1])
    return pl.col("rule").is_in(names) | pl.col("severity").is_in(severities)


def run(args: argparse.Namespace) -> int:
    with _input.opened(args) as trace:
        found = findings.ranked(trace, 20, roofs=args.roofs)
    _output.emit([found], args)
    failed = found.frame.filter(_matches(args.fail_on))["rule"].unique(maintain_order=True)
    lost = _gates.lost_data(trace)
    return _gates.status(
        failures=[f"the check failed on {', '.join(failed)}"] if len(failed) else [],
        obstacles={name: lost or missing(trace, name) for name in args.fail_on},
    )
