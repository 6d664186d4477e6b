"""Jobs with several communicators: who began the waits, why, and what each group moved."""

import json
import random

import polars as pl
import pytest
from parallel_job import MESSAGE_BYTES, TRANSFER_NS, Job

import gpuscope

MS = 1_000_000


def slower(planted, factor=1.5):
    return lambda step, rank: factor if rank == planted else 1


def opened(job, without=(), **changes):
    tables = {name: table for name, table in job.tables().items() if name not in without}
    return gpuscope.from_frames(**tables | changes)


@pytest.mark.parametrize(
    "shape", [(2, 2, 2), (4, 3, 2), (2, 4, 1), (1, 3, 3), (2, 1, 4), (1, 4, 1)]
)
@pytest.mark.parametrize("hosts", [True, False])
def test_the_planted_rank_is_named_and_not_those_that_waited_for_it(shape, hosts):
    planted = random.Random(sum(shape)).randrange(shape[0] * shape[1] * shape[2])
    job = Job(*shape, 12, slow=slower(planted), skew_ns=20 * MS)
    trace = opened(job, without=() if hosts else ("metadata",))
    assert trace.stragglers()["late_rank"][1:].to_list() == [planted] * 11
    summary = trace.rank_summary()
    assert summary["clock_offset_ns"].to_list() == pytest.approx(job.skews, abs=2000)
    assert summary["wait_ns"].to_list() == pytest.approx(job.waits, abs=100_000)
    assert trace.explain_waits()["rank", "cause"].rows() == [(planted, "kernels")]


def test_a_pause_counts_once_and_its_waits_are_followed(tmp_path, cli):
    trace = opened(Job(2, 1, 2, 12, pause=lambda step, rank: 60 * MS * (rank == 2)))
    assert trace.stragglers()["late_ns"].to_list() == pytest.approx([60 * MS] * 12, rel=0.01)
    assert trace.explain_waits()["rank", "cause"].rows() == [(2, "host")]
    links = trace.wait_chain()["rank", "description", "waiting_ranks"].rows()
    assert links == [(2, "data", [0]), (2, "tensor", [3]), (3, "data", [1])]
    trace.save(path := tmp_path / "t.bin")
    (message,) = trace.findings().filter(rule="late-rank")["message"]
    assert message.startswith("Rank 2 is the straggler in 12 of 12 steps, typically by 60")
    shown = json.loads(cli("ranks", path, "--format", "json").stdout)
    assert [*shown] == ["ranks", "stragglers", "chain", "communicators", "bandwidth"]
    assert "tensor,3," in cli("ranks", path, "--section", "chain", "--format", "csv").stdout
    cli("report", path, "--html", tmp_path / "t.html")
    assert all(part in (tmp_path / "t.html").read_text() for part in ("Chain of waits", "Groups"))


def test_a_trace_of_few_steps_counts_a_pause_once():
    trace = opened(Job(2, 1, 2, 3, pause=lambda step, rank: 60 * MS * (rank == 2)))
    rank, late_ns = trace.explain_waits()["rank", "late_ns"].row(0)
    assert (rank, 119 * MS <= late_ns <= 181 * MS) == (2, True)


@pytest.mark.parametrize("shape", [(2, 2, 2), (1, 2, 1), (4, 1, 2)])
@pytest.mark.parametrize("without", [(), ("collective_calls", "communicators", "metadata")])
def test_a_balanced_job_names_no_one(shape, without):
    trace = opened(Job(*shape, 12), without)
    assert trace.explain_waits().is_empty()
    assert trace.findings().filter(pl.col("rule").is_in(["hang", "late-rank"])).is_empty()
    assert (trace.rank_summary()["clock_offset_ns"].fill_null(0).abs() < 2000).all()


def test_without_groups_no_clock_is_invented():
    job = Job(2, 4, 1, 8, slow=slower(5))
    trace = opened(job, ("collective_calls", "communicators", "metadata"))
    assert (trace.rank_summary()["clock_offset_ns"].fill_null(0) == 0).all()
    assert {*trace.explain_waits()["rank"]} <= {5}
    assert "groups-unknown" in trace.known_diagnostics()["code"]


def test_the_cause_is_told_from_clocks_and_grids():
    job = Job(2, 1, 2, 8, slow=slower(1))
    kernels = job.tables()["kernels"]
    larger = kernels.with_columns(grid_x=pl.col("grid_x") * (2 + (pl.col("rank") == 1)))
    assert opened(job, kernels=larger).explain_waits()["cause"].item() == "work"
    mhz = pl.when(rank=1).then(1300.0).otherwise(1980.0)
    sensors = kernels.select("rank", time_ns="start_ns", sensor=pl.lit("sm_clock_mhz"), value=mhz)
    cause, message = opened(job, sensors=sensors).explain_waits()["cause", "message"].row(0)
    assert (cause, "1,300 MHz against 1,980" in message) == ("clock", True)


def test_one_process_may_drive_several_gpus():
    tables = Job(4, 1, 1, 8, slow=slower(2)).tables()
    trace = gpuscope.from_frames(
        kernels=tables["kernels"].rename({"rank": "device"}),
        ranges=tables["ranges"].filter(rank=0),
    )
    assert trace.stragglers()["late_rank", "late_device"].unique().rows() == [(0, 2)]
    assert (
        "GPU 2 of rank 0 is the straggler"
        in trace.findings().filter(rule="late-rank")["message"][0]
    )


