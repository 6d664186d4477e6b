"""A titled table: what every report is made of."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

import polars as pl

from gpuscope import MissingDataError


@dataclass(frozen=True)
class Section:
    """JSON and CSV get the whole of `frame`. The other fields shape what people see."""

    key: str
    """Its name in JSON, and for `--section`."""
    title: str
    frame: pl.DataFrame = field(default_factory=pl.DataFrame)
    columns: Mapping[str, str] | None = None
    """The heading of each column to show. A value's unit follows from its column's name."""
    top: int | None = None
    """How many rows to show unless the user asks for another number."""
    notes: tuple[str, ...] = ()
    """Sentences under the table: what it means, what is missing, what to do next."""
    origin_ns: int | None = None
    """Instants are shown as the time since this."""
    prose: Mapping[str, str] = field(default_factory=dict)
    """Columns of sentences, with their headings. They are wrapped, and never cut."""


def or_missing(key: str, title: str, build: Callable[[], Iterable[Section]]) -> list[Section]:
    """The sections from `build`, or one that says what the trace lacks for them."""
    try:
        return list(build())
    except MissingDataError as error:
        return [Section(key, title, notes=(str(error),))]
