"""Whatever happens to the job or the machine, the job is unharmed and the trace opens."""

import ctypes.util
import os
import signal
import time

import pytest
import standins
from standins import record, recorded, wait_for
from test_record import codes, counts, facts, rows

import gpuscope

ONE_KERNEL = "gpu.start(); gpu.launch(); gpu.synchronize(); print('finished')"
# Keeps twenty kernels queued, so that the newest buffer is never complete.
BUSY = """
gpu.start()
began = time.monotonic()
for launched in range(10**9):
    gpu.launch(ns=10_000_000)
    time.sleep(max(0, began + (launched - 20) / 100 - time.monotonic()))
    if launched == int(sys.argv[1]):
        print(os.getpid(), flush=True)
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "trace.bin"


def kernels(path):
    return counts(gpuscope.load(path).kernels)


def warnings(done):
    return [line for line in done.stderr.splitlines() if not line.startswith("gpuscope: wrote")]


def start_busy(path, launches):
    launcher = standins.start(recorded([*standins.python(BUSY), str(launches)], path))
    pid = int(launcher.stdout.readline())
    wait_for(lambda: path.exists() and path.stat().st_size)
    return launcher, pid


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("sys.exit(7)", 7),
        ("os._exit(8)", 8),
        ("raise MemoryError('CUDA out of memory')", 1),
        ("raise KeyboardInterrupt", -signal.SIGINT),
        ("signal.raise_signal(signal.SIGTERM)", -signal.SIGTERM),
    ],
)
def test_an_exit_of_any_kind_loses_nothing(path, ending, status):
    assert record(f"gpu.start(); gpu.launch(count=9); {ending}", path).returncode == status
    assert kernels(path) == {"kernel": 9}


@pytest.mark.filterwarnings("ignore::gpuscope.DamagedTraceWarning")
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_a_signal_to_the_launcher_ends_the_job_and_the_trace_opens(path, number):
    launcher, _ = start_busy(path, 150)
    launcher.send_signal(number)
    # The job holds the pipes too, so this returns only when it has ended.
    assert standins.finish(launcher).returncode == -number
    assert facts(gpuscope.load(path))["source"] == "gpuscope"


@pytest.mark.filterwarnings("ignore::gpuscope.DamagedTraceWarning")
def test_sigkill_costs_at_most_two_seconds(path):
    launcher, pid = start_busy(path, 320)
    killed_ns = time.time_ns()
    os.kill(pid, signal.SIGKILL)
    assert standins.finish(launcher).returncode == -signal.SIGKILL
    assert killed_ns - gpuscope.load(path).kernels.collect()["end_ns"].max() < 2e9


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_the_job_gets_a_signal_exactly_once(path, send):
    job = """
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM])
    print(flush=True)
    signal.sigwait([signal.SIGINT])
    print(flush=True)
    print(signal.sigwait([signal.SIGINT, signal.SIGTERM]).name)
    """
    launcher = standins.start(recorded(job, path))
    launcher.stdout.readline()
    send(launcher.pid, signal.SIGINT)
    launcher.stdout.readline()
    launcher.send_signal(signal.SIGTERM)
    done = standins.finish(launcher)
    assert (done.returncode, done.stdout) == (0, "SIGTERM\n")


def test_each_process_writes_apart_and_one_path_opens_all(path):
    job = """
    import subprocess
    gpu.init()
    code = "import gpu, os; gpu.start(); gpu.launch('rank' + os.environ['RANK'])"
    envs = [os.environ | {"RANK": str(rank), "SLURM_PROCID": "0"} for rank in (4, 5, 6)]
    for worker in [subprocess.Popen([sys.executable, "-c", code], env=env) for env in envs]:
        worker.wait()
    """
    assert "3 processes" in record(job, path).stderr
    trace = gpuscope.load(path)
    assert sorted(rows(trace.kernels, "rank", "name")) == [(n, f"rank{n}") for n in (4, 5, 6)]
    assert rows(trace.metadata.filter(key="host"), "value") == [(os.uname().nodename,)] * 3


def test_forks_before_and_after_cuda_starts(path):
    job = """
    from gpuscope.recording import range
    import multiprocessing
    def in_fork(work):
        worker = multiprocessing.get_context("fork").Process(target=work)
        worker.start(), worker.join()
        assert worker.exitcode == 0
    def load_data():
        with range("in a loader"):
            sys.exit()
    with range("parent"):
        in_fork(lambda: (gpu.start(), gpu.launch("early fork", 2)))
        gpu.start(), gpu.launch("parent")
        in_fork(load_data)
        if os.fork() == 0:
            sys.exit()
        os.wait()
    gpu.launch("parent")
    """
    done = record(job, path, PYTHONWARNINGS="ignore::DeprecationWarning")
    assert (done.returncode, warnings(done)) == (0, [])
    assert kernels(path) == {"early fork": 2, "parent": 2}
    assert counts(gpuscope.load(path).ranges) == {"parent": 1}


@pytest.mark.filterwarnings("ignore::gpuscope.DamagedTraceWarning")
def test_exec_keeps_both_programs(path):
    job = """
    gpu.start(), gpu.launch("before"), gpu.synchronize()
    os.execv(sys.executable, [sys.executable, "-c", "import gpu; gpu.start(); gpu.launch('after')"])
    """
    record(job, path)
    assert kernels(path) == {"before": 1, "after": 1}


@pytest.mark.parametrize("flags", [[], ["--force"]])
def test_launchers_of_one_parallel_run_share_a_path(path, flags):
    def launch(rank, step):
        world = {"SLURM_PROCID": rank, "SLURM_STEP_NUM_TASKS": 2, "SLURM_STEP_ID": step}
        return record(f"gpu.start(); gpu.launch('step{step}')", path, *flags, **world).returncode

    # The second starts after the first has written, as on a slow node.
    assert [launch(1, step=0), launch(0, step=0)] == [0, 0]
    assert sorted(rows(gpuscope.load(path).kernels, "rank")) == [(0,), (1,)]
    assert [launch(0, step=1), launch(1, step=1)] == ([0, 0] if flags else [2, 2])
    assert kernels(path) == {"step1" if flags else "step0": 2}


def test_patterns_name_the_host_the_rank_and_the_pid(tmp_path):
    done = record(ONE_KERNEL + "; print(os.getpid())", tmp_path / "%h/%r-%p-100%%.bin", RANK=3)
    written = tmp_path / os.uname().nodename / f"3-{done.stdout.split()[1]}-100%.bin"
    assert kernels(written) == {"kernel": 1}
    assert "*/*-*-100%.bin" in done.stderr


@pytest.mark.parametrize(("pattern", "name"), [("trace.bin", "trace.bin"), ("t%r.bin", "t0.bin")])
def test_an_existing_trace_is_replaced_only_by_force(tmp_path, pattern, name):
    part, other = tmp_path / f"{name}.parts/host-1.bin", tmp_path / "today.bin"
    part.parent.mkdir()
    for file in (tmp_path / name, part, other):
        file.write_text("precious")
    refused = record(ONE_KERNEL, tmp_path / pattern)
    assert (refused.returncode, refused.stdout) == (2, "")
    assert f"{name} exists: pass --force" in refused.stderr
    assert record(["no-such-command"], tmp_path / pattern, "--force").returncode == 2
    assert (tmp_path / name).read_text() == part.read_text() == "precious"
    record(ONE_KERNEL, tmp_path / pattern, "--force")
    assert kernels(tmp_path / name) == {"kernel": 1}
    assert sorted(tmp_path.iterdir()) == sorted([tmp_path / name, other])


def test_an_unwritable_path_is_one_warning(tmp_path):
    (tmp_path / "file").touch()
    done = record(ONE_KERNEL, tmp_path / "file/trace.bin")
    assert (done.returncode, done.stdout) == (0, "finished\n")
    [warning] = warnings(done)
    assert "cannot write" in warning


@pytest.mark.filterwarnings("ignore::gpuscope.DamagedTraceWarning")
def test_a_disk_that_fills_is_one_warning_and_keeps_what_fitted(path):
    job = """
    import resource
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    gpu.start(), gpu.launch("fits")
    input()
    resource.setrlimit(resource.RLIMIT_FSIZE, (os.path.getsize(sys.argv[1]) + 100,) * 2)
    gpu.launch("too late", 5000), gpu.synchronize()
    """
    launcher = standins.start(recorded([*standins.python(job), path], path))
    wait_for(lambda: path.exists() and path.stat().st_size and kernels(path))
    launcher.stdin.write("\n")
    done = standins.finish(launcher)
    [warning] = warnings(done)
    assert (done.returncode, "File too large" in warning) == (0, True)
    assert kernels(path) == {"fits": 1}


def test_a_job_that_closes_our_file_gets_nothing_written_into_its_own(path, tmp_path):
    job = """
    gpu.start(), gpu.launch()
    input()
    os.closerange(3, 64)
    for _ in range(3, 64):
        os.open(sys.argv[1], os.O_WRONLY | os.O_CREAT)
    """
    launcher = standins.start(recorded([*standins.python(job), tmp_path / "own"], path))
    wait_for(lambda: path.exists() and path.stat().st_size)
    launcher.stdin.write("\n")
    assert "the job closed it" in standins.finish(launcher).stderr
    assert (tmp_path / "own").read_bytes() == b""


def test_a_stalled_disk_never_stalls_the_job_and_losses_are_counted(path, tmp_path):
    launches = 500_000
    os.mkfifo(pipe := tmp_path / "stalled")
    job = f"""
    gpu.start()
    gpu.launch(count={launches}, ns=1, runtime=False)
    print(flush=True)
    """
    launcher = standins.start(recorded(job, pipe))
    launcher.stdout.readline()
    path.write_bytes(pipe.read_bytes())
    done = standins.finish(launcher)
    [warning] = warnings(done)
    assert (done.returncode, "could not keep up" in warning) == (0, True)
    trace = gpuscope.load(path)
    kept = counts(trace.kernels)["kernel"] + counts(trace.api_calls)["cuLaunchKernel"]
    assert 0 < kept < 2 * launches <= kept + codes(trace)["queue-full"] < 2 * launches + 100


def test_a_disk_that_never_answers_does_not_keep_the_job_from_exiting(tmp_path):
    os.mkfifo(tmp_path / "stalled")
    done = record(ONE_KERNEL, tmp_path / "stalled")
    [warning] = warnings(done)
    assert (done.returncode, "gave up waiting" in warning) == (0, True)


@pytest.mark.parametrize(
    ("env", "code", "cause", "kept"),
    [
        ({"STANDIN_NVML_ERROR": 9}, "no-sensors", "NVML does not start", {"kernel": 1}),
        ({"STANDIN_CUPTI_VERSION": 140000}, "no-cupti", "14.0 has other records", {}),
        ({"STANDIN_CUPTI_VERSION": 130600, "STANDIN_RECORD_GROWTH": -8}, "no-cupti", "13.6", {}),
        ({"STANDIN_CUPTI_VERSION": 130000}, "cupti-unstable", "13.0.85", {"kernel": 1}),
        ({"STANDIN_CUPTI_VERSION": 17}, "no-cupti", "older than 12.0", {}),
        ({"STANDIN_CUPTI_ERROR": 15}, "no-cupti", "does not start (error 15", {}),
        ({"GPUSCOPE_CUPTI": "/absent.so"}, "no-cupti", "/absent.so", {}),
    ],
)
def test_a_missing_or_unknown_library_is_one_warning(path, env, code, cause, kept):
    done = record(ONE_KERNEL, path, **env)
    [warning] = warnings(done)
    assert (done.returncode, done.stdout, cause in warning) == (0, "finished\n", True)
    assert kernels(path) == kept
    trace = gpuscope.load(path)
    assert codes(trace)[code] == 1
    assert set(rows(trace.sensors, "device")) == (set() if code == "no-sensors" else {(0,)})


def test_a_job_that_never_uses_cuda_is_told_so(path):
    done = record(["sh", "-c", "cat; exit 3"], path)
    assert (done.returncode, path.exists()) == (3, False)
    assert "never used CUDA" in done.stderr


@pytest.mark.skipif(ctypes.util.find_library("cuda"), reason="this machine has a driver")
def test_a_machine_with_no_driver_is_named(path):
    done = record(["echo", "finished"], path, LD_LIBRARY_PATH="")
    assert (done.returncode, done.stdout) == (0, "finished\n")
    assert "no NVIDIA driver" in done.stderr


@pytest.mark.parametrize("binding", ["-Wl,-z,now,-z,relro", "-Wl,-z,lazy", "-fno-plt", "-no-pie"])
def test_the_jobs_own_profiler_works_and_earlier_kernels_are_kept(path, tmp_path, binding):
    libraries = [standins.folder() / name for name in ("libcupti.so.13", "libcuda.so.1")]
    job = standins.compile_c("profiled.c", tmp_path / "job", binding, *libraries)
    done = record([job], path)
    assert done.stdout == "subscribed 1, kernels 5\n"
    [warning] = warnings(done)
    assert "a profiler of its own" in warning
    assert kernels(path) == {"before": 3}
    assert "stepped-aside" in codes(gpuscope.load(path))
    first = record([job, "profiler first"], path, "--force", NO_CALLBACKS=1)
    assert first.stdout == "subscribed 0, kernels 8\n"
    assert "another profiler" in first.stderr


def test_a_profiler_that_looks_cupti_up_by_name_is_noticed_too(path):
    job = """
    import ctypes
    gpu.start(), gpu.launch("before")
    ctypes.CDLL("libcupti.so.13").cuptiActivityRegisterCallbacks(None, None)
    gpu.launch("after")
    """
    assert "a profiler of its own" in record(job, path).stderr
    assert kernels(path) == {"before": 1}


def test_a_profiler_that_is_injected_already_is_left_in_place(path):
    done = record(["printenv", "CUDA_INJECTION64_PATH"], path, CUDA_INJECTION64_PATH="/other.so")
    assert done.stdout == "/other.so\n"
    [warning] = warnings(done)
    assert "another profiler" in warning
