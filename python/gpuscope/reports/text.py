"""Values as people read them. Text from a trace is made harmless here."""

import math
import re

UNKNOWN = "-"

# Control characters, and the marks that reorder or break lines.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_INSTANTS = ("start_ns", "end_ns", "time_ns")
_IDENTIFIERS = ("rank", "device", "stream", "thread", "pool", "stack", "correlation", "line")

_TIME_UNITS = ((1, "ns"), (1e3, "µs"), (1e6, "ms"), (1e9, "s"))
_BYTE_UNITS = ((1, "B"), (2**10, "KiB"), (2**20, "MiB"), (2**30, "GiB"), (2**40, "TiB"))
_RATE_UNITS = ((1, "B/s"), (1e3, "kB/s"), (1e6, "MB/s"), (1e9, "GB/s"), (1e12, "TB/s"))
_ENERGY_UNITS = ((1e-6, "µJ"), (1e-3, "mJ"), (1, "J"), (1e3, "kJ"), (1e6, "MJ"))


def printable(text: str) -> str:
    """`text` with everything that a terminal would obey written out as an escape."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text)


def number(value: float) -> str:
    """Three significant digits, or all the digits before the point."""
    if value == 0 or not math.isfinite(value):
        return f"{value:g}"
    if abs(value) < 1e-4:
        return f"{value:.2e}"
    return f"{value:,.{max(0, 2 - math.floor(math.log10(abs(float(f'{value:.3g}')))))}f}"


def _scaled(value: float | None, units: tuple[tuple[float, str], ...], zero: str) -> str:
    if value is None:
        return UNKNOWN
    if value == 0:
        return f"0 {zero}"
    scale, unit = next((u for u in reversed(units) if abs(value) >= u[0] * 0.9995), units[0])
    whole = scale == 1 and isinstance(value, int)
    return f"{value if whole else number(value / scale)} {unit}"


def duration(ns: float | None) -> str:
    return _scaled(ns, _TIME_UNITS, "s")


def size(size_bytes: float | None) -> str:
    return _scaled(size_bytes, _BYTE_UNITS, "B")


def energy(joules: float | None) -> str:
    return _scaled(joules, _ENERGY_UNITS, "J")


def power(watts: float | None) -> str:
    return UNKNOWN if watts is None else f"{number(watts)} W"


def percent(fraction: float | None) -> str:
    return UNKNOWN if fraction is None else f"{fraction:.1%}"


def instant(time_ns: int, origin_ns: int) -> str:
    """A time as `--from` and `--to` take it: seconds since the trace began."""
    return f"{(time_ns - origin_ns) / 1e9:.3f} s"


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
    if column in _IDENTIFIERS or (column in _INSTANTS and origin_ns is None):
        return str(value)
    if column in _INSTANTS and origin_ns is not None:
        return instant(int(value), origin_ns)
    if column.endswith("bytes_per_s"):
        return _scaled(value, _RATE_UNITS, "B/s")
    if column.endswith(("share", "fragmentation")):
        return percent(value)
    plain = f"{value:,}" if isinstance(value, int) else number(value)
    match column.rpartition("_")[2]:
        case "ns":
            return duration(value)
        case "bytes":
            return size(value)
        case "j":
            return energy(value)
        case "w":
            return power(value)
        case "pct":
            return f"{plain}%"
        case "mhz":
            return f"{plain} MHz"
    return plain
