"""`gpuscope doctor` launches kernels on the stand-in GPU, and checks how they were recorded."""

import os
import re
import sys

import pytest
import standins

from gpuscope._doctor.comparison import difference
from gpuscope._doctor.job import LAUNCHES

CUPTI_PYTHON = standins.SOURCES / "cupti_python"
HEALTHY = "This machine can record kernels, memory and energy."


def doctor(*folders, **env):
    """Whether each check passed and what it said, and the verdict."""
    path = os.pathsep.join(map(str, [*folders, standins.environment()["PYTHONPATH"]]))
    done = standins.run([sys.executable, "-m", "gpuscope", "doctor"], PYTHONPATH=path, **env)
    assert (done.returncode, done.stderr) == (0, "")
    rows = re.findall(r"^(ok|NO)  (\S+) +(.*)", done.stdout, re.MULTILINE)
    checks = {subject: (state == "ok", detail) for state, subject, detail in rows}
    return checks, done.stdout.splitlines()[-1]


def test_both_readers_agree_on_a_shared_gpu_with_no_polars(tmp_path):
    (tmp_path / "polars.py").write_text("raise ImportError")
    checks, verdict = doctor(tmp_path, CUPTI_PYTHON, STANDIN_SHARED_GPU=1)
    assert checks["kernels"] == (True, "60 launches have the right names, grids and durations")
    assert checks["cupti-python"][0]
    assert verdict == HEALTHY


def test_it_says_that_cupti_python_was_left_out():
    checks, verdict = doctor()
    assert checks["kernels"][0]
    assert "left out" in checks["cupti-python"][1]
    assert verdict == HEALTHY


@pytest.mark.parametrize(
    ("start", "end", "symptom"),
    [(16, 40, "lasting|0 launches"), (52, 88, r"spin_50us on \["), (96, 216, "ended with status")],
    ids=["times", "grid", "name"],
)
def test_a_record_with_another_layout_fails(start, end, symptom):
    checks, verdict = doctor(STANDIN_INSERT_AT=start, STANDIN_INSERT_UP_TO=end)
    ok, detail = checks["kernels"]
    assert not ok
    assert re.search(symptom, detail)
    assert "Do not trust" in verdict


def test_a_disagreement_with_cupti_python_is_shown():
    checks, _ = doctor(CUPTI_PYTHON, STANDIN_CUPTI_PYTHON_ADDS_NS=30_000)
    detail = "the collector saw spin_50us lasting 52.0 µs, against 82.0 under cupti-python"
    assert checks["cupti-python"] == (False, detail)


def test_a_full_gpu_is_not_blamed_on_the_collector():
    checks, verdict = doctor(STANDIN_LOAD_ERROR=2)
    assert "kernels" not in checks
    assert "out of memory" in checks["launch"][1]
    assert verdict == f"{HEALTHY} No kernel could be launched to test that."


def test_a_lost_or_an_extra_launch_is_a_difference():
    assert difference(LAUNCHES[1:], LAUNCHES) == "29 launches of 'spin_50us', against 30"
    stray = LAUNCHES[0]._replace(name="\x1b[2J")
    assert difference([*LAUNCHES, stray], LAUNCHES) == r"1 launches of '\x1b[2J', against 0"
