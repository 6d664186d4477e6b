"""`kernel_energy()` against simulated boards, whose true energies are known."""

import numpy as np
import polars as pl
import pytest
from simulated_board import EPOCH_NS, IDLE_W, Job, Work, against_truth, nanoseconds, readings

import gpuscope


def scored(job, work):
    return against_truth(job.trace(work), work.truth())


def codes(trace):
    return set(trace.diagnostics.collect()["code"])


@pytest.mark.parametrize(
    ("phase", "most_error"), [(Job.varied, 0.02), (Job.paced, 0.08), (Job.fixed, None)]
)
def test_intervals_cover_the_truth(phase, most_error):
    jobs = [Job(seed) for seed in range(10)]
    found = pl.concat(scored(job, phase(job, 10)) for job in jobs)
    assert found["covers"].mean() >= 0.9
    if most_error is None:
        assert not found["resolved"].any()
    else:
        assert found["error"].mean() <= most_error
        assert found["margin"].median() <= 0.15


def test_the_parts_add_up_to_what_the_counter_measured():
    job = Job(1)
    work = job.varied(6)
    trace = job.trace(work)
    total = trace.energy_summary().row(0, named=True)
    span = (np.array([total["start_ns"], total["end_ns"]]) - EPOCH_NS) / 1e9
    assert total["total_j"] == pytest.approx(np.diff(work.joules_until(span))[0], rel=0.003)
    assert total["kernel_j"] + total["idle_j"] == pytest.approx(total["total_j"])
    assert total["kernel_j"] == pytest.approx(trace.kernel_energy()["energy_j"].sum())
    assert total["above_idle_j"] == pytest.approx(work.watts @ (work.end - work.start), rel=0.01)
    assert total["idle_power_w"] == pytest.approx(IDLE_W, abs=1)
    assert total["total_kwh"] == pytest.approx(total["total_j"] / 3.6e6)
    assert total["edp_js"] == pytest.approx(total["total_j"] * np.diff(span)[0])
    assert total["device"] is None
    assert 1190 <= total["sensor_rate_hz"] <= 1260
    assert codes(trace) == set()


def test_a_steady_loop_is_one_tight_group():
    job = Job(2)
    work = job.fixed()
    found = scored(job, work)
    assert found["group"].to_list() == [1] * 6
    low, high = found.select("group_energy_low_j", "group_energy_high_j").row(0)
    assert low < sum(work.truth().values()) < high < 1.15 * low


def test_kernels_that_always_come_together_are_a_group():
    job = Job(3, names=4)
    order = job.varied(10).name
    job.watts, job.seconds = np.append(job.watts, 300), np.append(job.seconds, 6e-6)
    work = job.run(np.insert(order, np.flatnonzero(order == 0) + 1, 4))
    found = {row["name"]: row for row in scored(job, work).iter_rows(named=True)}
    assert found["k0"]["group"] == found["k4"]["group"] == 1
    assert not found["k4"]["resolved"]
    assert found["k4"]["covers"]
    assert found["k1"]["group"] is None
    truth = work.truth()
    assert found["k4"]["group_energy_j"] == pytest.approx(truth["k0"] + truth["k4"], rel=0.03)


@pytest.mark.parametrize(
    "sensor",
    [
        lambda job, work: job.samples(work, lag=0.06, delay=0.02),
        lambda job, work: job.averages(work, "power_instant_w", 0.025),
        lambda job, work: job.averages(work, "power_average_w", 1.0),
        lambda job, work: job.averages(work, "power_average_w", 0.1),
        lambda job, work: job.counter(work),
    ],
)
def test_any_one_sensor_will_do(sensor):
    job = Job(4)
    work = job.varied(25)
    trace = gpuscope.from_frames(kernels=work.frame(), sensors=sensor(job, work))
    found = against_truth(trace, work.truth())
    assert found["error"].mean() < 0.04
    assert found["covers"].all()


def test_overlapping_kernels_share_the_idle_power():
    job = Job(5)
    found = scored(job, job.varied(7) + job.varied(7, start=4))
    assert found["error"].max() < 0.04


def test_thousands_of_names_get_honest_intervals():
    job = Job(6, names=3000)
    work = job.varied(6)
    found = scored(job, work)
    assert found.height == len(work.truth())
    assert found["covers"].mean() > 0.9
    assert not found["resolved"].any()
    assert found["energy_j"].sum() == pytest.approx(sum(work.truth().values()), rel=0.01)


def test_a_run_longer_than_the_excerpts_counts_all_its_work():
    job = Job(7)
    job.seconds *= 10
    work = job.varied(200)
    found = scored(job, work)
    assert found["count"].sum() == len(work.name)
    assert found["error"].max() < 0.03


def test_ranges_price_one_name_by_its_size():
    job = Job(8, names=4)
    job.seconds[:2], job.watts[:2] = (20e-6, 900e-6), (60, 580)
    work = job.varied(8)
    tail = job.run(np.zeros(5000, int), start=work.end[-1] + 0.1)
    work += tail
    kernels = work.frame().with_columns(pl.col("name").replace("k1", "k0"))
    edges = nanoseconds([tail.start[0] - 0.01, tail.end[-1]])
    ranges = pl.DataFrame({"start_ns": edges[:1], "end_ns": edges[1:], "name": "small"})
    trace = gpuscope.from_frames(kernels=kernels, ranges=ranges, sensors=job.samples(work))
    small = trace.range_summary().row(0, named=True)
    assert small["energy_low_j"] < tail.truth()["k0"] < small["energy_high_j"]
    assert small["energy_j"] == pytest.approx(tail.truth()["k0"], rel=0.05)


