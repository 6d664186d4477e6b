"""How commands name and open their traces."""

import argparse
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import gpuscope
from gpuscope._common.sanitize import say
from gpuscope._common.units import parse_duration
from gpuscope._engine.handle import no_trace_warnings
from gpuscope.cli._limits import add_limits, apply_limits
from gpuscope.cli._progress import progress_bar
from gpuscope.reports import info
from gpuscope.reports.text import instant

_MOST_WARNINGS = 12
_MOST_NUMBERS = 1 << 20


@dataclass(frozen=True)
class Time:
    """A time as the user gave it."""

    ns: int
    absolute: bool

    def on(self, trace: gpuscope.Trace) -> int:
        return self.ns if self.absolute else self.ns + trace.origin_ns


def parse_time(text: str) -> Time:
    # No one means thirty years when they give a bare number of seconds.
    if re.fullmatch(r"@-?\d{1,19}|\d{10,19}", text):
        return Time(int(text.removeprefix("@")), absolute=True)
    if (ns := parse_duration(text)) is not None:
        return Time(ns, absolute=False)
    raise argparse.ArgumentTypeError(f"{text!r} is not a time such as 2.5, 300ms or @1798171709")


def _numbers(text: str) -> list[int]:
    numbers: list[int] = []
    for item in text.split(","):
        found = re.fullmatch(r"\s*(\d{1,10})(?:-(\d{1,10}))?\s*", item)
        span = range(int(found[1]), int(found[2] or found[1]) + 1) if found else range(0)
        if not 0 < len(span) <= _MOST_NUMBERS:
            raise argparse.ArgumentTypeError(f"{text!r} is not a list such as 0 or 0,2,4-7")
        numbers += span
    return numbers


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("traces", nargs="+", metavar="TRACE", help="a file, a folder or a glob")
    add_options(parser)


def add_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("choosing a part of the trace")
    group.add_argument(
        "--from",
        dest="start",
        type=parse_time,
        metavar="TIME",
        help="seconds since the trace began (2.5), with a unit (300ms), or @ and a time_ns",
    )
    group.add_argument("--to", dest="end", type=parse_time, metavar="TIME", help="as for --from")
    group.add_argument("--rank", type=_numbers, metavar="N", help="ranks, such as 0 or 0,2,4-7")
    group.add_argument("--device", type=_numbers, metavar="N", help="devices, as for --rank")
    add_loading(parser)


def add_loading(parser: argparse.ArgumentParser) -> None:
    """The limits, and the options that settle what another tool's file leaves open."""
    add_limits(parser)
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


def add_roofs(parser: argparse.ArgumentParser) -> None:
    about = "a result of `gpuscope bench`, whose measured peaks replace the data sheet's"
    parser.add_argument("--roofs", metavar="FILE", help=about)


def load(args: argparse.Namespace, path: str | None = None) -> gpuscope.Trace:
    """The chosen part of the traces that the arguments name, or of the one at `path`."""
    apply_limits(args)
    paths = args.traces if path is None else path
    whole = gpuscope.load(paths, timezone=args.timezone, interval_ms=args.interval_ms)
    start, end = (time and time.on(whole) for time in (args.start, args.end))
    if start is not None and (span := whole.span_ns) and start > span[1]:
        last = instant(span[1], whole.origin_ns)
        say(f"warning: --from is after the trace's end, at {last}")
    return whole.select(start_ns=start, end_ns=end, rank=args.rank, device=args.device)


@contextmanager
def working() -> Iterator[None]:
    """Long work shows a progress bar. Warnings are left to `print_warnings`."""
    with no_trace_warnings(), progress_bar():
        yield


@contextmanager
def opened(args: argparse.Namespace, *, warn: bool = True) -> Iterator[gpuscope.Trace]:
    """The selected trace. Long work on it shows a progress bar, and its warnings follow."""
    with working():
        trace = load(args)
        try:
            yield trace
        except gpuscope.MissingDataError:
            # What is missing may well have been lost.
            print_warnings(trace)
            raise
    if warn:
        print_warnings(trace)


def print_warnings(trace: gpuscope.Trace, prefix: str = "") -> None:
    lines = [line for _, line in info.messages(info.warnings(trace))]
    if len(lines) > _MOST_WARNINGS:
        lines[_MOST_WARNINGS:] = [f"{len(lines) - _MOST_WARNINGS} more: see `gpuscope info`"]
    for line in lines:
        say(f"warning: {prefix}{line}")
    for note in trace.known_diagnostics().filter(code="windows-only")["message"].head(1):
        say(f"note: {prefix}{note}")
