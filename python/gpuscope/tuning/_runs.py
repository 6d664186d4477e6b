"""Reads a table of measured runs, which people type by hand or save from a spreadsheet."""

import csv
import io
import re
import unicodedata
from pathlib import Path

from gpuscope._common.text_files import read_text
from gpuscope.errors import ReadError
from gpuscope.tuning._curve import Run

_CLOCKS_MHZ = (10, 100_000)
_NEEDED = ("sm_clock_mhz", "seconds", "joules")
_COLUMNS = (*_NEEDED, "memory_clock_mhz")
_UNITS = {"", "mhz", "s", "seconds", "j", "joules"}
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
_GROUPED = re.compile(r"[1-9]\d{0,2}([.,])\d{3}(\1\d{3})*")

_Rows = list[tuple[int, dict[str, str]]]


def read_runs(path: Path) -> list[Run]:
    text = read_text(path, most_mib=1, errors="replace")
    try:
        separator, rows = _table(unicodedata.normalize("NFKC", text))
        mark = _decimal_mark(rows, separator)
        runs = [_run(line, cells, mark) for line, cells in rows]
        if not all(_CLOCKS_MHZ[0] <= run.sm_clock_mhz < _CLOCKS_MHZ[1] for run in runs):
            raise ValueError("its SM clocks are not all in MHz")
    except (ValueError, csv.Error) as error:
        raise ReadError(f"cannot read {path}: {error}") from None
    return runs


def _word(cell: str) -> str:
    return re.sub(r"[\W_]+", "_", cell.lower()).strip("_")


def _table(text: str) -> tuple[str, _Rows]:
    """The separator, and each row of data under the header, with the number of its line."""
    absent = list(_NEEDED)
    for separator in ",;\t":
        reader = csv.reader(io.StringIO(text, None), delimiter=separator, skipinitialspace=True)
        for row in reader:
            names = list(map(_word, row))
            absent = min(absent, [name for name in _NEEDED if name not in names], key=len)
            if absent:
                continue
            rows = []
            for row in reader:
                if any(_NUMBER.fullmatch(cell.strip()) for cell in row[len(names) :]):
                    raise ValueError(
                        f"line {reader.line_num} has more numbers than there are columns"
                    )
                cells = dict(zip(names, row, strict=False))
                cells = {name: re.sub(r"[\s']", "", cells.get(name, "")) for name in _COLUMNS}
                if not {*map(_word, cells.values())} <= {*_UNITS, *_COLUMNS}:
                    rows.append((reader.line_num, cells))
            return separator, rows
    raise ValueError(f"it has no column {absent[0]!r}")


def _decimal_mark(rows: _Rows, separator: str) -> str | None:
    """The mark that the unambiguous numbers use. With none of those, 1,234 may mean either."""
    cells = [cell for _, row in rows for cell in row.values()]
    telling = (re.search(r"([.,])[^.,]*$", c) for c in cells if not _GROUPED.fullmatch(c))
    marks = {found[1] for found in telling if found}
    if len(marks) > 1:
        raise ValueError("some of its numbers have a decimal point, and some a decimal comma")
    plain = separator != ";" and not any("," in cell for cell in cells)
    return next(iter(marks), "." if plain else None)


def _run(line: int, cells: dict[str, str], mark: str | None) -> Run:
    def number(name: str) -> float:
        cell = cells[name]
        if mark is None and _GROUPED.fullmatch(cell):
            if not name.endswith("mhz"):
                raise ValueError(f"on line {line}, {cell} is ambiguous: write it as 1234 or 1.2340")
            return float(re.sub("[.,]", "", cell))
        plain = cell.replace("." if mark == "," else ",", "").replace(",", ".")
        if not _NUMBER.fullmatch(plain):
            raise ValueError(f"on line {line}, {name} is {cell!r}, and not a number")
        return float(plain)

    clock, seconds, joules = map(number, _NEEDED)
    memory = number("memory_clock_mhz") if cells["memory_clock_mhz"] else None
    return Run(clock, seconds, joules, memory)
