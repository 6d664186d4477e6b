"""Values as people read them. Text from a trace is made harmless here."""

import re
from collections.abc import Iterable

from rich.cells import cell_len, chop_cells, set_cell_size

from gpuscope._common.sanitize import printable as printable
from gpuscope._common.sites import short_site as short_site
from gpuscope._common.units import UNKNOWN as UNKNOWN
from gpuscope._common.units import counted as counted
from gpuscope._common.units import duration as duration
from gpuscope._common.units import energy as energy
from gpuscope._common.units import flop_rate as flop_rate
from gpuscope._common.units import number as number
from gpuscope._common.units import percent as percent
from gpuscope._common.units import power as power
from gpuscope._common.units import rate as rate
from gpuscope._common.units import size as size
from gpuscope.reports.names import short_name, told_apart

LONGEST = 4096
"""Longer text is cut to this many characters before it is shortened."""

# A short command, or a number and its unit.
_UNBROKEN = re.compile(r"`[^`]{1,36}`|\d (?:[nµm]?s|[KMGT]iB|[mk]?J|W)\b")
_INSTANTS = ("start_ns", "end_ns", "time_ns")
_IDENTIFIERS = ("rank", "device", "stream", "thread", "pool", "stack", "correlation", "line")
_UNITS = {"_ns": duration, "_bytes": size, "_j": energy, "_w": power, "bytes_per_s": rate}
_UNITS |= {"flops_per_s": flop_rate, "share": percent, "fragmentation": percent}


def fit(cell: str, width: int, *, right: bool = False) -> str:
    """`cell` padded or cut to `width` columns of a terminal."""
    if (spare := width - cell_len(cell)) < 0:
        return set_cell_size(cell, width - 1) + "…"
    return " " * spare + cell if right else cell + " " * spare


def cut(words: str, width: int) -> str:
    """Text from anywhere, made harmless, in at most `width` columns."""
    words = printable(words[: 4 * width + 1])
    return "" if width < 1 else words if cell_len(words) <= width else fit(words, width)


def wrap(words: str, width: int, most_lines: int = 1000) -> list[str]:
    """Text from anywhere, made harmless, broken at spaces where it has some."""
    lines = [""]
    words = printable(words[: 2 * width * most_lines + 1])
    tied = _UNBROKEN.sub(lambda m: m[0].replace(" ", "\0" if len(m[0]) < width else " "), words)
    for word in (word.replace("\0", " ") for word in tied.split(" ")):
        joined = f"{lines[-1]} {word}" if lines[-1] else word
        if cell_len(joined) <= width:
            lines[-1] = joined
        elif cell_len(word) <= width:
            lines.append(word)
        else:
            lines[-1:] = chop_cells(joined, max(width, 2))
    if len(lines) > most_lines > 0:
        lines[most_lines - 1] = cut(f"{lines[most_lines - 1]} {lines[most_lines]}…", width)
    return lines[:most_lines]


def abridged(words: str, width: int) -> str:
    """Kernels' names often differ only at their ends, so the middle is cut."""
    if len(words) <= width or not words.isascii():
        return words
    tail = width // 2
    return f"{words[: width - tail - 1]}…{words[-tail:]}"


def abridged_apart(cells: Iterable[str], width: int) -> dict[str, str]:
    """Each cell `abridged`. Those that would then look alike get the words where they differ."""

    def label(cell: str, marks: str) -> str:
        marks = marks[: 2 * width // 3]
        return abridged(cell, width - len(marks)) + marks

    return told_apart(cells, label, lambda cell: re.split(r"[\W_]+", cell))


def pair(first: str, joint: str, second: str) -> str:
    """Two quantities, with their unit said once if they share it: `127 -> 95.0 ms`."""
    return f"{first.removesuffix(' ' + second.partition(' ')[2])} {joint} {second}"


def instant(time_ns: int, origin_ns: int) -> str:
    """A time as `--from` and `--to` take it: seconds since the trace began."""
    seconds = (time_ns - origin_ns) / 1e9
    return f"{seconds:.{6 if 0 < seconds < 0.05 and seconds != round(seconds, 3) else 3}f} s"


def shown(column: str, value: object, origin_ns: int | None = None) -> str:
    """Like `cell`, with kernels and call sites by their short names."""
    if isinstance(value, str):
        value = value[:LONGEST]
        value = short_name(value) if column in ("name", "subject") else value
        value = short_site(value) if column in ("call_site", "inside", "subject") else value
    return cell(column, value, origin_ns)


def cell(column: str, value: object, origin_ns: int | None = None) -> str:
    """A value in the unit that its column's name implies."""
    if value is None:
        return UNKNOWN
    if isinstance(value, bool):
        return "yes" if value else "no"
    if not isinstance(value, int | float):
        return printable(str(value))
    if column.endswith("address") and isinstance(value, int):
        return f"{value % 2**64:#x}"
    if column in _INSTANTS and origin_ns is not None:
        return instant(int(value), origin_ns)
    if column in _IDENTIFIERS + _INSTANTS:
        return str(value)
    for ending, write in _UNITS.items():
        if f"_{column}".endswith(ending):
            return write(value)
    plain = f"{value:,}" if isinstance(value, int) else number(value)
    return plain + {"pct": "%", "mhz": " MHz"}.get(column.rpartition("_")[2], "")
