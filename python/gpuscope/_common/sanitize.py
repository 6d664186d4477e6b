"""Keeps text from a trace from acting on a terminal or a spreadsheet."""

import re
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import polars as pl

CONTROLS = r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ufffe\uffff]"
"""Control characters, the marks that reorder or break lines, and the two that XML forbids."""

# A path that is not UTF-8 brings surrogates, which polars can neither hold nor match.
_UNSAFE = re.compile(rf"{CONTROLS}|[\ud800-\udfff]")


def printable(text: str) -> str:
    """`text` with everything that a terminal would obey written out as an escape."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text)


def say(message: str) -> None:
    """Tell the user something that is no result."""
    print(f"gpuscope: {printable(message)}", file=sys.stderr)


def escape_formulas(frame: "pl.LazyFrame") -> "pl.LazyFrame":
    """Put a quote before any text that a spreadsheet would run as a formula."""
    import polars.selectors as cs

    return frame.with_columns(cs.string().str.replace(r"^([=+\-@\t\r])", "'${1}"))
