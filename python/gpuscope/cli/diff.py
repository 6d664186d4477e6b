"""`gpuscope diff`."""

import argparse
from dataclasses import dataclass

import polars as pl

import gpuscope
from gpuscope._common.units import parse_share
from gpuscope._diff import BASES, NOISE
from gpuscope.cli import _gates, _input, _output
from gpuscope.reports import changes

_METRIC = pl.col("metric")
# The host's time matters where it shows in the wall time, so it counts only on request.
_HOST = _METRIC.is_in(["host_ns", "idle_ns"])
# Operators and modules are sums of kernels, and a new name is no regression.
_USUAL = ~_HOST & pl.col("kind").is_in(changes.KINDS)
_GATES = {
    "time": _USUAL & _METRIC.str.ends_with("_ns"),
    "memory": _METRIC.str.ends_with("_bytes"),
    "energy": _METRIC.str.ends_with("_j"),
    "host": _HOST,
    **{kind: _USUAL & (pl.col("kind") == kind) for kind in changes.KINDS},
    **{kind: pl.col("kind") == kind for kind in changes.MODEL_KINDS},
}


@dataclass(frozen=True)
class _Gate:
    words: str
    rows: pl.Expr
    share: float


def _parse_gates(line: str) -> list[_Gate]:
    gates = []
    for words in map(str.strip, line.split(",")):
        what, _, share = words.rpartition("=")
        names = what.split(".") if what else []
        for name in names:
            if name not in _GATES:
                raise argparse.ArgumentTypeError(f"{name!r} is none of: {', '.join(_GATES)}")
        rows = pl.all_horizontal([_GATES[name] for name in names] or [_USUAL])
        gates.append(_Gate(words, rows, parse_share(share)))
    return gates


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("before", metavar="BEFORE", help="a trace: a file, a folder or a quoted glob")
    add("after", metavar="AFTER", help="the trace to compare with it, in any format")
    add(
        "--fail-on",
        type=_parse_gates,
        action="extend",
        default=[],
        metavar="[WHAT=]PART",
        help="exit with 1 if anything is worse by more than this, as in 5%%. WHAT narrows it, as "
        f"in kernel=10%%,run.energy=5%%: {', '.join(_GATES)}",
    )
    add("--per", choices=BASES, help="default: iteration for jobs that are loops, or else run")
    add(
        "--noise",
        type=parse_share,
        default=NOISE,
        metavar="PART",
        help="how far a kernel's time may differ between runs of one job "
        f"(default: {100 * NOISE:g}%%)",
    )
    add("--all", action="store_true", help="also show what is unchanged or unknown")
    _input.add_options(parser)
    _output.add_arguments(parser)


def _failure(gate: _Gate, found: pl.DataFrame) -> str | None:
    # What is new has no part of itself to grow by, so its part of the run counts.
    over = pl.coalesce("change_share", "run_share") > gate.share
    worse = found.filter(gate.rows, over, pl.col("verdict").is_in(["worse", "appeared"]))
    if worse.is_empty():
        return None
    more = f", and {worse.height - 1:,} more" if worse.height > 1 else ""
    return f"the diff failed on {gate.words}: {changes.sentence(worse.row(0, named=True))}{more}"


def _obstacle(gate: _Gate, found: pl.DataFrame) -> str | None:
    """Why a gate on which nothing failed has not passed either."""
    rows = found.filter(gate.rows)
    unknown = rows.filter(verdict="unknown")
    # Memory alone does not vouch for a run whose kernels are missing, or were slowed.
    if unknown.height == rows.height or unknown.filter(kind="run", metric="gpu_ns").height:
        return "it is not known in both runs"
    # Among many kernels some small one is always noisy, so it must matter to the run.
    matters = (pl.col("kind") == "run") | (pl.col("run_share") > gate.share)
    noisy = rows.filter(pl.col("change_share") > gate.share, matters, verdict="unchanged")
    for row in noisy.head(1).iter_rows(named=True):
        return f"{changes.sentence(row)}, but that is within the noise of {changes.within(row)}"
    return None


def run(args: argparse.Namespace) -> int:
    paths = args.before, args.after
    with _input.working():
        before, after = (_input.load(args, path) for path in paths)
        try:
            found = gpuscope.diff(before, after, per=args.per, noise=args.noise)
        finally:
            for path, trace in zip(paths, (before, after), strict=True):
                _input.print_warnings(trace, f"{path}: ")
    if _output.for_people(args):
        notes = changes.caveats(found, before, after)
        sections = changes.for_people(
            found, notes, everything=args.all, top=args.top, sides=args.section is not None
        )
    else:
        sections = changes.for_scripts(found)
    _output.emit(sections, args)
    if not args.fail_on:
        return 0
    lost = _gates.lost_data(before) or _gates.lost_data(after)
    return _gates.status(
        failures=[_failure(gate, found) for gate in args.fail_on],
        obstacles={gate.words: lost or _obstacle(gate, found) for gate in args.fail_on},
    )
