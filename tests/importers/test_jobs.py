"""Which files make one job, and which rank each of them is."""

import gzip
import json
import pickle
import shutil

import polars as pl
import pytest

import gpuscope

BASE_NS = 1_767_225_600_000_000_000
START_US = 7_749_001_553_886
SECOND_US = 1_000_000
STEPS = 8


def events(pid, device=0, at_us=0, late=False):
    """Steps of a kernel and an all-reduce. All ranks but a late one have the very same times."""
    found = []
    for step in range(STEPS):
        start, busy = START_US + 0.105 + at_us + 10_000 * step, 8000 if late else 5000
        work = [("gemm", 0, busy), ("ncclDevKernel_AllReduce", busy, 9000 - busy)]
        for n, (name, offset, duration) in enumerate(work):
            common = {"ph": "X", "tid": 7, "args": {"correlation": 2 * step + n}}
            call = {"cat": "cuda_runtime", "name": "cudaLaunchKernel", "pid": pid, "dur": 4}
            kernel = {"cat": "kernel", "name": name, "pid": device, "dur": duration}
            found.append(common | call | {"ts": start - 20 + 5 * n})
            found.append(common | kernel | {"ts": start + offset})
    return found


def timeline(found, rank=None, world_size=None):
    stated = {"distributedInfo": {"rank": rank, "world_size": world_size}}
    return json.dumps(stated | {"baseTimeNanoseconds": BASE_NS, "traceEvents": found})


