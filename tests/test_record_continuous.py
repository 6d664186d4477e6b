"""`record --continuous`, `--keep` and `capture`, on the stand-ins."""

import os
import signal
import time

import polars as pl
import pytest
import standins
from standins import record, recorded, wait_for

import gpuscope

pytestmark = pytest.mark.filterwarnings("ignore::gpuscope.DamagedTraceWarning")

LOOP = """
import itertools
gpu.start(); gpu.alloc(1 << 30, 1 << 20)
def step(count=5, ns=400_000, name="gemm"):
    with gpuscope.range("step"):
        gpu.launch(name, count, ns=ns); gpu.launch("add"); gpu.synchronize()
def until_told(**how):
    import select
    print("ready", flush=True)
    while not select.select([0], [], [], 0)[0]:
        step(**how)
"""
DENSE = "--continuous", "--keep=1M", "--window-every=8"
# Lengths that differ do not compress.
NOISY = """
import random
def noisy():
    with gpuscope.range("step"):
        for _ in range(400):
            gpu.grid(random.randrange(1 << 30)); gpu.launch(ns=random.randrange(2000))
        gpu.alloc(1 << 31, 4096); gpu.synchronize(); gpu.free(1 << 31, 4096)
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "trace.bin"


def steps_logged(trace):
    return trace.progress.select(pl.sum("count"), pl.max("step")).collect().row(0)


def codes(trace):
    return set(trace.diagnostics.collect()["code"])


def size_of(folder):
    return sum(entry.stat().st_size for entry in os.scandir(folder))


def test_windows_hold_whole_steps_and_every_step_is_counted(path):
    done = record(LOOP + "for _ in range(100): step()", path, "--continuous")
    assert (done.returncode, done.stderr.count("\n")) == (0, 1)
    trace = gpuscope.load(path)
    assert trace.coverage.collect().height == 3
    assert trace.iterations()["kernel_count"].to_list() == [6] * 12
    assert trace.step_summary()["count"].item() <= 6
    assert dict(trace.kernel_summary()["name", "count"].rows()) == {"gemm": 60, "add": 12}
    assert steps_logged(trace) == (99, 100)
    assert trace.progress.collect()["peak_allocated_bytes"].max() == 1 << 20
    time = trace.gpu_time().row(0, named=True)
    assert time["idle_ns"] < time["busy_ns"] < time["unknown_ns"]
    assert trace.diagnostics.filter(pl.col("severity") != "info").collect().is_empty()
    assert list(path.parent.iterdir()) == [path]


def test_sensors_are_read_seldom_between_windows_and_the_energy_stays_whole(path):
    job = "for _ in range(15): step(1, ns=200_000_000)"
    record(LOOP + job, path, "--continuous", "--window-every=1000")
    trace = gpuscope.load(path)
    counts = dict(trace.sensors.group_by("sensor").len().collect().rows())
    assert (3 <= counts["energy_j"] <= 5, "power_sample_w" in counts) == (True, False)
    assert trace.energy_summary()["total_j"].item() == pytest.approx(100 * 3, rel=0.25)


def test_untraced_work_is_not_idle_time_when_the_host_is_far_ahead(path):
    job = """
for _ in range(80):
    with gpuscope.range("step"): gpu.launch(ns=5_000_000); time.sleep(0.0002)
