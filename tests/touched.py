"""Reads `operations` and `accesses` into plain values that a test can compare."""

from collections import defaultdict
from types import SimpleNamespace


def operations(trace, *kinds):
    """Each has its row's columns, and `touched`: sorted (mode, address, size, traffic)."""
    touched = defaultdict(list)
    columns = ["time_ns", "mode", "address", "size_bytes", "traffic_bytes", "exact"]
    for time_ns, *access, exact in trace.accesses.select(columns).collect().rows():
        assert exact == (access[-1] is not None)
        touched[time_ns].append(tuple(access))
    rows = trace.operations.sort("time_ns").collect().to_dicts()
    assert len({row["time_ns"] for row in rows}) == len(rows)
    order = lambda access: (*access[:3], access[3] or 0)  # noqa: E731
    found = [
        SimpleNamespace(**row, touched=sorted(touched.pop(row["time_ns"], []), key=order))
        for row in rows
    ]
    assert not touched
    return [each for each in found if each.kind in kinds or not kinds]
