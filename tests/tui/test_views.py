"""The public methods behind the screens. The core's tests check their figures at random."""

import polars as pl
import pytest

import gpuscope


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
