"""`record --continuous` on a GPU. record_continuous.py runs the jobs."""

import polars as pl
import pytest

pytestmark = pytest.mark.gpu


# On a busy GPU, ranks may wait for each other so long that they put their restarts off.
@pytest.mark.parametrize(
    ("mode", "restarts"),
    [("eager", 900), ("graph", 0), ("late_graph", 30), ("threads", 0), ("ranks", 10)],
)
def test_windows_and_restarts_of_cupti_leave_every_loss_as_it_was(continuous_job, mode, restarts):
    job = continuous_job(mode)
    assert job.said["digest"] == continuous_job(f"{mode}_plain").said["digest"]
    assert job.trace.progress.collect()["step"].max() >= job.said["steps"]
    counted = job.trace.kernels.collect()["correlation"].max() >> 32
    assert counted >= restarts if restarts else counted == 0


@pytest.mark.parametrize(
    ("mode", "steps"), [("eager", 1900), ("graph", 1900), ("late_graph", 80), ("ranks", 500)]
)
def test_kernels_that_outlast_their_window_are_kept(continuous_job, mode, steps):
    trace = continuous_job(mode).trace
    counts = trace.iterations().filter(~pl.col("warmup"))["kernel_count"].tail(steps)
    assert (counts.len(), counts.n_unique(), counts.null_count()) == (steps, 1, 0)
    launches = trace.kernels.join(trace.api_calls, on="correlation", how="anti")
    assert launches.collect().is_empty()
    lost = pl.col("code").is_in(["untimed-launches", "untimed-work", "cupti-dropped", "queue-full"])
    assert trace.diagnostics.filter(lost).collect().is_empty()


def test_a_capture_begins_within_two_seconds(continuous_job):
    job = continuous_job("capture")
    starts_ns = job.trace.coverage.collect()["start_ns"]
    delays_ns = [starts_ns.filter(starts_ns > ns).min() - ns for ns in job.said["asked_ns"]]
    assert len(delays_ns) == 3
    assert max(delays_ns) < 2e9


@pytest.mark.filterwarnings("ignore::gpuscope.DamagedTraceWarning")
def test_windows_by_the_clock_keep_every_launch_of_a_storm(continuous_job):
    trace = continuous_job("storm").trace
    calls = trace.api_calls.filter(name="cudaLaunchKernel").select("correlation")
    assert trace.coverage.collect().height >= 10
    # A launch may straddle each edge of a window.
    missing = calls.join(trace.kernels, on="correlation", how="anti").collect()
    assert missing.height <= 2 * trace.coverage.collect().height < calls.collect().height / 100


def test_windows_do_not_deadlock_with_a_thread_that_loads_modules(continuous_job):
    job = continuous_job("loading")
    assert min(job.said["loads"], job.trace.coverage.collect().height) >= 200
