"""Checks the whole numbers that callers pass, before the core sees them."""

import operator
from collections.abc import Iterable
from contextlib import suppress
from typing import overload

from gpuscope.errors import UsageError


@overload
def integer(name: str, value: int, *, floats: bool = ..., within: range = ...) -> int: ...
@overload
def integer(name: str, value: None, *, floats: bool = ..., within: range = ...) -> None: ...
def integer(
    name: str, value: int | None, *, floats: bool = False, within: range | None = None
) -> int | None:
    """`value` as an integer of 64 bits. `None` stays as it is.

    With `floats`, 80e9 is as good as 80_000_000_000. A value outside `within` becomes the nearest
    one inside it.
    """
    if value is None:
        return None
    if floats and isinstance(value, float):
        with suppress(ValueError, OverflowError):
            value = int(value)
    try:
        number = operator.index(value)
    except TypeError:
        kind = "a number" if floats else "an integer"
        raise UsageError(f"{name} must be {kind}, not {value!r}") from None
    if within is not None:
        return max(within[0], min(number, within[-1]))
    if abs(number) >= 2**63:
        raise UsageError(f"{name} must fit in 64 bits, and {number} does not")
    return number


def integers(name: str, values: int | Iterable[int] | None) -> list[int] | None:
    """One integer or several, as a list."""
    if values is None:
        return None
    return [integer(name, v) for v in (values if isinstance(values, Iterable) else [values])]
