"""The public methods behind the screens. The core's tests check their figures at random."""

import random

import polars as pl
import pytest

import gpuscope
from gpuscope.tui import curves, levels
from gpuscope.tui.scope import Scope, Span


def test_a_timeline_adds_up_to_the_summaries(trace):
    busy = dict(trace.timeline(37).group_by("table").agg(pl.sum("busy_ns")).rows())
    assert busy == {"kernels": 651_000_000, "copies": 5_000_000, "ranges": 1_000_000_000}


def test_a_search_starts_from_either_end(trace):
    first, last = (trace.find_event("SOFT", backward=way)["start_ns"][0] for way in (False, True))
    assert (first - trace.origin_ns, last - trace.origin_ns) == (55_000_000, 975_000_000)


@pytest.mark.parametrize("arguments", [{"buckets": 0}, {"buckets": 10**30}, {"table": "sensors"}])
def test_senseless_arguments_are_refused(trace, arguments):
    with pytest.raises(gpuscope.UsageError):
        trace.timeline(**arguments)


@pytest.mark.parametrize("length_ms", [1001, 200, 30, 2])
def test_the_memory_chart_keeps_its_peak_at_every_zoom(trace, monkeypatch, length_ms):
    """The whole curve, the index and the sums each serve some of these."""
    monkeypatch.setattr(curves, "_FINE_BUCKETS", 64)
    monkeypatch.setattr(levels, "_buckets_for", lambda _: 2048)
    scope = Scope(trace)
    peak = trace.memory_summary().row(0, named=True)
    start_ns = max(peak["peak_time_ns"] - length_ms * 10**6 // 2, scope.bounds.start_ns)
    span = Span(start_ns, min(start_ns + length_ms * 10**6, scope.bounds.end_ns))
    found = curves.memory(scope, span, 20)
    assert found.suffice(span, 20)
    allocated = found.layers[0]
    assert allocated.over(span) == peak["peak_allocated_bytes"]
    assert abs(allocated.highest_at(span) - peak["peak_time_ns"]) <= allocated.step_ns


@pytest.mark.parametrize("flawed", [False, True])
def test_summed_levels_equal_a_replay_or_are_not_given(monkeypatch, flawed):
    monkeypatch.setattr(levels, "_buckets_for", lambda _: 100)
    chance, live, rows = random.Random(1), {}, [(0, "segment_alloc", 0, 1 << 30)]
    for time_ns in sorted(chance.choices(range(1, 10_000), k=3000)):
        address = chance.randrange(1, 40) << 20
        if (size := live.pop(address, None)) is None:
            live[address] = chance.randrange(1, 1000)
            rows.append((time_ns, "alloc", address, live[address]))
        else:
            rows.append((time_ns, "free", address, size + flawed))
    events = pl.DataFrame(rows, ["time_ns", "action", "address", "size_bytes"], orient="row")
    trace = gpuscope.from_frames(memory_events=events.with_columns(layer=pl.lit("pool")))
    index = levels.Levels(trace, Scope(trace).bounds)
    for start_ns in (400, 1234, 5000, 9650):
        summed = index.summed(Span(start_ns, start_ns + 300), 100)
        assert (summed is None) == flawed
        if summed:
            replayed = trace.select(start_ns=start_ns, end_ns=start_ns + 300).memory_timeline(100)
            assert summed[0].equals(replayed[summed[0].columns])


async def test_idle_python_threads_come_last_in_the_timeline(explore, tables):
    start_ns, end_ns = tables["ranges"].select(pl.min("start_ns"), pl.max("end_ns")).row(0)
    frames = pl.DataFrame({"thread": [1] * 30 + [2], "depth": [*range(30), 0]}).with_columns(
        start_ns=start_ns, end_ns=end_ns, kind=pl.lit("python"), name=pl.format("f{}", "thread")
    )
    ranges = pl.concat([frames, tables["ranges"].with_columns(thread=2)], how="diagonal_relaxed")
    async with explore(gpuscope.from_frames(**{**tables, "ranges": ranges})) as user:
        await user.press("2")
        assert user.row_of("▏step") < user.row_of("▏f2") < user.row_of("▏f1")
