"""Quantities as people read them."""

import argparse
import math
import re
from collections.abc import Collection, Iterable
from decimal import Decimal
from itertools import groupby

UNKNOWN = "-"

_TIME_UNITS = ((1, "ns"), (1e3, "µs"), (1e6, "ms"), (1e9, "s"))
_MORE_TIME_UNITS = {"us": 10**3, "m": 60 * 10**9, "h": 3600 * 10**9}
_BYTE_UNITS = ((1, "B"), (2**10, "KiB"), (2**20, "MiB"), (2**30, "GiB"), (2**40, "TiB"))
_RATE_UNITS = ((1, "B/s"), (1e3, "kB/s"), (1e6, "MB/s"), (1e9, "GB/s"), (1e12, "TB/s"))
_FLOP_UNITS = ((1, "FLOP/s"), (1e6, "MFLOP/s"), (1e9, "GFLOP/s"), (1e12, "TFLOP/s"))
_ENERGY_UNITS = ((1e-6, "µJ"), (1e-3, "mJ"), (1, "J"), (1e3, "kJ"), (1e6, "MJ"))
_SIZE = re.compile(r"(\d{1,19}\.?\d*)\s*(?:([kmgt])(i?b)?|b)?", re.IGNORECASE)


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


def parse_duration(text: str) -> int | None:
    """The nanoseconds in `300ms`, `10m` or the like. A bare number is of seconds."""
    found = re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*(ns|us|µs|ms|s|m|h)?", text.strip())
    units = {unit: int(ns) for ns, unit in _TIME_UNITS} | _MORE_TIME_UNITS
    return int(Decimal(found[1]) * units[found[2] or "s"]) if found else None


def parse_size(text: str) -> int:
    """`2G` and `2GiB` are powers of two, as in Slurm, and `2GB` is a power of ten."""
    if not (found := _SIZE.fullmatch(text.strip().lower())):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 2G, 500MB or 1.5GiB")
    base = 1000 if found[3] == "b" else 1024
    return int(Decimal(found[1]) * base ** " kmgt".index(found[2] or " "))


def parse_share(text: str) -> float:
    try:
        value = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        value = -1
    # A bare 5 would allow a job to take six times as long, which no one means.
    if not (0 <= value < 1 or (value >= 1 and text.endswith("%"))):
        raise argparse.ArgumentTypeError(f"{text!r} is not a part such as 5% or 0.05")
    return value


def size(size_bytes: float | None) -> str:
    return _scaled(size_bytes, _BYTE_UNITS, "B")


def rate(bytes_per_s: float | None) -> str:
    return _scaled(bytes_per_s, _RATE_UNITS, "B/s")


def flop_rate(flops_per_s: float | None) -> str:
    return _scaled(flops_per_s, _FLOP_UNITS, "FLOP/s")


def energy(joules: float | None) -> str:
    return _scaled(joules, _ENERGY_UNITS, "J")


def power(watts: float | None) -> str:
    return UNKNOWN if watts is None else f"{number(watts)} W"


def percent(fraction: float | None) -> str:
    return UNKNOWN if fraction is None else f"{fraction:.1%}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def spans(numbers: Iterable[int], most: int = 8) -> str:
    """Numbers as in `0-3, 8, 9`. Beyond `most` items, the rest are counted."""
    ordered, items = sorted(set(numbers)), list[tuple[int, int]]()
    for _, pairs in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0]):
        run = [number for _, number in pairs]
        items += [(run[0], run[-1])] if len(run) > 2 else [(number, number) for number in run]
    shown = ", ".join(f"{low}-{high}" if high > low else str(low) for low, high in items[:most])
    rest = sum(high - low + 1 for low, high in items[most:])
    return shown + f" and {rest:,} more" * bool(rest)


def ranks_text(ranks: Collection[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {spans(ranks)}"
