"""The analyses of time, against naive versions on seeded random input."""

import random

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import gpuscope


def intervals(rng, count, names, longest, key="name"):
    starts = [rng.randrange(2000) for _ in range(count)]
    return {
        "start_ns": starts,
        "end_ns": [start + rng.randrange(longest) for start in starts],
        key: rng.choices(names, k=count),
    }


@pytest.mark.parametrize(("count", "longest"), [(1, 9), (40, 3), (500, 10**12), (200_000, 10**9)])
def test_summaries_equal_polars(count, longest):
    frame = pl.DataFrame(intervals(random.Random(count), count, [*"abcdefg"], longest))
    took = pl.col("end_ns") - pl.col("start_ns")
    expected = frame.group_by("name").agg(
        count=pl.len().cast(pl.Int64),
        total_ns=took.sum(),
        mean_ns=took.mean(),
        median_ns=took.median(),
        min_ns=took.min(),
        max_ns=took.max(),
        stddev_ns=took.std(),
    )
    expected = expected.sort("total_ns", "name", descending=[True, False])
    trace = gpuscope.from_frames(kernels=frame, api_calls=frame)
    for found in (trace.kernel_summary().drop("category", "operator"), trace.api_summary()):
        assert_frame_equal(found, expected, rel_tol=1e-12)
        assert found["median_ns"].equals(expected["median_ns"])


def test_copies_of_unknown_size_are_not_taken_for_empty():
    copies = {
        "start_ns": [0, 0, 0],
        "end_ns": [1000, 500, 9],
        "kind": ["h2d", "h2d", "set"],
        "size_bytes": [5 << 30, None, None],
    }
    found = gpuscope.from_frames(copies=copies).copy_summary()
    assert found.select(
        "kind", "count", "total_ns", "size_bytes", "bytes_per_s", "unsized_count"
    ).rows() == [
        ("h2d", 2, 1500, 5 << 30, (5 << 30) * 1e6, 1),
        ("set", 1, 9, None, None, 1),
    ]


def ticks(rows):
    return {tick for row in rows for tick in range(row["start_ns"], row["end_ns"])}


@pytest.mark.parametrize("seed", range(10))
def test_gpu_time_equals_counting_ticks(seed):
    rng = random.Random(seed)
    kernels = pl.DataFrame(intervals(rng, 80, ["gemm", "ncclDevKernel_AllReduce"], 90))
    copies = pl.DataFrame(intervals(rng, 30, ["h2d"], 60, "kind") | {"size_bytes": [1] * 30})
    kernels = kernels.with_columns(device=pl.int_range(80) % 2, rank=pl.int_range(80) % 3)
    copies = copies.with_columns(device=pl.int_range(30) % 2, rank=pl.int_range(30) % 3)
    found = gpuscope.from_frames(kernels=kernels, copies=copies).gpu_time()
    assert found.height == 6
    for row in found.iter_rows(named=True):
        mine = [
            frame.filter(rank=row["rank"], device=row["device"]).to_dicts()
            for frame in (kernels, copies)
        ]
        compute = ticks(k for k in mine[0] if k["name"] == "gemm")
        comm, copying = ticks(k for k in mine[0] if k["name"] != "gemm"), ticks(mine[1])
        work = mine[0] + mine[1]
        assert row["span_ns"] == max(w["end_ns"] for w in work) - min(w["start_ns"] for w in work)
        assert row["busy_ns"] == len(compute | comm | copying) == row["span_ns"] - row["idle_ns"]
        assert (row["compute_ns"], row["comm_ns"]) == (len(compute), len(comm))
        assert (row["overlap_ns"], row["copy_ns"]) == (len(compute & comm), len(copying))


@pytest.mark.parametrize("seed", range(10))
def test_ranges_get_the_work_launched_inside_them(seed):
    rng = random.Random(seed)
    ranges = pl.DataFrame(intervals(rng, 60, [*"pqrs"], 200))
    ranges = ranges.with_columns(thread=pl.int_range(60) % 2, kind=pl.lit("operator"))
    calls = pl.DataFrame(intervals(rng, 200, ["cudaLaunchKernel"], 5))
    calls = calls.with_columns(thread=pl.int_range(200) % 2, correlation=pl.int_range(200))
    kernels = calls.select("correlation", name=pl.lit("k"), start_ns=pl.col("start_ns") + 700)
    kernels = kernels.with_columns(end_ns=pl.col("start_ns") + 3 + pl.col("correlation") % 20)
    found = gpuscope.from_frames(kernels=kernels, api_calls=calls, ranges=ranges).range_summary()
    for row in found.iter_rows(named=True):
        spans = ranges.filter(name=row["name"]).to_dicts()
        launched = [
            kernel
            for kernel, call in zip(kernels.to_dicts(), calls.to_dicts(), strict=True)
            if any(
                s["thread"] == call["thread"] and s["start_ns"] <= call["start_ns"] < s["end_ns"]
                for s in spans
            )
        ]
        assert (row["count"], row["kernel_count"]) == (len(spans), len(launched))
        assert row["kernel_ns"] == sum(k["end_ns"] - k["start_ns"] for k in launched)
        assert row["gpu_ns"] == len(ticks(launched))


def test_the_autograd_thread_and_unknown_launches_come_under_an_annotation():
    trace = gpuscope.from_frames(
        ranges={
            "start_ns": [0, 0],
            "end_ns": [100, 100],
            "name": ["backward", "aten::item"],
            "thread": [1, 1],
            "kind": ["annotation", "operator"],
        },
        api_calls={
            "start_ns": [10],
            "end_ns": [11],
            "name": ["launch"],
            "thread": [2],
            "correlation": [1],
        },
        kernels={
            "start_ns": [500, 50, 600],
            "end_ns": [507, 70, 900],
            "name": ["launched", "orphan", "late orphan"],
            "correlation": [1, None, None],
        },
    )
    assert dict(trace.range_summary().select("name", "gpu_ns").rows()) == {
        "backward": 27,
        "aten::item": 0,
    }
