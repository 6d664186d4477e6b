"""What is measured with no model, and what happens when sensors fail."""

import json

import numpy as np
import polars as pl
import pytest
from simulated_board import EPOCH_NS, Job, nanoseconds, readings

import gpuscope

TIMES = np.arange(0, 10, 0.02)


def codes(trace):
    return set(trace.diagnostics.collect()["code"])


def wavy(seed=0):
    return np.random.default_rng(seed).uniform(100, 500, len(TIMES))


@pytest.mark.parametrize(
    ("sensors", "code"),
    [
        (None, "sensor-absent"),
        (readings("temperature_c", TIMES, wavy()), "sensor-absent"),
        (readings("power_sample_w", TIMES, np.full(len(TIMES), 46.19)), "sensor-stuck"),
        (readings("power_sample_w", TIMES, np.full(len(TIMES), np.nan)), "sensor-absent"),
        (readings("power_sample_w", TIMES + 3600, wavy()), "power-elsewhere"),
    ],
)
def test_no_usable_sensor_gives_nulls_and_says_why(sensors, code, cli, tmp_path):
    trace = gpuscope.from_frames(kernels=Job(0).fixed(1).frame(), sensors=sensors)
    kernels = trace.kernel_energy()
    assert kernels.height == 6
    assert kernels["energy_j"].is_null().all()
    assert not kernels["resolved"].any()
    assert trace.energy_summary().select("total_j", "kernel_j", "idle_j").rows() == [(None,) * 3]
    assert code in codes(trace)
    trace.save(tmp_path / "trace.bin")
    done = cli("energy", tmp_path / "trace.bin")
    assert (done.returncode, done.stdout) == (2, "")
    assert "energy is unknown" in done.stderr


def test_a_stuck_sensor_gives_way_to_the_next():
    stuck = readings("power_sample_w", TIMES, np.full(len(TIMES), 46.19))
    trace = gpuscope.from_frames(
        sensors=pl.concat([stuck, readings("energy_j", TIMES, 200 * TIMES)])
    )
    assert trace.energy_summary()["mean_power_w"][0] == pytest.approx(200)
    assert codes(trace) == {"sensor-stuck"}


def test_a_counter_that_resets_is_bridged():
    trace = gpuscope.from_frames(sensors=readings("energy_j", TIMES, 200 * TIMES % 1111))
    assert trace.energy_summary()["total_j"][0] == pytest.approx(200 * TIMES[-1])
    assert codes(trace) == {"counter-reset"}


def test_work_after_the_last_reading_is_priced_and_doubted():
    job = Job(1)
    work = job.varied(9)
    sensors = job.samples(work).filter(pl.col("time_ns") < nanoseconds(6))
    trace = gpuscope.from_frames(kernels=work.frame(), sensors=sensors)
    total = trace.energy_summary().row(0, named=True)
    assert total["kernel_j"] == pytest.approx(sum(work.truth().values()), rel=0.03)
    assert total["kernel_low_j"] < 0.85 * total["kernel_j"]
    assert "power-missing" in codes(trace)


@pytest.mark.parametrize("seed", range(5))
def test_a_log_alone_is_integrated_and_bucketed_as_numpy_would(seed):
    watts = wavy(seed)
    log = readings("power_average_w", TIMES, watts).sample(fraction=1, shuffle=True, seed=seed)
    trace = gpuscope.from_frames(sensors=log)
    total = trace.energy_summary().row(0, named=True)
    assert total["total_j"] == pytest.approx(np.trapezoid(watts, TIMES))
    assert (total["kernel_j"], total["idle_j"]) == (None, None)
    assert trace.kernel_energy().is_empty()

    timeline = trace.power_timeline(buckets=7)
    edges = np.linspace(0, TIMES[-1], 8)
    assert (timeline["time_ns"].to_numpy() - EPOCH_NS) / 1e9 == pytest.approx(edges[:-1])
    for row, start, end in zip(timeline.iter_rows(named=True), edges, edges[1:], strict=False):
        inside = watts[(start <= TIMES) & (end >= TIMES)]
        assert (row["min_power_w"], row["max_power_w"]) == (inside.min(), inside.max())
        fine = np.interp(np.linspace(start, end, 20_000), TIMES, watts)
        assert row["mean_power_w"] == pytest.approx(fine.mean(), rel=1e-3)


def test_zooming_in_between_readings_still_gives_power():
    trace = gpuscope.from_frames(sensors=readings("power_average_w", TIMES, 100 + TIMES))
    start_ns, end_ns = map(int, nanoseconds([5.001, 5.003]))
    timeline = trace.select(start_ns=start_ns, end_ns=end_ns).power_timeline(buckets=2)
    assert timeline["mean_power_w"].to_list() == pytest.approx([105.0015, 105.0025])
    with pytest.raises(gpuscope.UsageError, match="buckets"):
        trace.power_timeline(buckets=0)


def test_marks_divide_the_run(cli, tmp_path):
    watts = np.select([TIMES < 2, TIMES < 6], [100.0, 400.0], 250.0) + TIMES % 0.04
    sensors = pl.concat(
        [
            readings("power_sample_w", TIMES, watts),
            readings("sm_clock_mhz", [0, 2, 8], [300, 2000, 1000]),
            readings("sm_utilization_pct", [0, 2], [0, 90]),
        ]
    )
    times = nanoseconds([2, 6])
    marks = pl.DataFrame({"start_ns": times, "end_ns": times, "name": ["train", "test"]})
    trace = gpuscope.from_frames(sensors=sensors, ranges=marks)
    found = trace.sensor_summary()
    assert found["mark"].to_list() == [None, "train", "test"]
    assert found["energy_j"].to_list() == pytest.approx([2796, 1600, 995], rel=0.003)
    assert found["above_idle_j"].to_list() == pytest.approx([1798, 1200, 597], rel=0.003)
    clocks = found.select("min_sm_clock_mhz", "mean_sm_clock_mhz", "max_sm_clock_mhz").row(2)
    assert clocks == pytest.approx((1000, 1502, 2000), abs=1)
    trace.save(tmp_path / "trace.bin")
    printed = json.loads(cli("energy", tmp_path / "trace.bin", "--format", "json").stdout)
    assert [row["mark"] for row in printed["sensors"]] == [None, "train", "test"]


