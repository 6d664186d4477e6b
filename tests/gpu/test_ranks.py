"""Real NCCL ranks, which share one GPU: their groups, a straggler, and hangs."""

import json
from pathlib import Path

import polars as pl
import pytest

import gpuscope

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore::gpuscope.DamagedTraceWarning")]

JOBS = Path(__file__).parent / "jobs"
GROUPS = {
    "spawn": [[0, 1], [0, 1, 2, 3], [0, 2], [1, 3], [2, 3]],
    "grid": sorted(
        [[*range(8)], *([r, r + step] for step in (1, 2, 4) for r in range(8) if not r & step)]
    ),
}


def line(file, mark):
    lines = enumerate((JOBS / file).read_text().splitlines(), 1)
    return next(f"{file}:{number} " for number, text in lines if text.endswith(f" {mark}"))


@pytest.fixture(params=GROUPS)
def job(request, rank_job):
    job = rank_job(request.param)
    job.groups = GROUPS[request.param]
    job.phase = lambda name: job.trace.select(start_ns=job.said[name][0], end_ns=job.said[name][1])
    return job


def test_every_collective_has_its_group(job):
    summary = job.trace.communicator_summary()
    assert sorted(summary.unique("communicator")["ranks"].to_list()) == job.groups
    collectives = job.trace.collectives().collect()
    assert collectives.height == job.trace.collective_calls.collect().height
    assert collectives["communicator"].null_count() == collectives["wait_ns"].null_count() == 0
    assert {*collectives["size_bytes"]} == {4, 64 * 256 * 4, 256 * 256 * 4}
    codes = {*job.trace.diagnostics.collect()["code"]}
    assert not codes & {"open-range", "rank-assigned", "ranks-missing", "groups-unknown"}
    assert job.trace.explain_hang().is_empty()


def test_a_balanced_job_names_no_one(job):
    assert job.phase("even").explain_waits()["rank"].drop_nulls().is_empty()


def test_a_rank_that_sleeps_is_named_with_its_line(job):
    trace = job.phase("late")
    (verdict,) = trace.explain_waits().to_dicts()
    assert (verdict["rank"], verdict["cause"]) == (2, "host")
    assert line("parallel.py", "sleep") in verdict["message"]
    late_ns = trace.stragglers().filter(late_rank=2)["late_ns"].median()
    assert late_ns == pytest.approx(60e6, rel=0.1)


@pytest.mark.parametrize("copy", ["_live", ""])
@pytest.mark.parametrize(
    ("name", "rank", "cause", "mark"),
    [
        ("stop", 3, "missing", "sleep"),
        ("stop_pipeline", 3, "missing", "sleep"),
        ("graph", 3, "missing", "sleep"),
        ("timeout", 1, "missing", "sleep"),
        ("mismatch", 2, "mismatch", "tensor"),
        ("dead", 1, "dead", None),
    ],
)
def test_a_hang_is_explained(rank_recordings, name, rank, cause, mark, copy):
    assert json.loads((rank_recordings / f"ranks_{name}.json").read_text())["copied_s"] < 10
    (row,) = gpuscope.load(rank_recordings / f"ranks_{name}{copy}.bin").explain_hang().to_dicts()
    assert (row["rank"], row["cause"]) == (rank, cause)
    assert not mark or line("parallel.py", mark) in row["message"]


def test_collectives_in_a_graph_have_their_groups(rank_recordings):
    replayed = (
        gpuscope.load(rank_recordings / "ranks_graph.bin")
        .collectives()
        .filter(size_bytes=32 * 256 * 4)
    )
    members = replayed.group_by("communicator").agg(pl.col("rank").unique().sort()).collect()
    assert sorted(members["rank"].to_list()) == [[0, 2], [1, 3]]


@pytest.mark.parametrize("name", ["spin", "spin_queue", "spin_graph"])
def test_a_kernel_that_runs_on_is_found_and_keeps_its_times(rank_recordings, rank_job, name):
    (row,) = gpuscope.load(rank_recordings / f"ranks_{name}_live.bin").explain_hang().to_dicts()
    assert row["cause"] == "kernel"
    assert ("spin.cu:" if name == "spin_queue" else "kernel spin(") in row["message"]
    trace = rank_job(name).trace
    times = trace.kernels.group_by("name").agg(
        pl.len(), (pl.col("end_ns") - pl.col("start_ns")).max()
    )
    after, before, spin = times.sort("name").collect().rows()
    assert (after[1], before[1], spin[1]) == (3001 if name == "spin_queue" else 4, 51, 2)
    assert spin[2] == pytest.approx(10e9, rel=0.01)
    assert trace.explain_hang().is_empty()