def test_totals_bandwidth_and_bubbles():
    job = Job(4, 3, 1, 6)
    trace = opened(job)
    first = trace.communicator_summary().filter(description="tensor").row(0, named=True)
    assert (first["ranks"], first["count"]) == ([0, 1, 2, 3], 24)
    assert first["size_bytes"] == 24 * MESSAGE_BYTES
    assert first["bus_bytes_per_s"] == pytest.approx(1.5e9 * MESSAGE_BYTES / TRANSFER_NS, rel=0.01)
    assert trace.communicator_summary(by_size=True)["from_bytes"].unique().item() == MESSAGE_BYTES
    rows = trace.collectives().collect()
    assert (rows["wait_ns"] + rows["transfer_ns"] == rows["end_ns"] - rows["start_ns"]).all()
    assert rows.filter(rank=1, kind="all_reduce")["sequence"].to_list() == [*range(24)]
    stages = trace.pipeline_summary()
    assert stages["ranks"].to_list() == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11]]
    # Of the 4 turns that 2 microbatches take through 3 stages, each stage stands for 2.
    assert stages["bubble_share"].to_list() == pytest.approx([0.5] * 3, abs=0.05)


@pytest.mark.parametrize("seed", range(5))
def test_exposed_time_is_what_no_compute_hides(seed):
    rng = random.Random(seed)
    rows = [
        (
            rng.choice(["gemm", "ncclAllReduce"]),
            start := rng.randrange(3000),
            start + rng.randrange(90),
        )
        for _ in range(80)
    ]
    hidden = {t for name, start, end in rows if name == "gemm" for t in range(start, end)}
    spent = {t for name, start, end in rows if name != "gemm" for t in range(start, end)}
    kernels = pl.DataFrame(rows, ["name", "start_ns", "end_ns"], orient="row")
    found = gpuscope.from_frames(kernels=kernels).collectives().collect()
    assert (found["exposed_ns"].sum(), found["wait_ns"].count()) == (len(spent - hidden), 0)


def write_kineto(job, folder, *, peers=True, sequences=False, drop=0):
    """As PyTorch writes it: no host, and the group on each kernel. Rank 1 may start late."""
    calls = {call[-1]: call for call in job.calls}
    for rank in range(job.count):
        events, counts = [], {}
        for _, name, start, end, correlation, _ in (row for row in job.kernels if row[0] == rank):
            args = {"correlation": correlation, "device": rank, "stream": 7}
            if call := calls.get(correlation):
                _, _, kind, group, size, peer, _ = call
                counts[group] = counts.get(group, 100) + 1
                args |= {"Collective name": kind.replace("_", ""), "Process Group Name": group}
                args |= {"In msg nelems": size // 2, "dtype": "BFloat16"}
                args["Process Group Ranks"] = "[0, 1, ..., 9]"
                args |= {"Dst Rank" if kind == "send" else "Src Rank": peer} if peers else {}
                args |= {"Seq": counts[group]} if sequences else {}
            event = {"ph": "X", "cat": "kernel", "name": name, "pid": rank, "tid": 7, "args": args}
            events.append(event | {"ts": start / 1000, "dur": (end - start) / 1000})
        config = [{"pg_name": name, "ranks": own[1]} for name, own in job.groups[rank].items()]
        trace = {"traceEvents": events[drop * (rank == 1) :]}
        trace["distributedInfo"] = {"rank": rank, "pg_config": config}
        (folder / f"{rank}.json").write_text(json.dumps(trace))
    return gpuscope.load(folder)


@pytest.mark.parametrize("peers", [True, False])
def test_groups_are_read_from_pytorch(tmp_path, peers):
    job = Job(2, 4, 2, 6, slow=slower(9))
    trace = write_kineto(job, tmp_path, peers=peers)
    summary = trace.rank_summary()
    assert summary["clock_offset_ns"].to_list() == [0] * 16
    assert summary["wait_ns"].to_list() == pytest.approx(
        job.waits, abs=100_000 if peers else 2 * MS
    )
    assert trace.explain_waits()["rank"].to_list() == [9]
    sent = trace.communicator_summary().filter(kind="send").row(0, named=True)
    assert (sent["ranks"], sent["size_bytes"]) == ([0, 4, 8, 12], sent["count"] * MESSAGE_BYTES)


def test_stated_sequences_match_recordings_that_begin_far_apart(tmp_path):
    trace = write_kineto(Job(2, 1, 1, 30, slow=slower(0)), tmp_path, sequences=True, drop=100)
    matched = trace.collectives().filter(rank=0).drop_nulls("wait_ns").collect()
    assert matched["sequence"].to_list() == [*range(151, 221)]


@pytest.mark.parametrize("name", ["even.bin", "even-kineto"])
def test_real_ranks_that_share_a_gpu_have_no_straggler(shared, cli, name):
    trace = gpuscope.load(path := shared / "data/recorded/jobs" / name)
    assert trace.rank_summary()["clock_offset_ns"].to_list() == [0] * 4
    assert trace.findings().filter(pl.col("rule").is_in(["hang", "late-rank"])).is_empty()
    assert "No rank holds the others up" in cli("report", path).stdout
