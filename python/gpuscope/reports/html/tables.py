"""A section as an HTML table. It can be read without the script, which adds sorting."""

import html
import math
import re

from gpuscope.reports import cells, text
from gpuscope.reports.section import Section

_MOST_ROWS = 2000
_CODE = re.compile(r"`([^`]+)`")


def escaped(words: str) -> str:
    return html.escape(text.printable(words))


def _sentences(words: str) -> str:
    return _CODE.sub(r"<code>\1</code>", escaped(words))


def _cell(section: Section, column: str, value: object) -> str:
    shown = cells.shown(column, value, section.origin_ns)
    if column in section.prose:
        return f'<td class="prose">{_sentences(shown)}</td>'
    if value is None:
        kind = "number" if section.frame.schema[column].is_numeric() else "words"
        return f'<td class="note {kind}">{shown}</td>'
    if isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value):
        meter = f'<meter value="{value:.3f}"></meter>' if column.endswith("share") else ""
        return f'<td data-value="{value}">{escaped(shown)}{meter}</td>'
    full = text.printable(value[: cells.LONGEST]) if isinstance(value, str) else shown
    title = f' title="{escaped(full)}"' if full != shown else ""
    return f"<td{title}>{escaped(shown)}</td>"


def render(section: Section, anchor: str) -> str:
    notes = list(section.notes)
    frame = section.frame.head(_MOST_ROWS)
    if left_out := section.frame.height - frame.height:
        notes.append(f"{left_out:,} more rows are left out: --format csv gives them all.")
    table = ""
    if columns := cells.headings(section):
        columns |= section.prose
        kinds = ("number" if frame.schema[name].is_numeric() else "words" for name in columns)
        headings = (
            f'<th class="{kind}"><button>{escaped(heading)}</button></th>'
            for kind, heading in zip(kinds, columns.values(), strict=True)
        )
        rows = (
            f"<tr>{''.join(_cell(section, name, row[name]) for name in columns)}</tr>\n"
            for row in frame.iter_rows(named=True)
        )
        table = (
            f'<div class="scroll"><table><thead><tr>{"".join(headings)}</tr></thead>\n'
            f"<tbody>{''.join(rows)}</tbody></table></div>"
        )
    remarks = "".join(f'<p class="note">{_sentences(note)}</p>' for note in notes)
    heading = f"<header><h2>{escaped(section.title)}</h2></header>"
    return f'<section id="{anchor}">{heading}{table}{remarks}</section>\n'
