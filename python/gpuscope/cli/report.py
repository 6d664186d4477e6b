"""`gpuscope report`."""

import argparse
import sys
from pathlib import Path

from gpuscope import UsageError
from gpuscope._common.atomic import replacing
from gpuscope.cli import _input, _output
from gpuscope.reports import html
from gpuscope.reports.overview import report
from gpuscope.reports.text import printable


def configure(parser: argparse.ArgumentParser) -> None:
    _input.add_arguments(parser)
    _output.add_arguments(parser)
    parser.add_argument(
        "--html",
        type=Path,
        metavar="FILE",
        help="write the report, with charts, as one web page that needs no network",
    )


def run(args: argparse.Namespace) -> int:
    with _input.opened(args) as trace:
        if args.html and args.html.exists() and any(map(args.html.samefile, trace.paths)):
            raise UsageError(f"{args.html} is the trace itself: give --html another path")
        sections = report(trace)
        page = args.html and html.render(trace, sections)
    if page:
        with replacing(args.html) as scratch:
            scratch.write_text(page, encoding="utf-8")
        print(f"gpuscope: wrote {printable(str(args.html))}", file=sys.stderr)
    if not page or (args.format, args.section, args.top) != ("table", None, None):
        _output.emit(sections, args)
    return 0
