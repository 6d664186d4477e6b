"""Which of a section's columns people see, and how each value reads."""

from gpuscope._common.sites import short_site as short_site
from gpuscope.reports import text
from gpuscope.reports.names import short_name
from gpuscope.reports.section import Section

LONGEST = 4096
"""Longer text is cut to this many characters before it is shortened."""


def headings(section: Section) -> dict[str, str]:
    """The heading of each column to show. One of nothing but unknowns would only take room."""
    frame = section.frame
    plain = {name: name.replace("_", " ") for name in frame.columns}
    chosen = plain if section.columns is None else section.columns
    known = (name for name in chosen if name in plain and frame[name].null_count() < frame.height)
    return {name: chosen[name] for name in known}


def shown(column: str, value: object, origin_ns: int | None = None) -> str:
    """Like `text.cell`, with kernels and call sites by their short names."""
    if isinstance(value, str):
        value = value[:LONGEST]
        value = short_name(value) if column in ("name", "subject") else value
        value = short_site(value) if column in ("call_site", "subject") else value
    return text.cell(column, value, origin_ns)