def test_copies_are_not_charged_to_kernels():
    job = Job(9)
    work = job.varied(8)
    starts = 1 + np.cumsum(job.rng.uniform(0.25, 0.6, 15))
    moves = Work(starts, starts + 0.2, np.full(15, 6), np.full(15, 70.0))
    copies = moves.frame(kind=pl.lit("h2d"), size_bytes=1 << 30).drop("name")
    sensors = job.samples(work + moves)
    trace = gpuscope.from_frames(kernels=work.frame(), copies=copies, sensors=sensors)
    assert against_truth(trace, work.truth())["error"].max() < 0.04
    times = np.concatenate([np.linspace(start, start + 0.2, 20_000) for start in starts])
    alone = (times > work.end[np.searchsorted(work.start, times) - 1]).mean()
    truth_j = 15 * 0.2 * (70 + IDLE_W * alone)
    assert trace.energy_summary()["copy_j"][0] == pytest.approx(truth_j, rel=0.15)


def test_a_change_of_clock_is_allowed_for():
    job = Job(10)
    fast = job.varied(6)
    job.watts, job.seconds = job.watts * 0.7**2, job.seconds / 0.7
    work = fast + job.varied(6, start=fast.end[-1])
    clock = readings("sm_clock_mhz", [0, fast.end[-1]], [2000, 1400])
    trace = gpuscope.from_frames(
        kernels=work.frame(), sensors=pl.concat([job.samples(work), clock])
    )
    assert against_truth(trace, work.truth())["error"].max() < 0.04
    assert trace.energy_summary()["residual_w"][0] < 12


def test_each_gpu_is_fitted_to_its_own_sensors():
    jobs = [Job(11), Job(12)]
    works = [job.varied(6) for job in jobs]
    kernels = pl.concat(work.frame(device=at) for at, work in enumerate(works))
    sensors = pl.concat(jobs[at].samples(works[at]).with_columns(device=at) for at in (0, 1))
    trace = gpuscope.from_frames(kernels=kernels, sensors=sensors)
    truths = [work.truth() for work in works]
    both = {name: truths[0][name] + truths[1][name] for name in truths[0]}
    assert against_truth(trace, both)["error"].max() < 0.03
    assert against_truth(trace.select(device=1), truths[1])["error"].max() < 0.05


def test_processes_on_one_gpu_do_not_count_its_energy_twice():
    job = Job(13)
    work = job.varied(8)
    kernels = work.frame(device=0).with_columns(rank=pl.Series(work.name % 2))
    samples = job.samples(work)
    trace = gpuscope.from_frames(
        kernels=kernels,
        sensors=pl.concat(samples.with_columns(device=0, rank=rank) for rank in (0, 1)),
        devices=pl.DataFrame({"rank": [0, 1], "device": 0, "uuid": "GPU-1"}),
    )
    assert against_truth(trace, work.truth())["error"].max() < 0.04
    board = gpuscope.from_frames(sensors=samples).energy_summary()["total_j"][0]
    assert trace.energy_summary()["total_j"].sum() == pytest.approx(board, rel=0.002)
    assert codes(trace) == {"shared-gpu"}


def test_an_unrecorded_process_is_reported():
    job = Job(14)
    work = job.varied(8)
    starts = np.arange(2.0, 9.0, 1.3)
    other = Work(starts, starts + 0.5, np.zeros(6, int), np.full(6, 250.0))
    trace = gpuscope.from_frames(kernels=work.frame(), sensors=job.samples(work + other))
    assert "foreign-load" in codes(trace)


def test_a_log_that_outlasts_the_trace_is_not_called_idle():
    job = Job(15)
    work = job.fixed(10)
    kernels = work.frame().filter(pl.col("start_ns").is_between(*nanoseconds([5, 5.4])))
    trace = gpuscope.from_frames(kernels=kernels, sensors=job.averages(work, "power_average_w", 1))
    total = trace.energy_summary().row(0, named=True)
    assert total["total_j"] == pytest.approx(
        np.diff(work.joules_until(np.array([5, 5.4])))[0], rel=0.02
    )
    assert total["idle_j"] < 0.02 * total["total_j"]
    assert codes(trace) == {"power-outlasts-trace"}


def test_a_tiny_grid_is_expected_to_draw_little():
    job = Job(16, names=3)
    job.watts[0], job.seconds[:] = 3, 110e-6
    work = job.fixed(4)
    blocks = pl.when(pl.col("name") == "k0").then(1).otherwise(4096)
    kernels = work.frame(grid_x=blocks, block_x=256)
    trace = gpuscope.from_frames(kernels=kernels, sensors=job.samples(work))
    tiny = against_truth(trace, work.truth()).filter(name="k0").row(0, named=True)
    assert tiny["error"] < 0.4
    assert not tiny["resolved"]