gpu.synchronize()
"""
    record(LOOP + job, path, "--continuous")
    time = gpuscope.load(path).gpu_time().row(0, named=True)
    assert (time["busy_ns"], time["idle_ns"]) == (12 * 5_000_000, 0)


def test_a_window_that_closes_during_a_call_leaves_later_kernels_their_launches(path):
    code = "step(1, ns=3_500_000_000)\nfor _ in range(30): step()"
    assert record(LOOP + code, path, "--continuous").returncode == 0
    trace = gpuscope.load(path)
    assert trace.kernels.collect()["correlation"].is_unique().all()
    assert trace.iterations()["kernel_count"].to_list() == [6] * 8


def test_a_window_waits_for_the_end_of_a_launch_before_it_closes(path):
    code = "time.sleep(2.4); gpu.launch('blocked', ns=10**9)\nfor _ in range(12): step()"
    assert record(LOOP + code, path, "--continuous").returncode == 0
    assert gpuscope.load(path).iterations()["kernel_count"].to_list()[-4:] == [6] * 4


def restarts(trace):
    """How often CUPTI was finalised before the last window."""
    return trace.kernels.collect()["correlation"].max() >> 32


def test_kernels_keep_their_launches_and_memory_its_frees_when_cupti_restarts(path):
    job = LOOP + "for _ in range(110): step()\ngpu.free(1 << 30, 1 << 20)"
    done = record(job, path, "--continuous", "--window-every=8")
    assert (done.returncode, done.stderr.count("\n")) == (0, 1)
    trace = gpuscope.load(path)
    assert restarts(trace) == 5
    assert trace.iterations()["kernel_count"].to_list() == [6] * 52
    launches = trace.kernels.join(trace.api_calls, on="correlation", validate="1:1").collect()
    assert launches["name_right"].to_list() == ["cudaLaunchKernel"] * 6 * 52
    assert trace.api_calls.filter(name="cudaDeviceSynchronize").collect().height == 52
    assert trace.memory_events.collect()["action"].to_list() == ["alloc", "free"]
    assert trace.diagnostics.filter(pl.col("severity") != "info").collect().is_empty()


@pytest.mark.parametrize(
    "hazard",
    [
        "gpu.instantiate_graph(0)",
        "gpu.add_node()",
        "gpu.launch(device=1)",
        "threading.Thread(target=gpu.launch).start()",
        "gpu.synchronize = lambda: None; gpu.launch(ns=2 * 10**9)",
    ],
)
def test_cupti_is_not_finalised_where_that_could_crash_or_hang_the_job(path, hazard):
    job = f"""
import threading
wait = gpu.synchronize
for number in range(100):
    step()
    if number == 65:
        {hazard}
wait()
"""
    assert record(LOOP + job, path, "--continuous", "--window-every=8").returncode == 0
    trace = gpuscope.load(path)
    assert restarts(trace) == 0
    assert trace.kernels.filter(name="add").collect().height >= 47


def test_calls_are_recorded_after_the_job_takes_the_callbacks(path):
    job = """
import ctypes
cupti, ignore = ctypes.CDLL(os.environ["GPUSCOPE_CUPTI"]), ctypes.CFUNCTYPE(None)(lambda: None)
assert cupti.cuptiSubscribe(ctypes.byref(ctypes.c_void_p()), ignore, None) == 0
for _ in range(100): step()
"""
    done = record(LOOP + job, path, "--continuous", "--window-every=8")
    assert done.returncode == 0, done.stderr
    trace = gpuscope.load(path)
    assert (restarts(trace), trace.iterations()["kernel_count"].unique().item()) == (0, 6)
    assert trace.kernels.join(trace.api_calls, on="correlation", how="anti").collect().is_empty()


def test_a_window_waits_for_a_launch_that_began_before_the_first_one(path):
    job = """
import threading
thread = threading.Thread(target=gpu.launch, args=["blocked"], kwargs={"ns": 3 * 10**8})
thread.start(); time.sleep(0.1)
for _ in range(10): step()
thread.join()
for _ in range(12): step()
"""
    assert record(LOOP + job, path, "--continuous").returncode == 0
    assert gpuscope.load(path).iterations()["kernel_count"].to_list()[-4:] == [6] * 4


def test_a_block_can_be_continuous_and_the_next_one_is_not(path):
    job = f"""
with gpuscope.record({str(path)!r}, continuous=True, keep=2**20):
    for _ in range(12): step()
with gpuscope.record({f"{path}2"!r}):
    for _ in range(12): step()
