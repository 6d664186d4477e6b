"""A recording harms no earlier trace and no other run, and says which run and time it covers."""

import os
import signal
import stat
import sys
import time

import pytest
import standins
from standins import record, recorded, wait_for
from test_record import counts, facts, rows

import gpuscope


@pytest.fixture
def path(tmp_path):
    return tmp_path / "trace.bin"


def job(name, then=""):
    return f"gpu.start(); gpu.launch('{name}'); gpu.synchronize(); {then}"


def kernels(path):
    return counts(gpuscope.load(path).kernels)


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_force_replaces_a_trace_only_once_there_is_a_new_one(path, tmp_path_factory):
    child = f"os.system('{sys.executable} -c \"import gpu; gpu.start(); gpu.launch()\"')"
    record(job("old", child), path)
    path.chmod(0o600)
    before = contents(path.parent)
    assert len(before) == 2
    garbage = tmp_path_factory.mktemp("job") / "garbage"
    garbage.write_bytes(b"\0")
    garbage.chmod(0o700)
    for command, flags, env in [
        ("import no_such_module", [], {}),
        ("gpu.init()", [], {}),
        ("gpu.init()", [], {"STANDIN_CUPTI_ERROR": 15}),
        (job("early"), ["--delay=100"], {}),
        ([garbage], ["--sensors-only"], {}),
    ]:
        done = record(command, path, "--force", *flags, **env)
        assert contents(path.parent) == before, command
        assert "is from an earlier run" in done.stderr or "cannot be run" in done.stderr
    block = f"with gpuscope.record('{path}', force=True): pass"
    standins.run(standins.python(block), GPUSCOPE_CUPTI="/absent.so")
    assert contents(path.parent) == before

    assert "gpuscope: wrote" in record(job("new"), path, "--force").stderr
    assert kernels(path) == {"new": 1}
    assert list(path.parent.iterdir()) == [path]
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_a_stale_parts_folder_never_joins_a_new_trace(path):
    record(job("stale"), path.parent / "trace.bin.parts/host-1.bin")
    refused = record(job("new"), path)
    assert (refused.returncode, "host-1.bin exists" in refused.stderr) == (2, True)
    record(job("new"), path, "--force")
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("is_writing", [False, True])
def test_two_runs_at_once_keep_apart(path, is_writing):
    wait = "print(flush=True); input(); "
    first = standins.start(
        recorded(job("first", wait) if is_writing else wait + job("first"), path)
    )
    first.stdout.readline()
    wait_for(lambda: path.exists() == is_writing)
    second = record(job("second"), path, *["--force"] * is_writing)
    first.stdin.write("\n")
    standins.finish(first)
    [other] = set(path.parent.iterdir()) - {path}
    assert f"so this one writes {other}" in second.stderr
    assert (kernels(path), kernels(other)) == ({"first": 1}, {"second": 1})
    assert facts(gpuscope.load(path))["run_id"] != facts(gpuscope.load(other))["run_id"]


@pytest.mark.parametrize("size", [1, 2])
def test_the_tasks_of_an_array_keep_apart_even_with_force(path, size):
    for rank in range(size):
        for task in (3, 7):
            env = {"SLURM_ARRAY_JOB_ID": 90, "SLURM_ARRAY_TASK_ID": task, "SLURM_JOB_ID": 90 + task}
            env |= {"SLURM_PROCID": rank, "SLURM_STEP_NUM_TASKS": size}
            assert record(job(f"task{task}"), path, "--force", **env).returncode == 0
    ids = set()
    for task, file in [(3, path), (7, path.with_name("trace.task7.bin"))]:
        trace = gpuscope.load(file)
        assert counts(trace.kernels) == {f"task{task}": size}
        assert set(rows(trace.metadata.filter(key="world_size"), "value")) == {(str(size),)}
        [run_id] = set(rows(trace.metadata.filter(key="run_id"), "value"))
        ids.add(run_id)
    assert len(ids) == 2


def covered(trace):
    """The one window that the rows make."""
    starts, ends = zip(*sorted(rows(trace.coverage, "start_ns", "end_ns")), strict=True)
    assert starts[1:] == ends[:-1]
    return starts[0], ends[-1]


def test_coverage_is_the_window_that_was_asked_for(path):
    source = """
    gpu.start()
    print(os.environ["GPUSCOPE_START_NS"], end := int(os.environ["GPUSCOPE_END_NS"]))
    while time.time_ns() < end + 200_000_000:
        gpu.launch(ns=1_000_000), gpu.synchronize()
    """
    asked = list(map(int, record(source, path, "--delay=2", "--duration=1.5").stdout.split()))
    trace = gpuscope.load(path)
    start, end = covered(trace)
    assert asked[0] <= start <= trace.kernels.collect()["start_ns"].min()
    assert end == asked[1]


def test_coverage_of_a_block_includes_its_idle_end(path):
    source = f"""
    gpu.start()
    print(time.time_ns())
    with gpuscope.record("{path}"):
        gpu.launch(), time.sleep(0.1), print(time.time_ns())
    print(time.time_ns())
    """
    before, inside, after = map(int, standins.run(standins.python(source)).stdout.split())
    trace = gpuscope.load(path)
    start, end = covered(trace)
    assert before < start < inside < end < after
    assert not {"run_id", "world_size"} & set(facts(trace))


@pytest.mark.parametrize("call", ["cuptiActivityRegisterCallbacks", "cuptiActivityEnable_v2"])
def test_coverage_ends_where_another_profiler_starts(path, call):
    take_over = f"import ctypes; ctypes.CDLL('libcupti.so.13').{call}(None, None, None); "
    done = record(job("kernel", take_over + "print(time.time_ns()); time.sleep(0.3)"), path)
    trace = gpuscope.load(path)
    assert trace.kernels.collect()["end_ns"].max() <= covered(trace)[1] < int(done.stdout)


@pytest.mark.filterwarnings("ignore::gpuscope.DamagedTraceWarning")
def test_coverage_survives_a_kill_and_claims_no_kernel_that_was_lost(path):
    then = "time.sleep(0.5); gpu.launch('lost', ns=10**12); print(os.getpid(), time.time_ns()); "
    launcher = standins.start(recorded(job("kept", then + "input()"), path))
    pid, launched_ns = map(int, launcher.stdout.readline().split())
    wait_for(lambda: path.exists() and path.stat().st_size and kernels(path))
    time.sleep(1.5)
    os.kill(pid, signal.SIGKILL)
    standins.finish(launcher)
    trace = gpuscope.load(path)
    assert trace.kernels.collect()["end_ns"].max() <= covered(trace)[1] < launched_ns
