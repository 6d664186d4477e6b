"""Counters, the rules that read them, and occupancy, on the jobs of record_counters.py."""

import io
import os
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest
from record_counters import COMPARED, METRICS

import gpuscope

pytestmark = pytest.mark.gpu

RULES = {
    "copies": "copies-around-every-launch",
    "few-blocks": "too-few-blocks",
    "rereads": "cache-rereads",
    "host-memory": "kernel-reads-host-memory",
    "tiled": "bandwidth-bound",
}
PRODUCT_FLOPS = 2 * 2048**3


@pytest.fixture(scope="module", autouse=True)
def recorded(recordings):
    if not os.environ.get("GPUSCOPE_TEST_RECORDINGS"):
        script = Path(__file__).with_name("record_counters.py")
        subprocess.run([sys.executable, script, recordings], check=True)


def means(trace):
    """By kernel and metric. Nsight Compute writes a kernel's parameters in its own way."""
    kernel = pl.col("name").str.extract(r"^(\w+)")
    found = trace.counters.group_by(kernel, "metric", "unit").agg(pl.mean("value"))
    return found.filter(pl.col("metric").is_in(METRICS)).collect()


def codes(trace):
    return set(trace.diagnostics.collect()["code"])


def test_doctor_finds_counters(job):
    assert "ok  counters" in job("counters_doctor").stdout


@pytest.mark.parametrize(("version", "rule"), RULES.items())
def test_each_stencil_gets_its_rule_first(job, version, rule):
    rules = job(f"stencil_{version}").trace.findings()["rule"]
    assert rules[0] == rule
    assert version != "tiled" or set(rules) & set(RULES.values()) == {rule}


@pytest.mark.parametrize("version", COMPARED)
def test_counters_are_within_5_percent_of_nsight_computes(job, recordings, version):
    theirs = means(gpuscope.load(recordings / f"ncu_{version}.csv"))
    both = theirs.join(means(job(f"stencil_{version}").trace), ["name", "metric"], "left")
    assert len(both) >= len(METRICS)
    # Where a kernel leaves DRAM alone, what is read there is the driver's own.
    floor = {"byte": 1e6, "sector": 1e3}
    for name, metric, unit, expected, our_unit, value in both.rows():
        assert our_unit == unit
        assert value == pytest.approx(expected, rel=0.05, abs=floor.get(unit, 0)), (name, metric)


@pytest.mark.parametrize("version", ["tiled", "pipeline"])
def test_counters_change_neither_the_result_nor_the_summary(job, version):
    counted, plain = job(f"stencil_{version}"), job(f"uncounted_{version}")
    assert counted.stdout == plain.stdout != ""
    ours, usual = (done.trace.kernel_summary().sort("name") for done in (counted, plain))
    assert ours["name", "count"].equals(usual["name", "count"])
    assert ours["total_ns"].to_list() == pytest.approx(usual["total_ns"].to_list(), rel=0.05)
    shapes = [done.trace.launch_shapes().drop("total_ns").sort("name") for done in (counted, plain)]
    assert shapes[0].equals(shapes[1])


def test_kernels_that_a_replay_would_break_give_the_same_results(job):
    counted = job("hazards_counted")
    assert counted.stdout == job("hazards_plain").stdout != ""
    launches = dict(counted.trace.kernel_summary()["name", "count"].rows())
    assert sorted(launches.values()) == [12, 12, 12, 12, 18, 200, 200, 200]
    measured = set(counted.trace.counters.collect()["name"])
    assert set(launches) - measured == {"ncclLookalike(unsigned int*)"}
    assert "counters-skipped" in codes(counted.trace)


@pytest.mark.parametrize("awaited", ["host", "kernel"])
def test_a_kernel_that_waits_for_the_job_is_not_left_waiting(job, awaited):
    assert job(f"awaits_{awaited}").stdout == "handed_over 1 1\n"


def test_pytorch_trains_to_the_same_weights(job):
    counted = job("torch_counted")
    assert counted.said["weights"] == job("torch_plain").said["weights"]
    assert not codes(counted.trace) & {"no-counters", "untimed-work"}
    summary = counted.trace.kernel_summary().filter(pl.col("count") >= 20)
    assert set(summary["name"]) <= set(counted.trace.counters.collect()["name"])


def test_products_in_a_recorded_block_have_their_flops(job):
    counted = job("torch_products")
    paused = counted.trace.api_summary().filter(name="cuLaunchKernelEx (counters)")
    assert paused["median_ns"].item() > 10_000_000
    flops = pl.col("value") * pl.when(pl.col("metric").str.contains("fma")).then(2).otherwise(1)
    products = counted.trace.counters.filter(flops.is_between(PRODUCT_FLOPS, 1.05 * PRODUCT_FLOPS))
    metrics = " ".join(products.collect()["metric"])
    assert all(part in metrics for part in ("src_bf16", "src_fp16", "op_ffma", "src_fp64"))


def test_theoretical_occupancy_is_cudas(job):
    done = job("occupancy")
    expected = pl.read_csv(io.StringIO(done.stdout))
    found = done.trace.occupancy().sort("grid_x")
    assert found["grid_x", "blocks_per_sm"].equals(expected)
    assert len(found) > 5000
    assert found["registers"].n_unique() > 10
    assert set(found["limiter"]) == {"warps", "registers", "blocks", "shared_memory"}
