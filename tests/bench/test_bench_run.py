"""`gpuscope bench`, on stand-ins for the driver and NVML."""

import json
import os
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import standins

from gpuscope import bench
from gpuscope.bench import _timing
from gpuscope.bench._jobs import BUILT_IN

SECOND_GPU = "GPU-a0a0a0a0-a0a0-a0a0-a0a0-a0a0a0a0a0a0"


def suite(text):
    Path("suite.toml").write_text(text)
    return "suite.toml"


def by_job(path="bench.json"):
    return {one.job: one for one in bench.read(path).measurements}


def is_running(pid):
    stat = Path(f"/proc/{pid}/stat")
    return stat.exists() and stat.read_text().rpartition(")")[2].split()[0] != "Z"


def test_statistics_of_repeats(monkeypatch):
    ticks = iter([0, 10, 10, 30, 30, 90])
    monkeypatch.setattr(_timing.time, "perf_counter_ns", lambda: next(ticks))
    assert _timing.repeat(lambda: None, 3).figures == pytest.approx(
        {"repeats": 3, "median_ns": 20, "mean_ns": 30, "min_ns": 10, "max_ns": 60}
        | {"stddev_ns": 700**0.5}
    )


@pytest.mark.usefixtures("gpu")
def test_the_sweeps_give_the_roofs_without_polars():
    code = "import sys; sys.modules['polars'] = None; import gpuscope.cli as c; exit(c.main())"
    flags = ["--only", "bandwidth,fma", "--device", "1", "--seconds", "0.001", "--host", "node7"]
    done = subprocess.run([sys.executable, "-c", code, "bench", *flags], capture_output=True)
    assert done.returncode == 0, done.stderr
    result = bench.read("bench.json")
    machine = result.machine
    assert (machine.label, machine.driver_version) == ("Stand-in 0 on node7", "580.0")
    assert (machine.memory_bytes, machine.power_limit_w, machine.shared) == (4096, 700, True)

    launches = [line.split() for line in Path("launches").read_text().splitlines()]
    assert {line[3] for line in launches} == {SECOND_GPU}
    fmas = {(name, int(threads) * int(trips) * 256) for name, threads, trips, _ in launches}
    assert {each for each in fmas if "fma" in each[0]} == {
        ("fma_float32", 2**36),
        ("fma_float64", 2**35),
    }
    cases = {one.case: one for one in result.measurements}
    triad, double = cases["4096 threads"], cases["float64, 4096 threads"]
    assert sum(line[:2] == ["triad", "4096"] for line in launches) == 4 * (3 + triad.repeats)
    assert triad.bytes_per_s == pytest.approx(4 * 3 * 2**29 / triad.median_ns * 1e9)
    assert double.flops_per_s == pytest.approx(2 * 2**35 / double.median_ns * 1e9)
    doubles = [one.flops_per_s for case, one in cases.items() if "64," in case]
    assert result.roofs.fp64_flops_per_s == max(doubles)
    assert json.loads(Path("bench.json").read_text())["roofs"]["fp64_flops_per_s"] == max(doubles)


@pytest.mark.usefixtures("gpu")
def test_a_case_that_breaks_its_process_loses_no_other(cli, monkeypatch):
    monkeypatch.setenv("STANDIN_FAULT", "16384")
    monkeypatch.setenv("STANDIN_CRASH", "262144")
    assert cli("bench", "--only=bandwidth", "--device=0", "--seconds=0.001").returncode == 1
    found = bench.read("bench.json").measurements
    assert [one.status for one in found] == ["ok", "failed", "ok", "failed", "ok", "ok"]
    assert "illegal address (700)" in found[1].message
    assert found[3].message.startswith("Killed")


@pytest.mark.usefixtures("gpu")
def test_jobs_that_need_pytorch_are_skipped_without_it(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    path = suite('builtin = ["transformer"]\n[jobs.own]\ncommand = "true"')
    assert cli("bench", "--suite", path, "--device=0").returncode == 0
    assert "needs torch" in by_job()["transformer"].message
    assert cli("bench", "-f", "--only=transformer", "--device=0").returncode == 1


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize(("coarse", "seconds"), [("0", 0.2), ("1", 1.4)])
def test_energy_is_that_of_all_the_gpus(monkeypatch, coarse, seconds):
    monkeypatch.setenv("STANDIN_COARSE_SENSORS", coarse)
    text = f'warmup = 0\nrepeats = 1\n[jobs.wait]\ncommand = ["sleep", {seconds}]'
    [one] = bench.run(suite(text), devices=[0, 1]).measurements
    assert one.mean_power_w == pytest.approx(300)
    assert one.energy_j == pytest.approx(300 * one.mean_ns / 1e9)
    assert (one.peak_bytes, one.stddev_ns) == (0, None)


def test_failing_commands_lose_no_other(cli):
    path = suite("""
        repeats = 2
        env = {A = "shared", B = "shared"}
        [jobs.fails]
        command = "printf 'first\\\\nno \\\\033[1mluck\\\\n' >&2; exit 3"
        [jobs.absent]
        command = ["./no-such-program"]
        [jobs.hangs]
        command = "sleep 60 & echo $! > pid; wait"
        timeout_s = 0.3
        [jobs.works]
        command = "echo $A $B >> runs"
        folder = "inner"
        env = {B = 7}
        warmup = 3
    """)
    Path("inner").mkdir()
    done = cli("bench", "--suite", path)
    assert done.returncode == 1
    assert "only time is measured" in done.stderr
    assert "\x1b" not in done.stdout
    assert {job: one.message for job, one in by_job().items()} == {
        "fails": "exit status 3: no \x1b[1mluck",
        "absent": "./no-such-program: No such file or directory",
        "hangs": "timed out after 0.3 s",
        "works": None,
    }
    works = by_job()["works"]
    assert (works.repeats, works.energy_j, works.peak_bytes) == (2, None, None)
    assert Path("inner/runs").read_text() == "shared 7\n" * 5
    standins.wait_for(lambda: not is_running(Path("pid").read_text().strip()))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_ends_the_job_and_keeps_the_results(number):
    path = suite('[jobs.a]\ncommand = "true"\n[jobs.b]\ncommand = "echo $$ >p; mv p pid; sleep 60"')
    command = [sys.executable, "-m", "gpuscope", "bench", "--suite", path]
    # `nohup`, or a shell's `&`, has this process ignore the signal, which a child would inherit.
    heed = partial(signal.signal, number, signal.SIG_DFL)
    with subprocess.Popen(command, preexec_fn=heed) as process:
        standins.wait_for(Path("pid").exists)
        os.kill(process.pid, number)
    assert process.returncode == 128 + number
    assert list(by_job()) == ["a"]
    assert not is_running(Path("pid").read_text().strip())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "is there an NVIDIA driver?"),
        (["--only", "fmas"], "did you mean fma?"),
        (["--suite=suite.toml", "--seconds", "nan"], "seconds must be above 0"),
        (["--suite=suite.toml", "-o", "suite.toml"], "it exists"),
        (["--suite=suite.toml", "-fo", "suite.toml"], "it is one of the inputs"),
        (["--suite=suite.toml", "-o", "absent/bench.json"], "cannot write absent/bench.json"),
    ],
)
def test_nothing_runs_on_bad_arguments(cli, arguments, message):
    suite('[jobs.a]\ncommand = "touch ran"')
    done = cli("bench", *arguments)
    assert (done.returncode, message in done.stderr) == (2, True)
    assert os.listdir() == ["suite.toml"]


def test_list(cli):
    assert [line.split()[0] for line in cli("bench", "--list").stdout.splitlines()] == [*BUILT_IN]
