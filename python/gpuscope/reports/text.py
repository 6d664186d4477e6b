"""Values as people read them. Text from a trace is made harmless here."""

from gpuscope._common.sanitize import printable as printable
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

_INSTANTS = ("start_ns", "end_ns", "time_ns")
_IDENTIFIERS = ("rank", "device", "stream", "thread", "pool", "stack", "correlation", "line")


def abridged(words: str, width: int) -> str:
    """Kernels' names often differ only at their ends, so the middle gives way."""
    if len(words) <= width or not words.isascii():
        return words
    tail = width // 2
    return f"{words[: width - tail - 1]}…{words[-tail:]}"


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
        return rate(value)
    if column.endswith("flops_per_s"):
        return flop_rate(value)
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
