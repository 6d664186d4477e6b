"""Writes sections as a terminal table, JSON, CSV or Markdown."""

import json
import re
import shutil
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain, groupby

import polars as pl
import polars.selectors as cs
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from gpuscope._common.sanitize import CONTROLS, escape_formulas
from gpuscope.reports import text
from gpuscope.reports.section import Section, with_debug_hint

_GAP = "  "
_PIPED_WIDTH = 160
_NARROWEST_TEXT = 24
_TITLE_WIDTH = 10
_MARKDOWN_SPECIAL = re.compile(r"[\\`*_\[\]<>|&~$]")


@dataclass
class _Grid:
    """A section as the strings that people see."""

    headings: list[str]
    rows: list[list[str]]
    numeric: list[bool]
    notes: list[str]
    prose: list[list[str]]
    """For each row, its sentences."""


def _grid(section: Section, top: int | None) -> _Grid:
    frame, notes = section.frame, [text.printable(note) for note in section.notes]
    limit = section.top if top is None else top
    if limit and frame.height > limit and not section.summary:
        more = frame.height - limit
        notes.insert(0, f"{more:,} more row{'s' * (more > 1)}: --top 0 shows all.")
        frame = frame.head(limit)
    headings = section.headings
    rows = frame.select(list(headings)).iter_rows(named=True) if headings else ()
    numbers = range(frame.height if headings else 0)
    return _Grid(
        headings=list(map(text.printable, headings.values())),
        rows=[[section.cell(*cell) for cell in row.items()] for row in rows],
        numeric=[frame.schema[name].is_numeric() for name in headings],
        notes=notes,
        prose=[[text.printable(frame[key][n] or "") for key in section.prose] for n in numbers],
    )


def _shown(sections: Sequence[Section]) -> list[Section]:
    """Scripts get every section. People get those that have something to say."""
    filled = with_debug_hint([section for section in sections if not section.is_blank])
    return filled or [replace(section, notes=("None.",)) for section in sections]


def _natural_widths(grid: _Grid) -> list[int]:
    return [max(map(cell_len, column)) for column in zip(grid.headings, *grid.rows, strict=True)]


def _overflow(grid: _Grid, room: int) -> int:
    return sum(_natural_widths(grid)) + len(_GAP) * (len(grid.headings) - 1) - room


def _widths(grid: _Grid, room: int) -> list[int]:
    """Numbers are never cut. The widest text is cut until the table fits."""
    widths = _natural_widths(grid)
    texts = [index for index, numeric in enumerate(grid.numeric) if not numeric]
    widths = [min(w, room) if index in texts else w for index, w in enumerate(widths)]
    for _ in range(sum(widths) + len(_GAP) * (len(widths) - 1) - room):
        widest = max(texts, key=widths.__getitem__, default=None)
        if widest is None or widths[widest] <= _NARROWEST_TEXT:
            break
        widths[widest] -= 1
    return widths


def _line(row: list[str], widths: list[int], numeric: list[bool]) -> str:
    columns = zip(map(text.abridged, row, widths), widths, numeric, strict=True)
    return _GAP.join(text.fit(cell, width, right=right) for cell, width, right in columns).rstrip()


