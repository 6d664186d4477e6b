"""Lays out a section's columns for a width."""

from dataclasses import dataclass

import polars as pl
from rich.cells import cell_len

from gpuscope.reports.section import Section

GAP = 2
_BAR = 10
_LEAST_TEXT = 32
_ROOMY_TEXT = 44
_SAMPLE_ROWS = 60


@dataclass
class Column:
    name: str
    heading: str
    numeric: bool
    width: int
    flag: bool
    """Whether it holds yes or no."""
    bar: int = 0
    """The width of the bar that follows the value."""

    @property
    def room(self) -> int:
        return GAP + self.width + (self.bar + 1 if self.bar else 0)


def measure(section: Section) -> list[Column]:
    """The columns that have any value, each as wide as it would like to be."""
    columns = []
    for name, heading in section.headings.items():
        values = section.frame[name].drop_nulls()
        numeric = values.dtype.is_numeric()
        sample = [*values.head(_SAMPLE_ROWS), *values.tail(_SAMPLE_ROWS)]
        if numeric:
            sample += [values.min(), values.max()]
        widest = max(cell_len(section.cell(name, value)) for value in sample)
        if numeric and len(values) > 2 * _SAMPLE_ROWS and name.endswith(("_ns", "_bytes", "_j")):
            widest = max(widest, len("1,000 MiB" if name.endswith("_bytes") else "1.00 ms"))
        width = max(widest, cell_len(heading) + 1)
        columns.append(Column(name, heading, numeric, width, values.dtype == pl.Boolean))
    return columns


def lay_out(wanted: list[Column], width: int, keep: str | None, barred: str | None) -> list[Column]:
    """Text is cut first, and then the last columns of figures go. A number is never cut."""
    columns = [Column(**vars(column)) for column in wanted]
    texts = [column for column in columns if not (column.numeric or column.flag)]

    def spare(text_width: int) -> int:
        saved = sum(max(0, column.width - text_width) for column in texts)
        return width - sum(column.room for column in columns) + saved

    while spare(_LEAST_TEXT) < 0:
        if not (figures := [c for c in columns if (c.numeric or c.flag) and c.name != keep][1:]):
            break
        # One end of an interval says nothing without the other.
        gone = figures[-1].name, figures[-1].name.replace("_high_", "_low_")
        columns = [column for column in columns if column.name not in gone or column.name == keep]
    share = next((column for column in columns if column.name == barred), None)
    if share and spare(_ROOMY_TEXT) > _BAR:
        share.bar = _BAR
    text_width = next((w for w in range(width, 3, -1) if spare(w) >= 0), 3)
    for column in texts:
        column.width = min(column.width, text_width)
    if columns and not columns[-1].numeric:
        columns[-1].width += max(0, spare(width))
    return columns


def matching(frame: pl.DataFrame, words: str) -> pl.DataFrame:
    """The rows whose text holds all of `words`, in any case."""
    names = [name for name, dtype in frame.schema.items() if dtype == pl.String]
    if not names or not words.split():
        return frame
    joined = pl.concat_str(names, separator=" ", ignore_nulls=True).str.to_lowercase()
    return frame.filter(joined.str.contains(word, literal=True) for word in words.lower().split())
