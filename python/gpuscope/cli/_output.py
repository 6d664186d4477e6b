"""How commands print their results."""

import argparse
from collections.abc import Sequence

from gpuscope._common.sanitize import say
from gpuscope._engine.arguments import check_name
from gpuscope.reports import formats
from gpuscope.reports.section import Section


def _count(text: str) -> int:
    if not text.isdecimal() or len(text) > 18:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of rows")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser, *, sections: bool = True) -> None:
    group = parser.add_argument_group("output")
    group.add_argument(
        "--format",
        choices=["table", "json", "csv", "markdown"],
        default="table",
        help="json and csv have every row and column, with full names and in base units",
    )
    group.add_argument("--top", type=_count, metavar="N", help="rows in each table; 0 for all")
    parser.set_defaults(section=None)
    if sections:
        group.add_argument("--section", metavar="NAME", help="only this table, by its key in JSON")


def for_people(args: argparse.Namespace) -> bool:
    return args.format in ("table", "markdown")


def emit(sections: Sequence[Section], args: argparse.Namespace) -> None:
    """Print sections to stdout. CSV holds one table: the first, unless another is asked for."""
    keys = [section.key for section in sections]
    if args.section is not None:
        check_name("section", args.section, keys)
        sections = [sections[keys.index(args.section)]]
    match args.format:
        case "table":
            formats.write_table(sections, args.top)
        case "markdown":
            formats.write_markdown(sections, args.top)
        case "json":
            formats.write_json(sections, args.top)
            _explain_empty(sections)
        case "csv":
            formats.write_csv(sections[0], args.top)
            _explain_empty(sections[:1])
            if len(sections) > 1:
                others = ", ".join(keys[1:])
                say(f"this is {keys[0]}; --section gives {others}")


def _explain_empty(sections: Sequence[Section]) -> None:
    for section in sections:
        for note in section.notes if section.frame.is_empty() else ():
            say(note)
