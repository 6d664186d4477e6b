"""Advice, replay and the table by range, against real jobs. record_memory.py runs them."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import polars as pl
import pytest

import gpuscope

pytestmark = pytest.mark.gpu

CAPS_PCT = (103, 106, 110, 115, 125)


@pytest.fixture(scope="module")
def memory_job(tmp_path_factory):
    folder = Path(os.environ.get("GPUSCOPE_TEST_RECORDINGS") or tmp_path_factory.mktemp("memory"))
    if "GPUSCOPE_TEST_RECORDINGS" not in os.environ:
        recorder = Path(__file__).parent / "record_memory.py"
        subprocess.run([sys.executable, recorder, folder], check=True)

    def read(name):
        done = json.loads((folder / f"memory_{name}.json").read_text())
        said = [json.loads(line) for line in done["stdout"].splitlines()]
        trace = gpuscope.load(folder / f"memory_{name}.bin")
        return SimpleNamespace(finished=done["status"] == 0, said=said, trace=trace)

    return read


UNCAPPED = ["default", "expandable", "split", "roundup"]
CAPPED = [f"{name}_{percent}" for name in ("default", "expandable") for percent in CAPS_PCT]
CAPPED += ["split_125", "collecting_125"]


def test_a_job_that_fails_gets_advice_that_lets_it_finish(memory_job):
    failed = [percent for percent in CAPS_PCT if not memory_job(f"default_{percent}").finished]
    assert failed

    for percent in failed:
        found = memory_job(f"default_{percent}").trace.explain_oom().row(-1, named=True)
        assert (found["cause"], found["fatal"], found["limit"]) == ("fragmentation", True, "cap")
        rerun = memory_job(f"expandable_{percent}")
        assert rerun.trace.replay(None)["settings"].item() == found["settings"]
        assert rerun.finished


@pytest.mark.parametrize("name", [*UNCAPPED, *CAPPED, "graph", "graph_expandable", "crowded"])
def test_a_replay_repeats_the_recording(memory_job, name):
    job = memory_job(name)
    summary = job.trace.memory_summary().row(0, named=True)
    assert job.said[0].items() <= summary.items()
    found = job.trace.replay(None).select("match_share", "peak_reserved_bytes")
    assert found.row(0) == (1.0, summary["peak_reserved_bytes"])


@pytest.mark.parametrize("name", [*UNCAPPED, *CAPPED])
def test_the_default_run_predicts_the_others(memory_job, name):
    job = memory_job(name)
    settings, capacity = job.trace.replay(None).select("settings", "capacity_bytes").row(0)
    found = memory_job("default").trace.replay(settings, capacity).row(0, named=True)
    assert found["fits"] == job.finished
    # When the side stream's blocks come free differs from run to run.
    assert found["peak_reserved_bytes"] == pytest.approx(job.said[0]["peak_reserved_bytes"], 0.02)


def test_a_device_filled_from_outside_is_told_from_a_cap(memory_job):
    found = memory_job("crowded").trace.explain_oom().row(-1, named=True)
    assert (found["cause"], found["limit"]) == ("outside_allocator", "device")


def test_the_table_by_range_equals_a_pools_own_counters(memory_job):
    job = memory_job("pool")
    own, found = pl.DataFrame(job.said), job.trace.memory_by_range().collect()
    counters = own.drop("used", "total")
    assert found.select(counters.columns).equals(counters)
    assert found["device_total_bytes"].to_list() == own["total"].to_list()
    assert job.trace.memory_ledger()["other_bytes"].item() == 50 * 2**20
