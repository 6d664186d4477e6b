"""A titled table with its chart: what the terminal, JSON, HTML, `--plot` and the TUI all show."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import polars as pl

from gpuscope.reports import text
from gpuscope.reports.names import distinct_names

Row = dict[str, Any]

_MOST_NAMES = 2000
# An offset in a program, and not in a library, which the user cannot rebuild.
_NO_LINE = re.compile(r"(?<![\w.-])(?![\w.-]*\.so\b)[\w.-]+\+0x[0-9a-f]+")
_BUILD_WITH_G = "A call site shown as an offset has no line. To get its line, build with `-g`."


class Bars(NamedTuple):
    """A chart with a bar for each row."""

    value: str
    """The column of lengths. Columns such as `energy_low_j` give `energy_j` an interval."""
    labels: tuple[str, ...]
    remark: Callable[[Row], str]
    """What follows the value beside a bar."""

    @classmethod
    def counting(cls, value: str, labels: tuple[str, ...], count: str, noun: str) -> "Bars":
        return cls(value, labels, lambda row: f"in {text.counted(row[count], noun)}")


class StackedBar(NamedTuple):
    """A chart of one whole and its parts."""

    title: str
    unit: str
    """A column's name that implies the unit, such as `size_bytes`."""
    parts: list[tuple[str, float, str]]
    """Each part's label, size and colour: `hue0` to `hue7`, or `quiet`."""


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
    summary: tuple[str, ...] = ()
    """Sentences that people get in place of the table."""
    tight: bool = False
    """No blank line comes between two such sections."""
    raw: bool = False
    """Every column is shown, and numbers as they are: a query may give a name any meaning."""
    bars: Bars | None = None
    stacks: tuple[StackedBar, ...] = ()
    flames: pl.DataFrame = field(default_factory=pl.DataFrame)
    """Folded stacks, as `stack` and `weight`, which the HTML page draws."""

    @property
    def is_blank(self) -> bool:
        return self.frame.is_empty() and not (self.notes or self.summary)

    @cached_property
    def headings(self) -> dict[str, str]:
        """The heading of each column to show. A column with no value is left out."""
        plain = {name: name.replace("_", " ") for name in self.frame.columns}
        chosen = {} if self.summary else plain if self.columns is None else self.columns
        filled = (name for name in chosen if name in plain and _has_value(self.frame[name]))
        return {name: chosen[name] for name in (chosen if self.raw else filled)}

    @cached_property
    def bar_column(self) -> tuple[str | None, float]:
        """The column that has bars in a table, and the value of a full bar."""
        share = next((name for name in self.headings if name.endswith("share")), None)
        if share or not self.bars or self.bars.value not in self.headings:
            return share, 1
        return self.bars.value, self.frame.select(pl.max(self.bars.value)).item() or 1

    @cached_property
    def _names(self) -> dict[str, str]:
        names = self.frame["name"].drop_nulls().unique(maintain_order=True).head(_MOST_NAMES)
        return distinct_names(name[: text.LONGEST] for name in names)

    def cell(self, column: str, value: object) -> str:
        """A value as people read it. Kernels that would share a short name are told apart."""
        if column == "name" and isinstance(value, str) and value in self._names:
            return text.printable(self._names[value])
        if self.raw and isinstance(value, int | float):
            digits = ".6g" if abs(value) < 1e6 else ".0f"
            return format(value, digits) if isinstance(value, float) else str(value)
        return text.shown(column, value, self.origin_ns)


def _has_value(column: pl.Series) -> bool:
    return bool((column != "").any() if column.dtype == pl.String else column.count())


def with_debug_hint(sections: Sequence[Section]) -> list[Section]:
    """Says once, under the first table that shows one, what an offset for a call site means."""
    hinted = list(sections)
    for index, section in enumerate(sections):
        for name in {"site", "call_site", "subject"} & section.headings.keys():
            sites = section.frame[name].head(section.top or _MOST_NAMES).cast(pl.String)
            if any(_NO_LINE.search(site[: text.LONGEST]) for site in sites.drop_nulls()):
                hinted[index] = replace(section, notes=(*section.notes, _BUILD_WITH_G))
                return hinted
    return hinted


def gpu_columns(frame: pl.DataFrame) -> dict[str, str]:
    """Headings for the rank, the device and the layer, where rows differ in them."""
    names = (name for name in ("rank", "device", "layer") if name in frame.columns)
    return {name: name for name in names if frame[name].n_unique() > 1}


def with_share(frame: pl.DataFrame, column: str) -> pl.DataFrame:
    part = pl.col(column).cast(pl.Float64)
    return frame.with_columns(share=(part / part.sum()).fill_nan(None))
