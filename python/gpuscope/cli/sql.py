"""`gpuscope sql`."""

import argparse
import os

import polars.selectors as cs

from gpuscope import UsageError
from gpuscope._io import sql
from gpuscope.cli import _input, _output
from gpuscope.reports import formats
from gpuscope.reports.section import Section

_EXAMPLE = 'gpuscope sql trace.bin "select name, total_ns from kernel_summary limit 5"'
_ROWS = 40
_BATCH_ROWS = 1 << 16


def configure(parser: argparse.ArgumentParser) -> None:
    _input.add_arguments(parser)
    _output.add_arguments(parser, sections=False)
    parser.usage = "%(prog)s [options] TRACE [TRACE ...] [QUERY]"
    parser.epilog = (
        "With no query, the tables and analyses are listed with their columns. "
        f"For example: {_EXAMPLE}"
    )


def run(args: argparse.Namespace) -> int:
    *paths, last = args.traces
    has_query = paths and len(last.split()) > 1 and not os.path.lexists(last)
    args.traces = paths if has_query else args.traces
    for path in args.traces:
        if path.lower().split()[:1] == ["select"] and not os.path.lexists(path):
            raise UsageError(f"give the trace, and then the query in quotes: {_EXAMPLE}")
    with _input.opened(args) as trace, sql.query_errors():
        if not has_query:
            columns = {"name": "name", "kind": "kind"}
            prose = {"description": "has", "columns": "columns"}
            _output.emit([Section("rows", "Tables", trace.sql(), columns, prose=prose)], args)
            return 0
        result = sql.plan(trace, last).with_columns(cs.binary().bin.encode("hex"))
        if args.format in ("csv", "json"):
            result = result.head(args.top) if args.top else result
            batches = result.collect_batches(chunk_size=_BATCH_ROWS)
            formats.write_batches(args.format, result.collect_schema(), batches)
            return 0
        # One row more than is shown tells whether there are others, with no pass over them all.
        top = _ROWS if args.top is None else args.top
        frame = (result.head(top + 1) if top else result).collect(engine="streaming")
    notes = ("There are more rows: --top 0 shows all.",) * (0 < top < frame.height)
    frame = frame.head(top or frame.height)
    columns = {name: name for name in frame.columns}
    _output.emit([Section("rows", "Result", frame, columns, notes=notes, raw=True)], args)
    return 0
