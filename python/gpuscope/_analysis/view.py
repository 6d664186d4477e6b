"""A trace reduced to what a screen can show."""

import polars as pl

from gpuscope._engine.arguments import number
from gpuscope._engine.handle import Handle

# The core takes differences of these, which must fit in 64 bits.
_USABLE = range(-(2**62), 2**62 + 1)


def timeline(
    handle: Handle, buckets: int, start_ns: int | None, end_ns: int | None, table: str | None
) -> pl.DataFrame:
    given = {"buckets": buckets, "start_ns": start_ns, "end_ns": end_ns}
    return handle.frame("timeline", *(number(*each, _USABLE) for each in given.items()), table)


def find_event(
    handle: Handle, text: str, time_ns: int | None, backward: bool, exact: bool
) -> pl.DataFrame:
    if time_ns is None:
        time_ns = _USABLE[-1 if backward else 0]
    return handle.frame("find_event", text, number("time_ns", time_ns, _USABLE), backward, exact)