def as_text(section: Section, width: int, top: int | None = None) -> Text:
    """A section for a terminal of this width."""
    grid = _grid(section, top)
    lines = [Text(text.printable(section.title), "bold cyan")]

    def wrapped(words: str, style: str, indent: str = "") -> list[Text]:
        return [Text(indent + line, style) for line in text.wrap(words, width - len(indent))]

    if section.summary:
        indent = " " * _TITLE_WIDTH
        body = [line for words in section.summary for line in wrapped(words, "", indent)]
        lines = [lines[0] + body[0][min(len(section.title), _TITLE_WIDTH - 1) :], *body[1:]]
    if grid.rows:
        leads = list(section.prose.values())
        while (
            leads and len(grid.numeric) > 1 and not grid.numeric[-1] and _overflow(grid, width) > 0
        ):
            # The last columns of text join the sentences, so that no other is cut.
            leads.insert(0, grid.headings.pop())
            grid.numeric.pop()
            grid.prose = [
                [row.pop(), *more] for row, more in zip(grid.rows, grid.prose, strict=True)
            ]
        widths = _widths(grid, width)
        for index, column in enumerate(zip(*grid.rows, strict=True)):
            apart = text.abridged_apart(column, widths[index])
            for row in grid.rows:
                row[index] = apart[row[index]]
        lines.append(Text(_line(grid.headings, widths, grid.numeric), "bold"))
        for row, sentences in zip(grid.rows, grid.prose, strict=True):
            lines.append(Text(_line(row, widths, grid.numeric), "yellow" if sentences else ""))
            for heading, words in zip(leads, sentences, strict=True):
                lines += wrapped(f"{heading.capitalize()}: {words}", "", _GAP * 2) * bool(words)
    for note in grid.notes:
        lines += wrapped(note, "italic")
    return Text("\n").join(lines)


def write_table(sections: Sequence[Section], top: int | None) -> None:
    console = Console(highlight=False)
    width = console.width if console.is_terminal else shutil.get_terminal_size((_PIPED_WIDTH, 0))[0]
    runs = groupby(_shown(sections), lambda section: section.tight)
    blocks = Text("\n\n").join(
        Text("\n" if tight else "\n\n").join(as_text(section, width, top) for section in run)
        for tight, run in runs
    )
    if console.is_terminal:
        console.print(blocks, soft_wrap=True)
    else:
        print(blocks.plain)


def write_markdown(sections: Sequence[Section], top: int | None) -> None:
    def escape(cell: str) -> str:
        return _MARKDOWN_SPECIAL.sub(r"\\\g<0>", cell)

    blocks = []
    for section in _shown(sections):
        grid = _grid(section, top)
        blocks.append(f"## {escape(text.printable(section.title))}")
        if grid.rows:
            rule = ["--:" if numeric else "---" for numeric in grid.numeric]
            rule += ["---"] * len(section.prose)
            headings = [*grid.headings, *section.prose.values()]
            body = (row + more for row, more in zip(grid.rows, grid.prose, strict=True))
            rows = [map(escape, headings), rule, *(map(escape, row) for row in body)]
            blocks.append("\n".join(f"| {' | '.join(row)} |" for row in rows))
        blocks += map(escape, [*map(text.printable, section.summary), *grid.notes])
    print("\n\n".join(blocks))


def write_json(sections: Sequence[Section], top: int | None) -> None:
    """An object with a list of rows for each section."""
    finite = pl.when(cs.float().is_finite()).then(cs.float())
    tables = {s.key: s.frame.head(top or s.frame.height).with_columns(finite) for s in sections}
    print(json.dumps({key: frame.to_dicts() for key, frame in tables.items()}, indent=1))


def write_csv(section: Section, top: int | None) -> None:
    _write_csv(section.frame.head(top or section.frame.height), header=True)


def write_batches(format: str, schema: pl.Schema, batches: Iterable[pl.DataFrame]) -> None:
    """A table of any size as CSV, or as JSON under the key `rows`."""
    filled = filter(len, batches)
    # Most queries that fail do so before their first row, and then nothing is printed.
    first = next(filled, schema.to_frame())
    if format == "csv":
        _write_csv(first, header=True)
        for batch in filled:
            _write_csv(batch, header=False)
        return
    lead = ""
    sys.stdout.write('{"rows": [')
    for batch in chain([first], filled):
        # polars leaves the rarer control characters as they are.
        rows = re.sub(CONTROLS, lambda found: json.dumps(found[0])[1:-1], batch.write_json()[1:-1])
        sys.stdout.write(lead + rows)
        lead = ","
    print("]}")


def _write_csv(rows: pl.DataFrame, *, header: bool) -> None:
    frame = escape_formulas(rows.lazy()).collect()
    if sys.stdout.isatty():
        frame = frame.with_columns(cs.string().map_elements(text.printable, pl.String))
    if frame.width:
        sys.stdout.write(frame.write_csv(include_header=header))
