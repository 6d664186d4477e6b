"""`doctor`, the GPU's activity, and the workload of the energy benchmark, on a real GPU."""

import json

import polars as pl
import pytest

import gpuscope

pytestmark = pytest.mark.gpu


def test_doctor_finds_that_the_collector_and_cupti_python_agree(energy_job):
    said = energy_job("doctor").stdout
    assert "ok  kernels" in said
    assert "ok  cupti-python" in said


def test_activity_tells_matmuls_from_additions(energy_job):
    trace, means = energy_job("activity").trace, {}
    phases = trace.ranges.filter(pl.col("name").is_in(["matmul", "add"]))
    for name, start_ns, end_ns in phases.select("name", "start_ns", "end_ns").collect().rows():
        sensors = trace.select(start_ns=start_ns + 300_000_000, end_ns=end_ns).sensors
        means[name] = dict(sensors.group_by("sensor").agg(pl.mean("value")).collect().rows())
    assert means["matmul"]["tensor_active_pct"] > means["add"]["tensor_active_pct"]
    assert means["matmul"]["dram_active_pct"] < means["add"]["dram_active_pct"]
    assert all(10 < phase["sm_active_pct"] <= 100 for phase in means.values())


@pytest.mark.parametrize("name", ["a-steady", "a-varied", "b-steady", "b-graph"])
def test_a_default_recording_knows_the_work_of_most_operators(energy_job, name):
    folder = energy_job(name[0]).path.parent
    assert len(json.loads((folder / f"{name}.json").read_text())) == 22
    kernels = gpuscope.load(folder / f"{name}.bin").kernel_energy()
    assert (kernels["basis"] != "time").mean() > 0.75