"""
    assert standins.run(standins.python(LOOP + job)).returncode == 0
    first, second = gpuscope.load(path), gpuscope.load(f"{path}2")
    assert (first.iterations().height, second.iterations().height) == (4, 12)
    assert second.progress.collect().is_empty()
    with pytest.raises(gpuscope.MissingDataError, match="--continuous"):
        second.history()


def test_slow_steps_open_a_window_and_the_report_says_what_changed(path, cli):
    job = """
for number in range(220):
    step(ns=2_000_000)
    if number >= 100: gpu.launch("softmax", ns=10_000_000); gpu.synchronize()
"""
    record(LOOP + job, path, "--continuous")
    trace = gpuscope.load(path)
    before, after = trace.history().to_dicts()
    assert (after["change"], after["kernel"]) == ("step time", "softmax")
    assert 85 < after["first_step"] < 115
    assert 1.5 < after["step_ns"] / before["step_ns"] < 2.2
    assert trace.kernels.filter(name="softmax").collect().height == 4
    energy = trace.energy_summary().row(0, named=True)
    assert energy["total_j"] > 0
    assert (energy["kernel_j"], energy["idle_j"]) == (None, None)
    done = cli("report", path)
    words = " ".join(done.stdout.split())
    assert all(part in words for part in ["up to step 220", "a step went from", "softmax."])
    assert "not of the whole run" in done.stderr
    for command in ["kernels", "energy", "memory", "check", "info"]:
        assert cli(command, path).returncode == 0
    assert cli("report", path, "--html", path.with_name("r.html")).returncode == 0


def progress(step_ms, memory=lambda second: 2**30, seconds=3000):
    rows = [
        (s * 10**9, (s + 1) * 10**9, 10 * (s + 1), 10, int(1e7 * step_ms(s)), int(memory(s)))
        for s in range(seconds)
    ]
    names = ["start_ns", "end_ns", "step", "count", "total_ns", "peak_allocated_bytes"]
    return gpuscope.from_frames(progress=pl.DataFrame(rows, names, orient="row"))


def test_changes_are_lasting_jumps_and_not_noise_spikes_or_growth():
    def noisy(second):
        return 100 * (1 + 0.2 * (hash((second, 1)) % 100 / 100)) + 900 * (second % 50 == 0)

    assert progress(noisy, lambda second: 2**30 * (1 + second / 500)).history().height == 1
    bump = progress(
        lambda second: noisy(second) * (1.5 if 1000 <= second < 1200 else 1),
        lambda second: 2**30 * (1 + (second >= 2000)),
    ).history()
    assert bump["change"].to_list() == [None, "step time", "step time", "memory"]
    assert (bump["start_ns"] / 1e9).to_list() == pytest.approx([0, 1000, 1200, 2000], abs=3)


def test_keep_drops_old_detail_while_a_reader_and_a_kill_find_a_trace(path):
    job = standins.start(recorded(LOOP + NOISY + "while True: noisy()", path, *DENSE))
    wait_for(lambda: path.exists() and path.stat().st_size)
    first, inodes, sizes = gpuscope.load(path), [path.stat().st_ino], []
    counts = first.row_counts()

    def has_been_copied_thrice():
        assert not codes(gpuscope.load(path)) & {"corrupt-bytes", "corrupt-chunk"}
        if (inode := path.stat().st_ino) != inodes[-1]:
            inodes.append(inode)
        sizes.append(path.stat().st_size)
        return len(inodes) > 3

    try:
        wait_for(has_been_copied_thrice)
    finally:
        os.killpg(job.pid, signal.SIGKILL)
        standins.finish(job)
    assert max(sizes) <= 0.6 * 2**20
    assert size_of(path.parent) <= 2**20
    assert first.row_counts() == counts
    trace = gpuscope.load(path)
    count, last = steps_logged(trace)
    assert count == last - 1
    assert "detail-dropped" in codes(trace)
    steps, (start_ns, end_ns) = trace.iterations(), trace.span_ns
    assert steps["start_ns"].min() > (start_ns + end_ns) // 2
    assert set(steps["kernel_count"][:-4]) == {400}
    assert trace.memory_summary()["peak_allocated_bytes"].to_list() == [2**20 + 4096]


def test_a_full_disk_leaves_a_trace_and_the_job_runs_on(path):
    job = f"""
