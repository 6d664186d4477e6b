"""Checks the names and whole numbers that callers pass, before the core sees them."""

import math
import operator
from collections.abc import Collection, Iterable
from typing import overload

from gpuscope.errors import UsageError


def check_name(kind: str, name: str, known: Collection[str]) -> None:
    if name not in known:
        raise UsageError(f"no {kind} is named {name!r}: choose from {', '.join(known)}")


@overload
def integer(name: str, value: int, within: range | None = ...) -> int: ...
@overload
def integer(name: str, value: None, within: range | None = ...) -> None: ...
def integer(name: str, value: int | None, within: range | None = None) -> int | None:
    """`value` in 64 bits. One outside `within` becomes the nearest inside it."""
    if value is None:
        return None
    try:
        whole = operator.index(value)
    except TypeError:
        raise UsageError(f"{name} must be an integer, not {value!r}") from None
    if within is not None:
        return max(within[0], min(whole, within[-1]))
    if abs(whole) >= 2**63:
        raise UsageError(f"{name} must fit in 64 bits, and {whole} does not")
    return whole


def number(name: str, value: float | None, within: range | None = None) -> int | None:
    """Like `integer`, where 80e9 is as good as 80_000_000_000."""
    if isinstance(value, float) and math.isfinite(value):
        value = int(value)
    return integer(name, value, within)  # type: ignore[arg-type]


def integers(name: str, values: int | Iterable[int] | None) -> list[int] | None:
    """One integer or several, as a list."""
    if values is None:
        return None
    return [integer(name, v) for v in (values if isinstance(values, Iterable) else [values])]
