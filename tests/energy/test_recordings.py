"""Cuts of recordings from an H200.

`h200-[12]-*.bin` hold 0.6 s of idle time, then the first seconds of a varied mix or of a fixed loop
of six operations. `truth.json` has the joules per call of those that ran unthrottled when alone.
`h200-graph.bin` has four calls of each of 22 operators, and then replays a CUDA graph of them.
`solo.json` has the watts above idle of their kernels when alone.
`gpt2/` holds the GPU work of four training steps, and two logs that were taken beside them.
"""

import json
from pathlib import Path

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import gpuscope

DATA = Path(__file__).parent / "data"


def scores(phase):
    rows = []
    for recording, operations in json.loads((DATA / "truth.json").read_text()).items():
        trace = gpuscope.load(DATA / f"{recording}-{phase}.bin")
        names = trace.kernels.select("name", "raw_name").unique().collect()
        energy = trace.kernel_energy().join(names, on="name")
        for truth in operations.values():
            own = energy.filter(pl.col("raw_name").is_in(truth["kernels"]))
            true_j = truth["joules_per_call"] * own["count"].min()
            joules, low, high = own.select("energy_j", "energy_low_j", "energy_high_j").sum().row(0)
            error, margin = abs(joules / true_j - 1), (high - low) / 2 / joules
            rows.append((error, margin, low <= true_j <= high, own["resolved"].all()))
    return pl.DataFrame(rows, ["error", "margin", "covered", "resolved"], orient="row")


def test_a_varied_mix_is_resolved():
    found = scores("varied")
    assert found["error"].mean() <= 0.05
    assert found["covered"].mean() >= 0.8
    assert found["margin"].median() <= 0.15


def test_a_fixed_loop_is_not_called_resolved():
    found = scores("fixed")
    assert not found["resolved"].any()
    assert found["covered"].mean() >= 0.8


def test_a_graph_is_divided_by_its_work_despite_the_noisy_readings_of_its_warm_up():
    trace = gpuscope.load(DATA / "h200-graph.bin")
    solo_w = json.loads((DATA / "solo.json").read_text())
    true_w = pl.col("name").replace_strict(solo_w) + trace.energy_summary()["idle_power_w"][0]
    found = trace.kernel_energy().filter(pl.col("name").is_in(solo_w))
    true_j = found.select(true_w * pl.col("total_ns") / 1e9).to_series()
    joules, low, high = found["energy_j", "energy_low_j", "energy_high_j"]
    assert found["basis"].to_list() == ["work"] * 22
    assert (joules - true_j).abs().sum() < 0.07 * true_j.sum()
    assert (joules / true_j - 1).abs().max() < 0.2
    assert true_j.is_between(low, high).mean() >= 0.9
    assert ((high - low) / 2 / joules).median() <= 0.2


def test_a_name_that_gives_no_category_does_not_change_a_kernels_energy():
    trace = gpuscope.load(DATA / "h200-1-fixed.bin")
    kernels = trace.kernels.drop("raw_name").collect()
    number = pl.col("name").cast(pl.String).rank("dense")
    names = [pl.format(form, number) for form in ("k{}", "spin_kernel<{}>", "ncclDevKernel_{}")]
    found = [
        gpuscope.from_frames(kernels=kernels.with_columns(name=name), sensors=trace.sensors)
        .kernel_energy()
        .select("total_ns", "energy_j", "energy_high_j")
        for name in names
    ]
    assert_frame_equal(found[0], found[1])
    assert_frame_equal(found[0], found[2])


@pytest.mark.parametrize("path", sorted(DATA.glob("*.bin")), ids=lambda path: path.stem)
def test_totals_are_those_of_the_counter(path):
    trace = gpuscope.load(path)
    counter = trace.sensors.filter(sensor="energy_j").select("time_ns", "value").collect()
    (start_ns, start_j), (end_ns, end_j) = counter.row(0), counter.row(-1)
    total_j = trace.select(start_ns=start_ns, end_ns=end_ns).energy_summary()["total_j"][0]
    assert total_j == pytest.approx(end_j - start_j, rel=0.01)
    assert "sensors-disagree" not in trace.diagnostics.collect()["code"]
    highest_w = trace.sensors.filter(sensor="power_sample_w").collect()["value"].max()
    assert trace.power_timeline()["max_power_w"].max() <= 1.05 * highest_w


def test_logs_join_the_trace_that_they_were_taken_beside():
    trace = gpuscope.load(DATA / "gpt2")
    start, end = trace.kernels.select(pl.min("start_ns"), pl.max("end_ns")).collect().row(0)
    during = trace.select(start_ns=start, end_ns=end).sensors.collect()
    power = during.filter(sensor="power_instant_w")
    assert trace.ranks == [0]
    assert set(during.select("rank", "device").rows()) == {(0, 0)}
    assert power.height == 9
    assert power["value"].max() > 400


def test_a_power_log_gives_a_profiler_trace_energy(cli):
    found = json.loads(cli("energy", DATA / "gpt2", "--format", "json").stdout)
    assert 100 < found["energy"][0]["kernel_j"] < found["energy"][0]["total_j"] < 250
    assert not any(row["resolved"] for row in found["kernel_energy"])
    assert found["period"][0]["count"] == 4
