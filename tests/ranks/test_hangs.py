"""Hangs, from Flight Recorder dumps and from the tables of recordings."""

import json
import pickle
import shutil
from collections import Counter, defaultdict
from pathlib import Path

import polars as pl
import pytest

import gpuscope

GROUPS = {"0": [0, 1, 2, 3], "1": [0, 1], "2": [2, 3], "3": [0, 2], "4": [1, 3]}
SECOND = 10**9


def call(group, sequence, name="all_reduce", *, done=False, size=256, **more):
    return {
        "pg_id": (int(group) + 1) // 2,
        "process_group": (group, "undefined"),
        "collective_seq_id": sequence,
        "p2p_seq_id": 0,
        "op_id": sequence,
        "profiling_name": f"nccl:{name}",
        "input_sizes": [[size, 4]],
        "input_dtypes": ["Float"],
        "output_sizes": [[size, 4]],
        "output_dtypes": ["Float"],
        "state": "completed" if done else "scheduled",
        "retired": done,
        "is_p2p": name.startswith(("send", "recv")),
        "frames": [
            {"name": "all_reduce", "filename": "/lib/torch/distributed/c10d.py", "line": 9},
            {"name": "step", "filename": "train.py", "line": 40 + sequence},
        ],
    } | more


def dump(rank, entries, only_active=False):
    status = {}
    for entry in entries:
        own = status.setdefault(str(entry["pg_id"]), {"last_completed_collective": -1})
        own["last_enqueued_collective"] = entry["collective_seq_id"]
        if entry["retired"]:
            own["last_completed_collective"] = entry["collective_seq_id"]
    timed = [e | {"time_created_ns": 18 * 10**17 + n} for n, e in enumerate(entries)]
    return {
        "version": "2.9",
        "pg_config": {
            name: {"name": name, "desc": "undefined", "ranks": str(ranks)}
            for name, ranks in GROUPS.items()
            if rank in ranks
        },
        "pg_status": status,
        "entries": [entry for entry in timed if not (only_active and entry["retired"])],
    }


