"""`iterations()`, from kernels and from power alone."""

import numpy as np
import polars as pl
import pytest
from simulated_board import EPOCH_NS, Job

import gpuscope

FORWARD, BACKWARD = [0] + [1, 2, 1, 3] * 12, [4] + [5, 1, 6, 1, 2] * 12
OPTIMIZER = [7] * 20


def training(job, steps, pause_s=0.004, start_up=(8,) * 30):
    """The work of some steps, and when each began."""
    firsts = len(start_up) + np.cumsum([0, *map(len, steps[:-1])])
    order = np.concatenate([start_up, *steps]).astype(int)
    pauses = np.zeros(len(order))
    pauses[firsts] = pause_s * job.rng.uniform(0.7, 1.3, len(firsts))
    work = job.run(order, pauses)
    return work, work.start[firsts]


def starts(trace):
    return (trace.iterations()["start_ns"].to_numpy() - EPOCH_NS) / 1e9


@pytest.mark.parametrize(
    "step",
    [
        FORWARD + BACKWARD + OPTIMIZER,
        (FORWARD + BACKWARD) * 3 + OPTIMIZER * 4,  # accumulated gradients
        [0, 1, 0, 0, 1, 1, 2, 0, 2],  # no kernel runs just once
    ],
)
@pytest.mark.parametrize("pause_s", [0.004, 0])
def test_finds_each_step(step, pause_s):
    work, truth = training(Job(0, names=10), [step] * 40, pause_s)
    trace = gpuscope.from_frames(kernels=work.frame())
    assert starts(trace) == pytest.approx(truth)
    assert trace.iterations()["kernel_count"].to_list() == [len(step)] * 40


def test_logging_and_changing_kernels_do_not_hide_the_step():
    job = Job(1, names=14)
    steps = [
        [*FORWARD, *[job.rng.integers(10, 14)] * 9, *BACKWARD, *OPTIMIZER, *[9] * (at % 10 == 0)]
        for at in range(60)
    ]
    work, truth = training(job, steps)
    found = starts(gpuscope.from_frames(kernels=work.frame()))
    assert np.diff(found).mean() == pytest.approx(np.diff(truth).mean(), rel=0.01)


@pytest.mark.parametrize("steps", [8, 40, 7001])
def test_a_step_of_equal_phases_is_whole_though_its_names_change(steps):
    """Only a collective keeps its name. The longest run is sampled from its middle."""
    phases, width, builds = 3, 20, 30
    job = Job(3, names=1 + phases * width * builds)
    job.seconds[1:] = np.repeat(np.exp(job.rng.uniform(-12, -8, phases * width)), builds)
    first = 1 + builds * np.arange(phases * width).reshape(phases, width)
    step = [np.pad(first + build, ((0, 0), (0, 1))).ravel() for build in range(builds)]
    chosen = job.rng.integers(builds, size=steps)
    work, truth = training(job, [step[at] for at in chosen], start_up=())
    assert starts(gpuscope.from_frames(kernels=work.frame())) == pytest.approx(truth)


def test_layers_that_share_their_kernels_are_not_iterations():
    job = Job(4, names=8)
    job.seconds[:] = np.array([300, 20, 40, 5, 900, 60, 100, 8]) * 1e-6
    work, truth = training(job, [range(8)] * 30, start_up=())
    work.name %= 2
    assert starts(gpuscope.from_frames(kernels=work.frame())) == pytest.approx(truth)


def test_an_iteration_has_its_time_energy_and_peak_memory():
    job = Job(2, names=10)
    work, truth = training(job, [(FORWARD + BACKWARD) * 20 + OPTIMIZER * 30] * 12)
    times = (EPOCH_NS + (np.repeat(truth, 2) + [0.01, 0.02] * 12) * 1e9).astype(np.int64)
    sensors = pl.concat([job.samples(work), job.counter(work)])
    sizes = np.repeat(np.arange(1, 13) * 512, 2)
    events = {
        "time_ns": times,
        "action": ["alloc", "free"] * 12,
        "address": 64,
        "size_bytes": sizes,
    }
    trace = gpuscope.from_frames(
        kernels=work.frame(), sensors=sensors, memory_events=pl.DataFrame(events)
    )
    found = trace.iterations()
    assert starts(trace) == pytest.approx(truth)
    true_j = np.diff(work.joules_until(truth))
    assert found["energy_j"][:-1].sum() == pytest.approx(true_j.sum(), rel=0.01)
    assert found["energy_j"][:-1].to_numpy() == pytest.approx(true_j, rel=0.04)
    assert found["gpu_ns"].sum() / 1e9 == pytest.approx((work.end - work.start)[30:].sum())
    assert found["peak_allocated_bytes"].to_list() == sizes[::2].tolist()


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("layers", [3, 12, 60])
def test_finds_the_period_in_power_alone(seed, layers):
    job = Job(seed, names=10)
    job.seconds[:] = 150e-6
    step = FORWARD * layers + BACKWARD * layers + OPTIMIZER * layers
    work, truth = training(job, [step] * (600 // layers), pause_s=0.003 * layers)
    found = gpuscope.from_frames(sensors=job.samples(work)).iterations()
    assert found["duration_ns"].median() / 1e9 == pytest.approx(np.diff(truth).mean(), rel=0.02)
    assert found["kernel_count"].is_null().all()


@pytest.mark.parametrize("seed", range(8))
def test_says_when_a_job_is_aperiodic(seed):
    job = Job(seed)
    work = job.varied(10)
    for tables in ({"kernels": work.frame()}, {"sensors": job.samples(work)}):
        trace = gpuscope.from_frames(**tables)
        assert trace.iterations().is_empty()
        assert "aperiodic" in trace.known_diagnostics()["code"]
