"""A section as an HTML table. It can be read without the script, which adds sorting."""

import html
import math
import re

from gpuscope.reports import text
from gpuscope.reports.html import flames
from gpuscope.reports.section import Row, Section, StackedBar

_MOST_ROWS = 2000
_CODE = re.compile(r"(?:`([^`]+)`|(\b[A-Z_]{4,}=\S*\w))([.,:]?)")


def escaped(words: str) -> str:
    return html.escape(text.printable(words))


def _sentences(words: str) -> str:
    """Commands and settings are set as code, which breaks only at a space or after an =."""

    def code(found: re.Match[str]) -> str:
        inside = (found[1] or found[2]).replace("=", "=<wbr>")
        return f'<span class="whole"><code>{inside}</code>{found[3]}</span>'

    return _CODE.sub(code, escaped(words))


def _cell(section: Section, column: str, value: object) -> str:
    shown = section.cell(column, value)
    if value is None:
        kind = "number" if section.frame.schema[column].is_numeric() else "words"
        return f'<td class="note {kind}">{shown}</td>'
    if isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value):
        barred, full_bar = section.bar_column
        meter = f'<meter value="{value / full_bar:.3f}"></meter>' if column == barred else ""
        return f'<td data-value="{value}">{escaped(shown)}{meter}</td>'
    full = text.printable(value[: text.LONGEST]) if isinstance(value, str) else shown
    title = f' title="{escaped(full)}"' if full != shown else ""
    return f"<td{title}>{escaped(shown)}</td>"


def _row(section: Section, row: Row) -> str:
    """A row's sentences go under it, at the full width. The script moves a body as one."""
    cells = "".join(_cell(section, name, row[name]) for name in section.headings)
    prose = "".join(
        f"<p><b>{escaped(heading.capitalize())}:</b> {_sentences(row[name] or '')}</p>"
        for name, heading in section.prose.items()
    )
    below = prose and f'<tr><td class="prose" colspan="{len(section.headings)}">{prose}</td></tr>'
    return f"<tbody><tr>{cells}</tr>{below}</tbody>\n"


def _stacked(stack: StackedBar) -> str:
    whole, start, shapes, keys = sum(part[1] for part in stack.parts) or 1, 0.0, "", ""
    for label, size, color in stack.parts:
        shapes += f'<rect class="{color}" x="{start / whole:.2%}" width="{size / whole:.2%}"/>'
        keys += f'<span><span class="key {color}">■</span> {escaped(label)} '
        keys += f"{text.cell(stack.unit, size)}</span>"
        start += size
    caption = f"<header><b>{escaped(stack.title)}</b>{keys}</header>"
    return f'<figure class="stack">{caption}<svg role="img">{shapes}</svg></figure>'


def render(section: Section, anchor: str) -> str:
    notes = list(section.notes)
    body = "".join(map(_stacked, section.stacks))
    body = body or "".join(f"<p>{_sentences(words)}</p>" for words in section.summary)
    if section.headings:
        frame = section.frame.head(_MOST_ROWS)
        if left_out := section.frame.height - frame.height:
            notes.append(f"{left_out:,} more rows are left out: --format csv gives them all.")
        headings = "".join(
            f'<th class="{"number" if frame[name].dtype.is_numeric() else "words"}">'
            f"<button>{escaped(heading)}</button></th>"
            for name, heading in section.headings.items()
        )
        rows = "".join(_row(section, row) for row in frame.iter_rows(named=True))
        body += f'<div class="scroll"><table><thead><tr>{headings}</tr></thead>{rows}</table></div>'
    body += "".join(f'<p class="note">{_sentences(note)}</p>' for note in notes)
    body += flames.render(section.flames) if section.flames.height else ""
    heading = f"<header><h2>{escaped(section.title)}</h2></header>"
    return f'<section id="{anchor}">{heading}{body}</section>\n'