def steps(rank, count, done):
    """Each step reduces in the tensor pair and then in the data pair."""
    order = [(g, n + 1) for n in range(count) for g in (str(1 + rank // 2), str(3 + rank % 2))]
    return [call(*each, done=at < done) for at, each in enumerate(order)]


@pytest.fixture(params=["pickle", "json", "active"])
def load(request, tmp_path):
    def write(by_rank):
        for rank, entries in by_rank.items():
            content = dump(rank, entries, request.param == "active")
            is_json = request.param == "json"
            data = (
                json.dumps(content, sort_keys=True).encode()
                if is_json
                else pickle.dumps(content, 2)
            )
            (tmp_path / f"trace_{rank}").write_bytes(data)
        return gpuscope.load(tmp_path)

    return write


def faults(trace):
    return trace.explain_hang()["rank", "cause"].rows()


WAITING_FOR_3 = {0: steps(0, 3, 5), 1: steps(1, 3, 5), 2: steps(2, 3, 4)}


def test_the_rank_that_never_came_is_named_and_not_one_that_waits_for_it(load, tmp_path, cli):
    trace = load(WAITING_FOR_3 | {3: steps(3, 2, 4)})
    (row,) = trace.explain_hang().to_dicts()
    assert (row["rank"], row["cause"]) == (3, "missing")
    assert (row["communicator"], row["sequence"], row["waiting_ranks"]) in [
        ("2", 3, [2]),
        ("4", 3, [1]),
    ]
    if trace.collective_calls.filter(rank=3).collect().height:
        assert "Its last call came from train.py:42 (step)." in row["message"]
    assert trace.findings()["rule", "severity", "rank"].rows() == [("hang", "error", 3)]
    assert trace.select(rank=[0, 1]).explain_hang().is_empty()
    assert "Rank 3 finished all" in cli("ranks", tmp_path).stdout
    assert "Rank 3 finished all" in cli("report", tmp_path).stdout
    assert cli("check", tmp_path, "--fail-on", "hang").returncode == 1


def test_the_guilty_rank_may_leave_no_dump(load):
    assert faults(load(WAITING_FOR_3)) == [(3, "no_dump")]


def test_one_dump_of_many_gives_no_verdict(load):
    with pytest.raises(gpuscope.MissingDataError, match="1 of 4 ranks"):
        load({0: steps(0, 3, 5)}).explain_hang()


@pytest.mark.parametrize("odd", [{"name": "broadcast"}, {"size": 255}])
def test_a_mismatch_blames_the_minority(load, odd):
    trace = load({rank: [call("0", 7, **odd if rank == 1 else {})] for rank in range(4)})
    assert trace.explain_hang()["rank", "cause", "waiting_ranks"].rows() == [
        (1, "mismatch", [0, 2, 3])
    ]


def test_a_rank_that_runs_on_after_its_mismatch_leaves_the_others_blameless(load):
    entries = {rank: [call("0", 7)] for rank in (0, 2, 3)}
    assert faults(load(entries | {1: [call("0", 7, size=255), call("0", 8)]})) == [(1, "mismatch")]


def test_all_to_all_may_differ_in_size(load):
    assert not faults(load({r: [call("0", 7, "all_to_all", size=r + 1)] for r in range(4)}))


def test_collectives_in_another_order_are_a_mismatch(load):
    entries = {rank: [call("0", 1), call(str(1 + rank // 2), 1)] for rank in range(4)}
    entries[2].reverse()
    assert {rank for rank, _ in faults(load(entries))} in ({2}, {2, 3})


def test_a_gpu_that_failed_is_told_by_what_its_peers_finished(load):
    """Rank 3's recorder saw nothing end after its error, though its GPU ran two steps more."""
    trace = load({0: steps(0, 4, 7), 1: steps(1, 4, 7), 2: steps(2, 4, 6), 3: steps(3, 4, 2)})
    assert faults(trace) == [(3, "dead")]


def test_a_rank_that_stopped_with_a_receive_posted_is_not_excused(load):
    def receive(group):
        return call(group, 0, "recv 0<-1", p2p_seq_id=1, op_id=1)

    trace = load({0: [receive("3"), call("1", 5)], 1: [receive("4")], 2: [], 3: []})
    assert faults(trace) == [(1, "missing"), (2, "missing"), (3, "missing")]


@pytest.mark.parametrize(
    "done", [(6, 6, 6, 6), (4, 4, 4, 4), (5, 5, 4, 4), (5, 4, 4, 4), (6, 6, 6, 5)]
)
def test_a_job_that_ended_or_still_runs_is_not_hung(load, done):
    trace = load({rank: steps(rank, 3, done[rank]) for rank in range(4)})
    assert (faults(trace), trace.findings().height) == ([], 0)


def test_the_transfers_of_a_finished_batch_are_not_waiting(load):
    batch = [
        call("1", 0, name, p2p_seq_id=1, op_id=n)
        for n, name in [(2, "send 0->1"), (3, "recv 0<-1")]
    ]
    assert not faults(
        load({0: [*batch, call("1", 0, "coalesced", done=True)], 1: [], 2: [], 3: []})
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"entries": [{"profiling_name": "x"', "cut short"),
        ('{"profiling_name": ' + "[" * 99, "nested"),
    ],
)
def test_a_damaged_dump_is_refused_by_name(tmp_path, text, cause):
    (tmp_path / "dump_0").write_text(text)
    with pytest.raises(gpuscope.ReadError, match=f"dump_0.*{cause}"):
        gpuscope.load(tmp_path)


def recording(counts, finished, quiet_s):
    """Only NCCL's ranges and kernels, and sensors that go on afterwards."""
    rows = [
        (r, n * 10**7, n * 10**7 + 1000, n) for r, count in enumerate(counts) for n in range(count)
    ]
    spans = pl.DataFrame(rows, ["rank", "start_ns", "end_ns", "n"], orient="row")
    return gpuscope.from_frames(
        ranges=spans.drop("n").with_columns(name=pl.lit("ncclAllReduce")),
        kernels=spans.filter(pl.col("n") < finished)
        .drop("n")
        .with_columns(name=pl.lit("ncclKernel")),
        sensors={
            "time_ns": [quiet_s * SECOND],
            "sensor": ["power_average_w"],
            "value": [90.0],
            "rank": [0],
        },
    )


def test_a_recording_with_no_groups_is_judged_by_its_counts():
    hung = recording([48, 48, 43, 42], 42, 8).explain_hang()
    assert hung["rank", "sequence", "waiting_ranks"].rows() == [(3, 43, [0, 1, 2])]
    assert faults(recording([48, 48, 43, 42], 42, 8).select(rank=[0, 3])) == [(3, "missing")]
    assert faults(recording([48, 0, 43, 48], 42, 8)) == [(1, "no_dump")]
    assert recording([48, 48, 43, 42], 42, 1).explain_hang().is_empty()
    assert recording([48, 48, 42, 42], 48, 8).explain_hang().is_empty()


@pytest.mark.parametrize(
    ("usual_s", "quiet_s", "is_hung"), [(1, 6, True), (1, 4, False), (9, 20, False), (9, 30, True)]
)
def test_a_kernel_is_stuck_once_it_has_run_far_longer_than_usual(usual_s, quiet_s, is_hung):
    end_ns = usual_s * SECOND
    trace = gpuscope.from_frames(
        kernels={"start_ns": [0], "end_ns": [end_ns], "name": ["solve"], "correlation": [1]},
        unfinished_kernels={"time_ns": [end_ns + SECOND], "name": ["solve"], "correlation": [2]},
        sensors={
            "time_ns": [end_ns + quiet_s * SECOND],
            "sensor": ["sm_clock_mhz"],
            "value": [1980.0],
        },
    )
    assert faults(trace) == [(0, "kernel")] * is_hung


def recorded(calls, end_s=10, noted=True):
    """Each rank's calls as (group, kind, peer's position, when called, when its kernel ended)."""
    tables = defaultdict(list)
    for rank, own in calls.items():
        counts = Counter()
        for number, (group, kind, peer, start_s, done_s) in enumerate(
            [("0", "all_reduce", None, 0, 0.1), *own], 1
        ):
            counts[group] += peer is None
            start_ns, launch = (
                int(start_s * SECOND) + 10 * number,
                {"rank": rank, "correlation": number},
            )
            call = {"kind": kind, "communicator": group, "peer_position": peer, "thread": 1}
            call |= {
                "rank": rank,
                "time_ns": start_ns,
                "sequence": counts[group] if peer is None else None,
            }
            tables["collective_calls"].append(call)
            launch |= {"name": "ncclDevKernel", "start_ns": start_ns + 1, "end_ns": start_ns + 2}
            tables["api_calls"].append(launch | {"name": "cuLaunchKernelEx"})
            if done_s is not None:
                tables["kernels"].append(launch | {"end_ns": int(done_s * SECOND)})
            if noted and (done_s is None or done_s > start_s + 1):
                kernel = {name: launch[name] for name in ("rank", "correlation", "name")}
                tables["unfinished_kernels"].append(kernel | {"time_ns": start_ns + SECOND})
        for group, ranks in GROUPS.items():
            if rank in ranks:
                place = {"size": len(ranks), "position": ranks.index(rank)}
                tables["communicators"].append({"rank": rank, "communicator": group} | place)
        reading = {"time_ns": end_s * SECOND, "sensor": "sm_clock_mhz", "value": 1980.0}
        tables["sensors"].append({"rank": rank} | reading)
    return gpuscope.from_frames(**{name: pl.DataFrame(rows) for name, rows in tables.items()})


def test_a_recorded_pipeline_is_followed_to_the_stage_that_stopped():
    waiting = {rank: [("0", "recv", rank + 1, 1, None)] for rank in range(3)}
    assert faults(recorded(waiting | {3: []})) == [(3, "missing")]
    assert faults(recorded(waiting)) == [(3, "no_dump")]
    assert faults(recorded(waiting | {3: []}, end_s=5)) == []


def test_recorded_ranks_that_call_their_groups_in_another_order():
    calls = {
        rank: [
            ("0", "all_reduce", None, 1, None),
            (str(1 + rank // 2), "all_gather", None, 1, None),
        ]
        for rank in range(4)
    }
    calls[2].reverse()
    assert {*faults(recorded(calls))} in ({(2, "mismatch")}, {(2, "mismatch"), (3, "mismatch")})


def test_calls_whose_records_were_withheld_are_no_fault():
    """With its launch queue full, a rank that waits has no records of its last kernels."""
    step = [("0", "all_reduce", None, 1, None)] * 3
    calls = {r: [*step, (str(1 + r // 2), "all_gather", None, 1, None), *step] for r in range(3)}
    trace = recorded(calls | {3: [("0", "all_reduce", None, 1, 1.1)] * 3}, noted=False)
    assert trace.explain_hang()["rank", "cause", "communicator"].rows() == [(3, "missing", "2")]


def test_a_real_job_whose_rank_stopped(cli):
    """Four NCCL ranks in tensor and data pairs, copied 8 s after rank 3 went to sleep."""
    path = Path(__file__).parents[2] / "examples/hang.bin"
    trace = gpuscope.load(path)
    (row,) = trace.explain_hang().to_dicts()
    assert (row["rank"], row["cause"], row["sequence"]) == (3, "missing", 11)
    assert row["stack"].startswith("parallel.py:32 (load_batch)")
    groups = trace.communicator_summary()["ranks"].to_list()
    assert sorted(groups) == [[0, 1], [0, 1, 2, 3], [0, 2], [1, 3], [2, 3]]
    assert trace.collectives().collect()["communicator"].null_count() == 0
    assert trace.findings()["rule", "rank"].row(0) == ("hang", 3)
    assert "memory-leak" not in trace.findings()["rule"]
    assert cli("check", path, "--fail-on", "hang").returncode == 1


def test_a_long_wait_that_ended_is_no_hang():
    calls = {rank: [("0", "all_reduce", None, 30 if rank == 0 else 1, 30.1)] for rank in range(4)}
    assert not faults(recorded(calls, end_s=31))
    assert not faults(recorded(calls, end_s=60))


def test_ranks_that_went_on_in_their_own_group_are_named_together():
    waiting = {rank: [("0", "all_reduce", None, 1, None)] for rank in (0, 1)}
    busy = {rank: [("2", "all_reduce", None, n, n + 0.5) for n in range(1, 10)] for rank in (2, 3)}
    assert faults(recorded(waiting | busy)) == [(2, "missing"), (3, "missing")]


@pytest.mark.parametrize("case", ["gpu_error_1st", "lock_gil_1st"])
@pytest.mark.parametrize("deleted", [(), (0,), (1,), (0, 1)])
def test_faults_injected_into_a_real_job(shared, tmp_path, case, deleted):
    public = shared / "data/public"
    manifest = json.loads((public / "manifest.json").read_text())
    (faulty,) = (e["truth"]["faulty_ranks"] for e in manifest if e["file"].endswith(case))
    for rank in {*range(16)} - {faulty[at] for at in deleted}:
        shutil.copy(public / "flight_recorder" / case / f"_dump_{rank}", tmp_path)
    assert gpuscope.load(tmp_path).explain_hang()["rank"].to_list() == faulty


def test_gloo_lists_no_groups_and_gives_no_states(tmp_path):
    for rank in range(3):
        more = {"profiling_name": "gloo:all_reduce", "state": "scheduled"}
        entries = [call("0", n, done=n < 3, **more) for n in range(1, 3 + (rank != 1))]
        content = dump(rank, entries) | {"pg_config": {"": {"name": "", "ranks": "[]"}}}
        (tmp_path / f"rank_{rank}.json").write_text(json.dumps(content))
    found = gpuscope.load(tmp_path).explain_hang()
    assert found["rank", "sequence", "waiting_ranks"].rows() == [(1, 3, [0, 2])]


def test_a_gpu_may_fail_just_after_its_last_collective_in_each_group(load):
    trace = load({0: steps(0, 4, 7), 1: steps(1, 4, 7), 2: steps(2, 4, 6), 3: steps(3, 4, 4)})
    assert faults(trace) == [(3, "dead")]


@pytest.mark.parametrize("name", ["trace_rank_3", "8ranks_job77_3", "rank3_step100.json"])
def test_a_dumps_name_gives_its_rank(name, tmp_path):
    (tmp_path / name).write_text(json.dumps(dump(3, steps(3, 1, 2))))
    assert gpuscope.load(tmp_path / name).ranks == [3]


def test_a_dump_may_have_sizes_as_text_and_says_what_follows_it(tmp_path):
    text = json.dumps(dump(0, [call("1", 1, size="256")]))
    (tmp_path / "dump_0").write_text(text + text)
    trace = gpuscope.load(tmp_path / "dump_0")
    assert trace.collective_calls.collect()["size_bytes"].to_list() == [4096]
    assert "trailing-text" in trace.known_diagnostics()["code"]