import resource
is_full = False
while not is_full or os.path.exists({str(path.with_name(".trace.bin.capture"))!r}):
    noisy()
    if not is_full and os.path.exists({str(path)!r}) and os.path.getsize({str(path)!r}) > 100_000:
        is_full = not resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
print("finished")
"""
    done = record(LOOP + NOISY + job, path, "--continuous", "--window-every=8")
    assert (done.stdout, done.stderr.count("The job runs on unrecorded")) == ("finished\n", 1)
    assert gpuscope.load(path).kernels.collect().height > 400
    assert list(path.parent.iterdir()) == [path]


@pytest.fixture
def running(path):
    jobs = []

    def start(code, **env):
        jobs.append(standins.start(recorded(LOOP + code, path, "--continuous"), **env))
        assert jobs[-1].stdout.readline() == "ready\n"
        wait_for(lambda: len([*path.parent.rglob(".*.capture")]) == len(jobs))
        return jobs[-1]

    yield start
    for job in jobs:
        if job.poll() is None:
            standins.finish(job)


def test_capture_traces_the_same_steps_on_every_rank(path, running, cli):
    # The clock keeps the two in step, as a collective would.
    job = f"""
import select
print("ready", flush=True)
for number in itertools.count():
    if select.select([0], [], [], 0)[0]: break
    step(1, 1000, f"step{{number}}")
    time.sleep(max(0, {time.time()} + 0.04 * number - time.time()))
"""
    for rank in range(2):
        running(job, RANK=rank, WORLD_SIZE=2)
    wait_for(lambda: (gpuscope.load(path).progress.collect()["rank"] == 1).sum() > 5)
    done = cli("capture", path, "--duration=0.5s")
    assert (done.returncode, "in 2 of 2 processes" in done.stderr) == (0, True), done.stderr
    count, first = (int(word) for word in done.stderr.split()[2:8:5])
    names = gpuscope.load(path).kernels.group_by("rank").agg("name").collect()["name"]
    for own in names:
        assert {f"step{first - 2 + n}" for n in range(count)} <= {*own}


def test_capture_goes_by_the_clock_where_there_are_no_steps(path, running, cli):
    running("def step(): gpu.launch(); time.sleep(0.01)\nuntil_told()")
    assert "tracing 0.3 s" in cli("capture", path, "--duration=300ms").stderr
    assert gpuscope.load(path).kernels.collect().height > 3


def test_only_those_who_may_write_the_trace_can_capture(path, running):
    running("until_told()")
    box = path.with_name(".trace.bin.capture")
    for mode in (0o660, 0o444):
        path.chmod(mode)
        wait_for(lambda mode=mode: box.stat().st_mode & 0o777 == mode)
    # Root may write anything, so it asks as another user.
    asker = f"""
import gpuscope.cli, gpuscope._core
gpuscope.cli.parser_for("capture")
os.chdir({str(path.parent)!r}); os.chmod(".", 0o755)
os.getuid() or os.setuid(65534)
sys.exit(gpuscope.cli.main(["capture", "trace.bin"]))
"""
    done = standins.run(standins.python(asker))
    assert (done.returncode, "only those who may write" in done.stderr) == (2, True), done.stderr
    assert box.read_text() == ""


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["record", "--keep=1G", "true"], "need --continuous"),
        (["record", "--continuous", "--keep=10", "true"], "at least 1M"),
        (["record", "--continuous", "--counters", "true"], "cannot be used with --counters"),
        (["capture", "absent.bin"], "no such file"),
        (["capture", __file__], "no job is writing"),
        (["capture", __file__, "--duration=2h"], "at most 1h"),
    ],
)
def test_bad_requests_are_explained(cli, arguments, message):
    done = cli(*arguments)
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr
