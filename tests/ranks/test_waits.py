"""Waiting, clocks and stragglers, on jobs whose answers are planted."""

import json
import random

import polars as pl
import pytest

import gpuscope

STEP_NS, TRANSFER_NS, LATE_NS = 10_000_000, 400_000, 2_000_000


def job(ranks, steps, late, skews, seed=0, drift=0.0):
    """Each step computes and then all-reduces twice. Returns its tables, and each rank's wait."""
    rng = random.Random(seed)
    kernels, ranges, waits = [], [], [0] * ranks
    now = 10**12
    for step in range(steps):

        def clock(rank, time):
            return time + skews[rank] + int(rank * drift * (time - 10**12))

        began = now
        for _ in range(2):
            took = [
                3_000_000 + rng.randrange(100_000) + LATE_NS * (r == late(step))
                for r in range(ranks)
            ]
            done = now + max(took) + TRANSFER_NS
            for rank in range(ranks):
                waits[rank] += max(took) - took[rank]
                spans = [
                    ("gemm", now, now + took[rank]),
                    ("ncclDevKernel_AllReduce", now + took[rank], done),
                ]
                kernels += [
                    (n, clock(rank, a), clock(rank, b) + rng.randrange(500), rank)
                    for n, a, b in spans
                ]
            now = done + rng.randrange(10_000, 300_000)
        ranges += [
            (f"ProfilerStep#{step}", clock(r, began), clock(r, now), r) for r in range(ranks)
        ]
    columns = ["name", "start_ns", "end_ns", "rank"]
    tables = {"kernels": kernels, "ranges": ranges}
    return {name: pl.DataFrame(rows, columns, orient="row") for name, rows in tables.items()}, waits


def test_a_rotating_straggler_is_named_despite_skewed_clocks():
    skews = [0, 7_000_000, -45_000_000, 3 * 10**9, 250_000]
    tables, waits = job(5, 30, lambda step: 1 + step // 10, skews)
    trace = gpuscope.from_frames(**tables)
    summary = trace.rank_summary()
    assert summary["clock_offset_ns"].to_list() == pytest.approx(skews, abs=500)
    assert summary["wait_ns"].to_list() == pytest.approx(waits, rel=1e-3)
    assert summary["transfer_ns"].to_list() == pytest.approx([60 * TRANSFER_NS] * 5, rel=2e-3)
    assert summary["late_count"].to_list() == [0, 20, 20, 20, 0]
    steps = trace.stragglers()
    assert steps["late_rank"].to_list() == [1] * 10 + [2] * 10 + [3] * 10
    assert steps["late_ns"].to_list() == pytest.approx([2 * LATE_NS] * 30, rel=0.06)
    by_rank = trace.rank_steps().group_by("rank").agg(pl.sum("wait_ns", "late_ns")).sort("rank")
    assert by_rank.equals(summary.select(by_rank.columns))


def test_drifting_clocks_are_followed():
    tables, _ = job(3, 1500, lambda step: 0, [0, 0, 0], drift=1e-4)
    assert gpuscope.from_frames(**tables).stragglers()["late_rank"].unique().to_list() == [0]


@pytest.mark.parametrize("short", [0, 2])
def test_recordings_may_begin_and_end_apart(short):
    skews = [0, 900_000, -400_000]
    tables, _ = job(3, 40, lambda step: 1, skews)
    position = pl.int_range(pl.len()).over("rank")
    cut = (pl.col("rank") == short) & (position < 6) | (pl.col("rank") == 1) & (position >= 150)
    trace = gpuscope.from_frames(kernels=tables["kernels"].filter(~cut))
    summary = trace.rank_summary()
    assert summary["clock_offset_ns"].to_list() == pytest.approx(skews, abs=500)
    assert summary["late_count"].to_list() == [0, 72, 0]
    assert "unmatched-collective" in trace.known_diagnostics()["code"]


def test_outliers_in_memory_and_compute_are_flagged():
    tables, _ = job(6, 4, lambda step: 2, [0] * 6)
    sizes = [1000, 1010, 990, 1000, 1600, 1005]
    memory = {"time_ns": [10**12] * 6, "action": ["alloc"] * 6, "address": [512] * 6}
    trace = gpuscope.from_frames(
        **tables, memory_events=memory | {"size_bytes": sizes, "rank": range(6)}
    )
    assert trace.rank_summary()["outlier"].to_list() == [
        None,
        None,
        "compute",
        None,
        "memory",
        None,
    ]


def test_ranks_without_collectives_have_no_waiting():
    kernels = {"start_ns": [0, 0], "end_ns": [5, 5], "name": ["k"] * 2, "rank": [0, 1]}
    trace = gpuscope.from_frames(kernels=kernels)
    assert (
        trace.rank_summary().select("busy_ns", "wait_ns", "energy_j").rows()
        == [(5, None, None)] * 2
    )
    with pytest.raises(gpuscope.MissingDataError, match="NCCL"):
        trace.stragglers()


def test_the_report_names_the_straggler(tmp_path, cli):
    tables, _ = job(4, 12, lambda step: 3, [0, 5_000_000, -5_000_000, -9_000_000])
    gpuscope.from_frames(**tables).save(tmp_path / "t.bin")
    assert "Rank 3 is the straggler in 12 of 12 steps" in cli("report", tmp_path / "t.bin").stdout


def test_eight_real_ranks_give_the_published_figures(shared):
    public = shared / "data/public"
    manifest = json.loads((public / "manifest.json").read_text())
    truths = [entry["truth"] for entry in manifest if "dlrm_8rank" in entry["file"]]
    trace = gpuscope.load(public / "kineto/dlrm_8rank")
    assert trace.gpu_time().select(
        "rank", "span_ns", "busy_ns", "comm_ns", "overlap_ns"
    ).rows() == [
        (
            t["rank"],
            t["gpu_span_ns"],
            t["gpu_busy_union_ns"],
            t["nccl_union_ns"],
            t["nccl_compute_overlap_ns"],
        )
        for t in truths
    ]
    assert trace.rank_summary()["collective_count"].to_list() == [8] * 8