def snapshot(*sizes, at_us=None, action="alloc"):
    history = [
        {"action": action, "addr": (n + 1) << 21, "size": size, "stream": 0, "frames": []}
        | ({} if at_us is None else {"time_us": BASE_NS // 1000 + START_US + at_us + n})
        for n, size in enumerate(sizes)
    ]
    return pickle.dumps({"segments": [], "device_traces": [history]})


@pytest.fixture
def record(tmp_path):
    """Writes a file as the collector does for one process."""

    def write(name, rank, at_s=0, kernel="gemm", **facts):
        start = BASE_NS + at_s * 10**9 + facts["pid"]
        facts = {"source": "gpuscope", "host": "a", "command": "train.py", **facts}
        tables = {
            "kernels": {"start_ns": [start], "end_ns": [start + 10**9], "name": [kernel]},
            "metadata": {"key": list(facts), "value": list(map(str, facts.values()))},
        }
        ranked = {
            table: pl.DataFrame(columns).with_columns(rank=pl.lit(rank, pl.Int64))
            for table, columns in tables.items()
        }
        (tmp_path / name).parent.mkdir(exist_ok=True)
        gpuscope.from_frames(**ranked).save(tmp_path / name)
        return tmp_path / name

    return write


@pytest.fixture
def job(write):
    """A folder of two ranks, each with two profiler windows and a snapshot."""
    for rank in range(2):
        for window in range(2):
            found = events(100 + rank, rank, window * SECOND_US, late=rank == 1)
            path = write(timeline(found, rank, 2), f"job/worker{rank}.{window}.json")
        write(snapshot(512, 1024 << rank, at_us=0), f"job/rank{rank}.pickle")
    return path.parent


def messages(trace, code):
    return trace.known_diagnostics().filter(code=code)["message"].to_list()


def rank_of_pid(trace):
    pids = trace.metadata.filter(key="pid").select(pl.col("value").cast(int), "rank")
    return dict(pids.collect().rows())


@pytest.mark.parametrize(
    ("pattern", "is_guess"),
    [
        ("rank{}.json", False),
        ("trace-rank-{}.json", False),
        ("step_5_Rank_{:02}.pt.trace.json", False),
        ("rank_{}/trace.json", False),
        ("lora_rank16_globalrank{}.json", False),
        ("worker{0}_step_12.16941282{0}.json", True),
        ("17-TP-{}.trace.json", True),
        ("trace_{}.json", True),
        ("host_99{}.json", True),
    ],
)
def test_ranks_follow_the_numbers_in_names(pattern, is_guess, write, tmp_path):
    for rank in range(12):
        write(timeline(events(100 + rank, late=rank == 10)), pattern.format(rank))
    trace = gpuscope.load(tmp_path)
    assert rank_of_pid(trace) == {100 + rank: rank for rank in range(12)}
    assert set(trace.stragglers()["late_rank"]) == {10}
    assert len(messages(trace, "rank-assigned")) == 12 * is_guess


def test_a_verdict_names_the_file_whose_rank_is_a_guess(write, tmp_path, cli):
    for rank, host in enumerate(["ash", "elm", "oak"]):
        write(timeline(events(100 + rank, late=host == "elm")), f"{host}/trace.json")
    [message] = gpuscope.load(tmp_path).findings().filter(rule="late-rank")["message"]
    assert "elm/trace.json" in message
    assert "elm/trace.json" in cli("report", tmp_path, "--section", "ranks").stdout


def test_a_file_alone_keeps_the_rank_in_its_name(write):
    assert gpuscope.load(write(snapshot(512), "rank10.pickle")).ranks == [10]
    assert gpuscope.load(write(snapshot(512), "rank3/memory.pickle")).ranks == [3]
    assert gpuscope.load(write(timeline(events(1), rank=2), "rank5.json")).ranks == [2]


@pytest.mark.parametrize("pattern", ["rank{}.pickle", "memory_{}.pickle"])
def test_ranks_may_have_equal_snapshots(pattern, write, tmp_path):
    for rank in range(12):
        write(snapshot(1024 if rank == 10 else 512), pattern.format(rank))
    peaks = gpuscope.load(tmp_path).memory_summary().sort("rank")["peak_allocated_bytes"]
    assert peaks.to_list() == [512] * 10 + [1024, 512]


@pytest.mark.parametrize("timed", [False, True])
@pytest.mark.parametrize("pattern", ["iteration_{}/rank0_memory.pickle", "step{}.pickle"])
def test_of_successive_snapshots_the_last_is_read(pattern, timed, write, tmp_path):
    for step in (9, 10, 11):
        last = write(snapshot(512 * step, at_us=step if timed else None), pattern.format(step))
    with pytest.warns(gpuscope.DamagedTraceWarning, match="11.* other snapshots"):
        trace = gpuscope.load(tmp_path)
    assert (trace.ranks, trace.paths) == ([0], [last])


def test_a_later_snapshot_does_not_hide_a_failure(write, tmp_path):
    failed = write(snapshot(512, action="oom"), "step1/rank0.pickle")
    write(snapshot(512), "step2/rank0.pickle")
    with pytest.warns(gpuscope.DamagedTraceWarning):
        assert gpuscope.load(tmp_path).paths == [failed]


@pytest.mark.parametrize("pattern", ["trace_{1}_{0}.json", "iteration_{0}/rank{1}.json"])
def test_the_windows_of_a_process_share_its_rank(pattern, write, tmp_path):
    for window in range(3):
        for rank in range(2):
            found = events(100 + rank, at_us=window * 3600 * SECOND_US)
            write(timeline(found), pattern.format(window, rank))
    trace = gpuscope.load(tmp_path)
    assert rank_of_pid(trace) == {100: 0, 101: 1}
    trace.save(tmp_path / "all.bin")
    windows = gpuscope.load(tmp_path / "all.bin", rank=1).table("coverage").collect()
    assert (windows["end_ns"] - windows["start_ns"]).to_list() == [79_020_000] * 3
    assert (windows["start_ns"].min(), windows["end_ns"].max()) == trace.span_ns


@pytest.mark.parametrize("selection", [[], ["--rank", "1"], ["--from", "0.03", "--to", "1.03"]])
@pytest.mark.parametrize("output", ["all.bin", "all.json", "all.json.gz", "tables", "all.csv", "."])
def test_an_output_among_the_inputs_changes_nothing(output, selection, job, cli):
    before = gpuscope.load(job)
    command = "convert" if output == "all.bin" else "export"
    assert (
        cli(
            command, job, "-o", job / "out" if output == "." else job / output, *selection
        ).returncode
        == 0
    )
    if output == ".":
        for file in (job / "out").iterdir():
            file.rename(job / file.name)
    after = gpuscope.load(job if output == "." else job / "*")
    assert (after.ranks, after.row_counts()) == ([0, 1], before.row_counts())


def test_copies_count_once(job):
    before = gpuscope.load(job).row_counts()
    shutil.copy(job / "worker1.0.json", job / "backup")
    shutil.copy(job / "rank1.pickle", job / "rank1 (copy).pickle")
    (job / "worker0.1.json.gz").write_bytes(gzip.compress((job / "worker0.1.json").read_bytes()))
    trace = gpuscope.load(job)
    assert (trace.row_counts(), len(messages(trace, "copy-skipped"))) == (before, 3)


def test_a_conversion_serves_when_some_of_its_inputs_are_gone(job):
    whole = gpuscope.load(job)
    whole.save(job / "all.bin")
    (job / "worker1.0.json").unlink()
    assert gpuscope.load(job).row_counts() == whole.row_counts()


def test_an_export_opens_with_its_ranks(job, tmp_path):
    gpuscope.load(job).export(tmp_path / "all.json")
    trace = gpuscope.load(tmp_path / "all.json")
    assert (trace.ranks, set(trace.stragglers()["late_rank"])) == ([0, 1], {1})


@pytest.mark.parametrize("beside", [False, True], ids=["alone", "beside its parts"])
@pytest.mark.parametrize(
    "labels",
    [
        ["[TP00]", "[TP01]", "[TP02]", "[TP03]"],
        ["[TP00-PP00]", "[TP01-PP00]", "[TP00-PP01]", "[TP01-PP01]"],
        ["rank 0", "rank 1", "rank 2", "rank 3"],
    ],
)
def test_a_merged_file_holds_its_ranks(labels, beside, write, tmp_path):
    merged = []
    for rank, label in enumerate(labels):
        found = events(100 + rank, rank, late=rank == 2)
        merged += [event | {"pid": f"{label} {event['pid']}"} for event in found]
        if beside:
            write(timeline(found, rank, 4), f"TP-{rank}.json")
    write(timeline(merged, 0, 4), "merged.json")
    trace = gpuscope.load(tmp_path)
    assert rank_of_pid(trace) == {100: 0, 101: 1, 102: 2, 103: 3}
    assert trace.row_counts()["kernels"] == 4 * 2 * STEPS
    assert set(trace.stragglers()["late_rank"]) == {2}


def test_a_merged_file_without_ranks_is_refused(job, write):
    before = gpuscope.load(job).row_counts()
    merged = write(timeline(events(100) + events(101, 1, late=True), 0), "job/merged.json")
    assert gpuscope.load(job).row_counts() == before
    with pytest.raises(gpuscope.ReadError, match="merges the traces of several processes"):
        gpuscope.load(merged)


@pytest.mark.parametrize("later_s", [0, 60])
def test_two_runs_in_one_folder_are_told_apart(later_s, write, tmp_path):
    for run, name in enumerate(["a", "b"]):
        for rank in range(2):
            found = events(100 * run + rank + 1, at_us=run * (later_s * SECOND_US + 7))
            write(timeline(found, rank, 2), f"{name}/{rank}.json")
    listed = r"2 different runs. Run 1 .*: a/0.json, a/1.json. Run 2 .*: b/0.json, b/1.json"
    with pytest.raises(gpuscope.ReadError, match=listed):
        gpuscope.load(tmp_path)


@pytest.mark.parametrize(
    ("first", "second", "later_s"),
    [((None, None), (None, None), 60), ((0, 2), (3, 4), 0), ((0, 2), (1, 2), 86_400)],
    ids=["no ranks", "another size", "another day"],
)
def test_a_file_of_another_run_is_noticed(first, second, later_s, write, tmp_path):
    write(timeline(events(1), *first), "before.json")
    write(timeline(events(2, at_us=later_s * SECOND_US), *second), "after.json")
    with pytest.raises(gpuscope.ReadError, match="2 different runs"):
        gpuscope.load(tmp_path)


@pytest.mark.parametrize(
    ("own", "other"),
    [
        ({"run_id": "new"}, {"run_id": "old", "at_s": -2}),
        ({"run_id": "task 1"}, {"run_id": "task 2"}),
        ({}, {"at_s": -60}),
        ({}, {"host": "b"}),
    ],
    ids=["stale", "array jobs", "stale, with no id", "array jobs, with no id"],
)
def test_the_parts_of_another_run_are_left_out(own, other, record):
    path = record("t.bin", 0, pid=1, **own)
    record("t.bin.parts/own.bin", 1, pid=2, **own)
    for rank in range(2):
        record(f"t.bin.parts/other{rank}.bin", rank, pid=10 + rank, **other)
    with pytest.warns(gpuscope.DamagedTraceWarning, match=r"other0.bin, .*other1.bin.*own.bin"):
        assert rank_of_pid(gpuscope.load(path)) == {1: 0, 2: 1}


def test_stale_parts_do_not_fill_the_ranks_that_are_free(record):
    path = record("t.bin", 0, pid=1)
    record("t.bin.parts/a-2.bin", 1, at_s=-60, pid=2)
    with pytest.warns(gpuscope.DamagedTraceWarning, match="a-2.bin"):
        assert gpuscope.load(path).ranks == [0]


@pytest.mark.parametrize("facts", [{}, {"run_id": "one"}])
def test_a_job_may_run_its_programs_in_turn(facts, record):
    path = record("t.bin", 0, pid=1, **facts)
    record("t.bin.parts/a-2.bin", 0, at_s=60, pid=2, command="evaluate.py", **facts)
    assert gpuscope.load(path).ranks == [0, 1]


def test_recordings_made_side_by_side_are_two_runs(record):
    assert gpuscope.load([record(f"t-{pid}.bin", 0, pid=pid) for pid in (70, 71)]).ranks == [0, 1]
    with pytest.raises(gpuscope.ReadError, match="2 different runs"):
        gpuscope.load([record("batch-8.bin", 0, pid=70), record("batch-16.bin", 0, pid=71)])


def test_a_profiler_that_took_over_from_a_recording_shares_its_rank(write, tmp_path):
    start = BASE_NS + (START_US - SECOND_US) * 1000
    gpuscope.from_frames(
        kernels={"start_ns": [start], "end_ns": [start + 9], "name": ["gemm"]},
        ranges={"start_ns": [start], "end_ns": [start + 10**10], "name": ["train"]},
        metadata={"key": ["pid"], "value": ["100"]},
    ).save(tmp_path / "t.bin")
    write(timeline(events(100), 0), "window.json")
    trace = gpuscope.load(tmp_path)
    assert (trace.ranks, trace.row_counts()["kernels"]) == ([0], 1 + 2 * STEPS)


def test_each_host_may_have_a_launch_of_its_own(record, tmp_path):
    for rank, host in enumerate("ab"):
        record(f"{host}.bin", rank, pid=1, host=host, run_id=host, world_size=2)
    trace = gpuscope.load(tmp_path)
    assert (trace.ranks, trace.known_diagnostics().height) == ([0, 1], 0)


@pytest.mark.parametrize(
    ("rank", "facts", "said"),
    [
        (0, {"world_size": 4}, "1 of 4 ranks"),
        (2, {}, "1 of at least 3 ranks"),
        (0, {"kernel": "ncclDevKernel_AllReduce"}, "1 of at least 2 ranks"),
        (0, {}, "Nothing was lost"),
    ],
)
def test_missing_ranks_are_counted(rank, facts, said, record, cli):
    assert said in cli("info", record("t.bin", rank, pid=1, **facts)).stdout


def test_ranks_that_were_saved_apart_are_whole_together(job, tmp_path):
    for rank in range(2):
        gpuscope.load(job / f"worker{rank}.*").save(tmp_path / f"{rank}.bin")
    assert messages(gpuscope.load(tmp_path / "0.bin"), "ranks-missing") == [
        "the trace holds 1 of 2 ranks"
    ]
    assert messages(gpuscope.load(tmp_path / "*.bin"), "ranks-missing") == []


STRAYS = {
    "README": "notes",
    "train.log": "==PROF== Connected to process 1\n",
    "metrics.jsonl": '{"loss": 1}\n{"loss": 2}\n',
    "config.json": '{"seed": ',
    "labels.pickle": pickle.dumps({"cat": 0}),
    "model.pickle": pickle.dumps(print),
    "metadata.parquet": "PAR1",
    "empty": "",
}


@pytest.mark.parametrize("pattern", ["{}.json", "rank{}/trace.json", "on-{}-x/trace.json"])
@pytest.mark.parametrize("stray", STRAYS)
def test_a_stray_file_neither_hides_a_job_nor_stops_it(stray, pattern, write, tmp_path):
    for rank in range(2):
        write(timeline(events(100 + rank), rank), pattern.format(rank))
    write(STRAYS[stray], stray)
    trace = gpuscope.load(tmp_path)
    [message] = messages(trace, "file-skipped")
    assert (trace.ranks, stray in message) == ([0, 1], True)


def test_a_power_log_or_a_conversion_does_not_hide_the_ranks(sample, write, tmp_path):
    for rank in range(2):
        write(timeline(events(100 + rank), rank), f"rank{rank}/trace.json")
    gpuscope.load(tmp_path, rank=0).save(tmp_path / "first.bin")
    write(sample("smi.csv"), "power.csv")
    counts = gpuscope.load(tmp_path, timezone="UTC").row_counts()
    assert counts["kernels"] == 2 * 2 * STEPS
    assert counts["sensors"] > 0


def test_a_damaged_rank_is_no_stray(job):
    path = job / "rank1.pickle"
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(gpuscope.ReadError, match=r"rank1.pickle.*cut short"):
        gpuscope.load(job)
