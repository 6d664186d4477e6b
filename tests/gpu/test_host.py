"""On a real GPU, each planted stall is charged to its line, and sampling does the job no harm."""

import re
from pathlib import Path

import polars as pl
import pytest

import gpuscope

pytestmark = pytest.mark.gpu

JOBS = Path(__file__).parent / "jobs"
KINDS = ["data_loader", "gc", "gil", "io", "sleep"]
KINDS += ["gpu_wait", "allocator", "compile", "cores", "compute"]


def marked(name):
    lines = enumerate((JOBS / name).read_text().splitlines(), 1)
    return {found[1]: n for n, line in lines if (found := re.search(r"  (?:#|//) (\w+)$", line))}


@pytest.fixture(scope="module")
def phase(host_job):
    """A phase's trace, and the true idle time of each stall in the steps after warm-up."""
    job = host_job("planted")

    def select(name):
        said = job.said[name]
        trace = job.trace.select(start_ns=said["start_ns"], end_ns=said["end_ns"])
        warmup = trace.iterations()["warmup"].sum()
        return trace, {kind: sum(times[warmup:]) for kind, times in said["idle_ns"].items()}

    return select


@pytest.mark.parametrize("together", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_a_stall_has_its_line_its_kind_and_its_time(phase, kind, together):
    trace, idle_ns = phase("together" if together else kind)
    stalls, lines = trace.host_stalls(), marked("host_planted.py")
    own = stalls.filter(line=lines[kind])
    assert own["kind"][0] == kind
    assert (stalls.filter(kind=kind) if together else stalls)["line"][0] == lines[kind]
    assert own["idle_ns"].sum() == pytest.approx(idle_ns[kind], rel=0.15)
    assert stalls.filter(line=lines["hidden"])["idle_ns"].sum() < 0.02 * stalls["idle_ns"].sum()


@pytest.mark.parametrize("kind", ["data_loader", "gc", "gil", "io", "sleep", "compile"])
def test_a_finding_predicts_the_step_without_its_stall(phase, kind):
    top = phase(kind)[0].findings().filter(topic="time").row(0, named=True)
    assert f":{marked('host_planted.py')[kind]} " in top["subject"]
    healthy_ns = phase("healthy")[0].step_summary()["mean_ns"].item()
    assert top["fixed_step_ns"] == pytest.approx(healthy_ns, rel=0.1)


def test_a_healthy_loop_has_no_finding_on_the_host(phase):
    assert "waiting-on-host" not in phase("healthy")[0].findings()["rule"]


def test_checkpoints_are_slow_steps_that_recur(phase):
    slow = phase("checkpoints")[0].slow_steps().filter(kind="io")
    assert slow["line", "every"].rows() == [(marked("host_planted.py")["io"], 10)] * 4


@pytest.mark.parametrize("build", ["debug", "optimised"])
def test_a_native_stall_has_its_function_and_its_line(host_job, build):
    stalls, lines = host_job(build).trace.host_stalls(), marked("host_native.cu")
    for kind, function in {"sleep": "wait_for_input", "compute": "prepare"}.items():
        top = stalls.filter(kind=kind).row(0, named=True)
        assert top["function"].startswith(function)
        assert top["line"] == (lines[kind] if build == "debug" else None)


def test_a_soak_ends_with_the_same_losses(host_job):
    recorded, plain = host_job("soak"), host_job("soak_plain")
    steps = min(len(job.said["losses"]) for job in (recorded, plain))
    assert steps > 100
    assert recorded.said["losses"][:steps] == plain.said["losses"][:steps]
    assert "gpuscope: internal" not in recorded.stderr
    assert recorded.trace.host_samples.select(pl.n_unique("thread")).collect().item() > 1


def test_samples_take_little_room(host_job, tmp_path):
    trace = host_job("size").trace
    start_ns, end_ns = trace.iterations().select(pl.min("start_ns"), pl.max("end_ns")).row(0)
    samples = trace.select(start_ns=start_ns, end_ns=end_ns).host_samples
    gpuscope.from_frames(host_samples=samples).save(tmp_path / "samples.bin")
    assert (tmp_path / "samples.bin").stat().st_size < 2000 * (end_ns - start_ns) / 1e9