@pytest.mark.parametrize("seed", range(60))
def test_odd_traces_give_finite_figures_that_add_up(seed):
    rng = np.random.default_rng(seed)
    scale = 10.0 ** rng.integers(-7, 5)
    count, reads = rng.integers(1, 40, 2)
    starts = rng.uniform(0, scale, count)
    ends = starts + rng.uniform(0, scale, count) * (rng.random(count) < 0.8) * rng.random() ** 4
    names = [f"k{name}" for name in rng.integers(0, 5, count)]
    kernels = pl.DataFrame(
        {"start_ns": nanoseconds(starts), "end_ns": nanoseconds(ends), "name": names}
    )
    sensor = str(rng.choice(["power_sample_w", "power_instant_w", "power_average_w", "energy_j"]))
    values = rng.uniform(0, 10.0 ** rng.integers(-2, 7), reads) * (rng.random(reads) < 0.9)
    sensors = readings(sensor, rng.uniform(-scale, 2 * scale, reads), values)
    trace = gpuscope.from_frames(kernels=kernels, sensors=sensors)
    found, total = trace.kernel_energy(), trace.energy_summary()
    for frame in (found, total, trace.iterations()):
        assert all(c.is_finite().all() for c in frame.select(pl.col(pl.Float64)))
    assert found["count"].sum() == count
    assert found.select(pl.col("energy_j").is_between("energy_low_j", "energy_high_j").all()).item()
    if total["kernel_j"][0] is not None:
        assert total["kernel_j"][0] + total["idle_j"][0] == pytest.approx(total["total_j"][0])


@pytest.mark.parametrize("counter_stalls", [False, True])
def test_the_counter_has_the_energy_of_samples_that_were_lost(counter_stalls):
    """A stalled NVML loses samples just as the load rises, so a line across them is far off."""
    times = np.arange(0, 12.001, 0.02)
    watts = np.where(times < 5.5, 120.0, 700.0)
    joules = np.concatenate([[0], np.cumsum(watts[:-1] * 0.02)])
    sampled = (times < 3) | (times > 6)
    counted = (np.arange(len(times)) % 5 == 0) & (
        ~((times > 1) & (times < 7)) | (not counter_stalls)
    )
    rows = [("power_sample_w", *row) for row in zip(times[sampled], watts[sampled], strict=True)]
    rows += [("energy_j", *row) for row in zip(times[counted], joules[counted], strict=True)]
    sensors = pl.DataFrame(rows, ["sensor", "time_ns", "value"], orient="row")
    sensors = sensors.with_columns(time_ns=(pl.col("time_ns") * 1e9).round())
    kernels = {"start_ns": [5_500_000_000], "end_ns": [12 * 10**9], "name": ["gemm"]}
    summary = gpuscope.from_frames(sensors=sensors, kernels=kernels).energy_summary()
    assert summary["total_j"][0] == pytest.approx(joules[-1], rel=0.003)


@pytest.mark.parametrize("sensor", ["power_sample_w", "power_instant_w", "power_average_w"])
@pytest.mark.parametrize(("ratio", "seconds"), [(0.57, 5), (0.5, 1.5), (0.87, 4), (1.4, 10)])
def test_a_counter_that_disagrees_with_any_power_sensor_is_reported(sensor, ratio, seconds):
    times = np.arange(0, seconds, 0.1)
    power = readings(sensor, times, 65 + times % 0.3)
    counter = readings("energy_j", times, 1000 + ratio * 65 * times)
    assert "sensors-disagree" in codes(gpuscope.from_frames(sensors=pl.concat([power, counter])))


@pytest.mark.parametrize("seed", range(12))
def test_sensors_that_only_lag_or_are_seldom_read_agree(seed):
    job = Job(seed)
    work = job.varied([0.5, 2, 8][seed % 3])
    interval = [0.1, 1.0][seed % 2]
    sensors = [
        job.counter(work),
        job.averages(work, "power_average_w", 1.0, interval),
        *([job.averages(work, "power_instant_w", 0.025, interval)] if seed < 6 else []),
    ]
    assert "sensors-disagree" not in codes(gpuscope.from_frames(sensors=pl.concat(sensors)))


@pytest.mark.parametrize("sensor", ["power_sample_w", "power_instant_w"])
@pytest.mark.parametrize("missing", [(10, 10), (0, 0.03), (4.99, 5.12), (4.99, 8.01), (9.2, 10)])
def test_a_counter_read_between_its_ticks_gives_no_spike(sensor, missing):
    """The counter advances every 100 ms, so a reading may hold two ticks' energy."""
    polls = np.append(np.arange(0.04, 9.9, 0.103), 10.001)
    counter = readings("energy_j", polls, 130 * np.floor(polls * 10) / 10)
    times = TIMES[(missing[0] >= TIMES) | (missing[1] <= TIMES)]
    power = readings(sensor, times, 130 + times % 0.06)
    timeline = gpuscope.from_frames(sensors=pl.concat([counter, power])).power_timeline()
    assert 0.75 * 130 < timeline["min_power_w"].min() <= timeline["max_power_w"].max() < 1.25 * 130
