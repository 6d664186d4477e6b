"""Memory that was held but not needed. `docs/reference/waste.md` defines every figure."""

from collections.abc import Mapping

import polars as pl

from gpuscope._analysis import waste_words as words
from gpuscope._engine.arguments import integer, number
from gpuscope._engine.handle import Handle
from gpuscope.errors import UsageError

_WINDOW_BYTES = 32 << 20
"""The search compacts the records of this much of a run at a time."""


def _checked(thresholds: Mapping[str, float] | None) -> list[tuple[str, float]]:
    try:
        return [(str(rule), float(value)) for rule, value in dict(thresholds or {}).items()]
    except (TypeError, ValueError, OverflowError):
        wanted = "map rules to numbers, as in {'temporary-idleness': 5}"
        raise UsageError(f"thresholds must {wanted}, which {thresholds!r} does not") from None


def findings(
    handle: Handle, thresholds: Mapping[str, float] | None, layer: str | None, by_object: bool
) -> pl.DataFrame:
    search = _checked(thresholds), layer, _WINDOW_BYTES
    frame = handle.frame("memory_waste", *search, bool(by_object))
    return frame.with_columns(
        notable=pl.lit(False) if by_object else words.is_notable(),
        evidence=pl.Series(map(words.evidence, frame.iter_rows(named=True)), dtype=pl.String),
        advice=pl.Series(map(words.advice, frame.iter_rows(named=True)), dtype=pl.String),
    )


def needed(
    handle: Handle, thresholds: Mapping[str, float] | None, layer: str | None
) -> pl.DataFrame:
    return handle.frame("memory_needed", _checked(thresholds), layer, _WINDOW_BYTES)


def heatmap(
    handle: Handle, address: int, time_ns: int, buckets: int, steps: int, layer: str | None
) -> pl.DataFrame:
    if isinstance(address, int) and 2**63 <= address < 2**64:
        address -= 2**64
    place = integer("address", address), number("time_ns", time_ns)
    shape = integer("buckets", buckets), integer("steps", steps)
    return handle.frame("memory_heatmap", *place, *shape, layer)
