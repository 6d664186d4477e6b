"""Which of a section's columns people see, and how each value reads."""

import re

from gpuscope.reports import text
from gpuscope.reports.names import short_name
from gpuscope.reports.section import Section

LONGEST = 4096
"""Longer text is cut to this many characters before it is shortened."""

_FOLDERS = re.compile(r"^[^(]*[/\\]")


def headings(section: Section) -> dict[str, str]:
    """The heading of each column to show. One of nothing but unknowns would only take room."""
    frame = section.frame
    plain = {name: name.replace("_", " ") for name in frame.columns}
    chosen = plain if section.columns is None else section.columns
    known = (name for name in chosen if name in plain and frame[name].null_count() < frame.height)
    return {name: chosen[name] for name in known}


def short_site(call_site: str) -> str:
    """A call site without the folders of its file."""
    return _FOLDERS.sub("", call_site)


def shown(column: str, value: object, origin_ns: int | None = None) -> str:
    """Like `text.cell`, with kernels and call sites by their short names."""
    if isinstance(value, str):
        shorten = {"name": short_name, "call_site": short_site}.get(column, str)
        value = shorten(value[:LONGEST])
    return text.cell(column, value, origin_ns)
