"""`record --continuous` on a GPU. record_continuous.py runs the jobs."""

import polars as pl
import pytest

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_a_thousand_windows_leave_every_loss_as_it_was(continuous_job, mode):
    job = continuous_job(mode)
    assert job.said == continuous_job(f"{mode}_plain").said
    assert job.trace.progress.collect()["step"].max() >= job.said["steps"]


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_kernels_that_outlast_their_window_are_kept(continuous_job, mode):
    trace = continuous_job(mode).trace
    counts = trace.iterations().filter(~pl.col("warmup"))["kernel_count"].tail(1900)
    assert (counts.len(), counts.n_unique(), counts.null_count()) == (1900, 1, 0)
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
