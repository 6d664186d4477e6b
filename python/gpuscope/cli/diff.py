"""`gpuscope diff`."""

import argparse
import sys
from dataclasses import dataclass

import polars as pl

import gpuscope
from gpuscope._diff import BASES, NOISE
from gpuscope.cli import _input, _output
from gpuscope.cli._limits import parse_share
from gpuscope.reports import changes, text

_FAILED = 1
_METRIC = pl.col("metric")
# The host's time matters where it shows in the wall time, so it counts only on request.
_USUAL = ~_METRIC.is_in(["host_ns", "idle_ns"])
_GATES = {
    "time": _USUAL & _METRIC.str.ends_with("_ns"),
    "memory": _METRIC.str.ends_with("_bytes"),
    "energy": _METRIC.str.ends_with("_j"),
    "host": ~_USUAL,
    **{kind: _USUAL & (pl.col("kind") == kind) for kind in changes.KINDS},
}


@dataclass(frozen=True)
class _Gate:
    words: str
    rows: pl.Expr
    share: float


def _gates(line: str) -> list[_Gate]:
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
        type=_gates,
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


def _holds(gate: _Gate, found: pl.DataFrame) -> bool:
    rows = found.filter(gate.rows, pl.col("verdict") != "unknown")
    if rows.is_empty():
        raise gpuscope.MissingDataError(f"cannot check {gate.words}: it is not known in both runs")
    # What is new has no part of itself to grow by, so its part of the run counts.
    growth = pl.coalesce("change_share", "run_share")
    worse = rows.filter(pl.col("verdict").is_in(["worse", "appeared"]), growth > gate.share)
    if worse.height:
        more = f", and {worse.height - 1:,} more" if worse.height > 1 else ""
        _say(f"the diff failed on {gate.words}: {changes.sentence(worse.row(0, named=True))}{more}")
        return False
    doubtful = rows.filter(
        pl.col("change_share") > gate.share, kind="run", verdict="unchanged"
    ).head(1)
    for row in doubtful.iter_rows(named=True):
        _say(f"warning: {changes.sentence(row)}, but that is within the noise")
    return True


def _say(words: str) -> None:
    print(f"gpuscope: {text.printable(words)}", file=sys.stderr)


def run(args: argparse.Namespace) -> int:
    paths = args.before, args.after
    with _input.working():
        before, after = (_input.select(_input.load(args, path), args) for path in paths)
        try:
            found = gpuscope.diff(before, after, per=args.per, noise=args.noise)
        finally:
            for path, trace in zip(paths, (before, after), strict=True):
                _input.print_warnings(trace, f"{path}: ")
    if args.format in ("table", "markdown"):
        notes = changes.caveats(found, before, after)
        sections = changes.for_people(found, notes, everything=args.all)
    else:
        sections = changes.for_scripts(found)
    _output.emit(sections, args)
    sys.stdout.flush()
    held = [_holds(gate, found) for gate in args.fail_on]
    return 0 if all(held) else _FAILED
