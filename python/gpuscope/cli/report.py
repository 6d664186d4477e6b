"""`gpuscope report`."""

import argparse
from pathlib import Path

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


def run(args: argparse.Namespace) -> int:
    with _input.opened(args) as trace:
        if output := args.html and Output(args.html, _PAGE, args.force, trace.paths):
            output.check()
        sections = report(trace)
        page = output and html.render(trace, sections)
        asked = (args.all, args.section, args.top) != (False, None, None)
        if not asked and _output.for_people(args):
            sections = brief.of(trace, sections)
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
