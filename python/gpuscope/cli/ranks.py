"""`gpuscope ranks`."""

import argparse
from contextlib import suppress
from dataclasses import replace

from gpuscope import MissingDataError, Trace
from gpuscope._engine.arguments import check_name
from gpuscope.cli import _input, _output
from gpuscope.reports import ranks
from gpuscope.reports.catalog import RANKS
from gpuscope.reports.section import Section

_ROWS = 16


def configure(parser: argparse.ArgumentParser) -> None:
    _input.add_arguments(parser)
    _output.add_arguments(parser)
    parser.epilog = f"--section lists only one of: {', '.join(RANKS)}."


def _sections(trace: Trace) -> list[Section]:
    if not trace._handle.has("kernels") and trace._handle.has("communicators"):
        return [ranks.hang(trace)]
    sections: list[Section] = []
    for name in sorted(RANKS, key=lambda name: name != "hang"):
        with suppress(MissingDataError):
            if (section := RANKS[name].build(trace)).frame.height:
                said = [note for earlier in sections for note in earlier.notes]
                notes = tuple(note for note in section.notes if note not in said)
                sections.append(replace(section, top=_ROWS, notes=notes))
    return sections


def run(args: argparse.Namespace) -> int:
    if args.section:
        check_name("section", args.section, RANKS)
    with _input.opened(args) as trace:
        sections = [RANKS[args.section].build(trace)] if args.section else _sections(trace)
    _output.emit(sections, args)
    return 0
