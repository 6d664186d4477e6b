"""`gpuscope report`."""

import argparse
from contextlib import suppress
from pathlib import Path

from gpuscope import MissingDataError, Trace
from gpuscope._common.concurrent import side_by_side
from gpuscope._common.output import Kind, Output
from gpuscope._common.sanitize import say
from gpuscope.cli import _destination, _input, _output
from gpuscope.reports import brief, html
from gpuscope.reports.catalog import report

_PAGE = Kind.starting("a report", r"<!doctype html>.* · gpuscope</title>".encode())


def configure(parser: argparse.ArgumentParser) -> None:
    _input.add_arguments(parser)
    _output.add_arguments(parser)
    parser.add_argument(
        "--all",
        action="store_true",
        help="print every table, as --top and the formats json and csv do, and not one screen",
    )
    parser.add_argument(
        "--html",
        type=Path,
        metavar="FILE",
        help="write the report, with charts, as one web page that needs no network",
    )
    _destination.add_force(parser)


def _make_passes(trace: Trace, *, everything: bool) -> None:
    """The passes over launches and over memory events each fill a thread, and both need steps."""

    def launches() -> None:
        trace.gpu_time()
        with suppress(MissingDataError):
            trace.energy_summary()

    def others() -> None:
        with suppress(MissingDataError):
            trace.memory_summary()
        for analysis in ("kernel_summary", *("api_summary", "range_times") * everything):
            trace._handle.frame(analysis)

    trace._handle.frame("step_counts")
    side_by_side(launches, others)


def run(args: argparse.Namespace) -> int:
    with _input.opened(args) as trace:
        if output := args.html and Output(args.html, _PAGE, args.force, trace.paths):
            output.check()
        asked = (args.all, args.section, args.top) != (False, None, None)
        is_brief = not asked and _output.for_people(args)
        _make_passes(trace, everything=bool(output) or not is_brief)
        sections = report(trace) if output or not is_brief else []
        page = output and html.render(trace, sections)
        if is_brief:
            sections = brief.of(trace)
    if page:
        with output.writing() as scratch:
            scratch.write_text(page, encoding="utf-8")
        say(f"wrote {args.html}")
    if args.format == "csv":
        # CSV holds the first table, which for scripts is the run's.
        sections.sort(key=lambda section: section.key != "run")
    if not page or asked or args.format != "table":
        _output.emit(sections, args)
    return 0
