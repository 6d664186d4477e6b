"""Real processes that lock the clocks of a stand-in NVML."""

import json
import os
import shutil
import signal
import struct
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and a C compiler"
)
TUNE = [sys.executable, "-m", "gpuscope", "tune", "--window", "0.02"]
# Prints its id once a clock is locked, and then waits for its input to end.
WAIT_FOR_LOCK = """
import os, sys, time
while not any(open(os.environ["STANDIN_CLOCKS"], "rb").read(4)):
    time.sleep(0.005)
print(os.getpid(), flush=True)
sys.stdin.read()
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    built = tmp_path_factory.mktemp("nvml") / "standin.so"
    source = Path(__file__).with_name("clocks_nvml.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", built, source], check=True)
    return built


@pytest.fixture
def clocks(library, monkeypatch, tmp_path):
    """Gives the locked SM clock, or 0, and how many locks there have been."""
    state = tmp_path / "clocks"
    state.write_bytes(bytes(8))
    monkeypatch.setenv("GPUSCOPE_NVML_LIBRARY", str(library))
    monkeypatch.setenv("STANDIN_CLOCKS", str(state))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    return lambda: struct.unpack("II", state.read_bytes())


def start(*command):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    return subprocess.Popen(command, **pipes, text=True, start_new_session=True)


def test_by_default_it_only_reads_and_predicts(clocks):
    with start(*TUNE, "--format", "json", "--", "sh", "-c", "exit 7") as tuner:
        choice = json.loads(tuner.communicate()[0])["choice"][0]
    assert (tuner.returncode, clocks()) == (7, (0, 0))
    assert choice["basis"] == "prediction"
    assert choice["sm_clock_mhz"] < 2000
    assert choice["energy_ratio"] < 1 <= choice["time_ratio"] <= 1.05


def test_apply_locks_a_better_clock_while_the_job_runs(clocks):
    with start(*TUNE, "--apply", "--format", "json", "--", "cat") as tuner:
        assert "chose" in tuner.stderr.readline()
        locked = clocks()[0]
        choice = json.loads(tuner.communicate()[0])["choice"][0]
    assert 1150 <= locked <= 1400
    assert (choice["basis"], choice["sm_clock_mhz"]) == ("measured", locked)
    assert clocks()[0] == 0


@pytest.mark.parametrize("victim", ["job", "tuner", "group"])
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_clocks_are_restored_whoever_is_killed(clocks, victim, number):
    with start(*TUNE, "--apply", "--", sys.executable, "-c", WAIT_FOR_LOCK) as tuner:
        job = int(tuner.stdout.readline())
        os.kill({"job": job, "tuner": tuner.pid, "group": -tuner.pid}[victim], number)
        # The guardian holds stderr open until it has done its work.
        tuner.communicate(timeout=60)
    assert clocks()[0] == 0 < clocks()[1]


@pytest.mark.parametrize("ending", ["tuning.end()", "1 / 0", "os._exit(0)", "os.abort()"])
def test_clocks_are_restored_however_a_program_ends(clocks, ending):
    begin = "from gpuscope import tuning; tuning.begin(apply=True, window_s=0.02)"
    unloaded = "assert 'polars' not in sys.modules; print('light', flush=True)"
    with start(sys.executable, "-c", "\n".join([begin, WAIT_FOR_LOCK, unloaded, ending])) as job:
        assert "light" in job.communicate(timeout=60)[0]
    assert clocks()[0] == 0 < clocks()[1]


def test_without_permission_it_only_advises(clocks, monkeypatch):
    monkeypatch.setenv("STANDIN_DENY", "1")
    with start(*TUNE, "--apply", "--", "cat") as tuner:
        assert "needs root" in tuner.stderr.readline()
        out, err = tuner.communicate()
    assert "Recommended clocks (a prediction)" in out
    assert (tuner.returncode, err, clocks()) == (0, "", (0, 0))


def test_with_no_driver_the_job_still_runs():
    done = subprocess.run([*TUNE, "--apply", "--", "echo", "ran"], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "ran\n")
    assert "no-such-nvml.so was not found" in done.stderr


def test_measured_runs_give_a_prediction(cli, tmp_path):
    runs = tmp_path / "runs.csv"
    runs.write_text("sm_clock_mhz, seconds, joules\n2000,10,6000\n1500,10.1,4700\n1000,11,4300\n")
    choice = json.loads(cli("tune", "--runs", runs, "--format", "json").stdout)["choice"][0]
    assert 1050 < choice["sm_clock_mhz"] < 1500
    for text in ["", "a,b\n1,2\n", "sm_clock_mhz,seconds,joules\n1,x,3\n", "\0" * 9]:
        runs.write_text(text)
        done = cli("tune", "--runs", runs)
        assert (done.returncode, done.stdout) == (2, "")
