"""Which line is charged for a gap, and what is said of it."""

import polars as pl
import pytest
from host.stalled_job import AUTOGRAD, LOADER, MAIN, MS, SAVE, TORCH, US, Job, faulty

import gpuscope
from gpuscope.cli import main

KINDS = {10: "data_loader", 40: "compute", 50: "gc", 60: "io"}


@pytest.fixture(params=["samples", "profiler"])
def traced(request, tmp_path):
    return (
        Job.sampled if request.param == "samples" else lambda it: it.profiled(tmp_path / "t.json")
    )


def test_each_line_gets_the_idle_time_that_it_caused(traced):
    job = Job().loop(60, faulty)
    trace = traced(job)
    stalls = trace.host_stalls()
    assert dict(stalls.head(4)["line", "kind"].rows()) == KINDS
    for line, idle_ns in stalls.head(4)["line", "idle_ns"].rows():
        assert idle_ns == pytest.approx(job.idle[line], rel=0.03)
    assert stalls.slice(4)["idle_ns"].sum() < 0.002 * stalls["idle_ns"].sum()
    assert stalls["idle_ns"].sum() <= trace.gpu_time()["idle_ns"].item()
    assert stalls.filter(line=10)["inside"][0].endswith("dataloader.py:701 (__next__)")
    assert stalls.filter(line=50)["count", "step_count"].row(0) == (6, 6)


def test_slow_steps_have_their_cause_and_their_period(traced):
    slow = traced(Job().loop(60, faulty)).slow_steps()
    expected = [(n, 50, "gc", 10) for n in range(5, 60, 10)]
    expected += [(n, 60, "io", 20) for n in range(12, 60, 20)]
    assert slow["iteration", "line", "kind", "every"].rows() == sorted(expected)


def test_each_cause_has_a_finding_with_its_own_fix(traced):
    found = traced(Job().loop(60, faulty)).findings().filter(rule="waiting-on-host")
    by_line = {int(row["subject"].split(":")[1].split()[0]): row for row in found.to_dicts()}
    assert by_line.keys() == KINDS.keys()
    assert "num_workers" in by_line[10]["fix"]
    assert "gc.freeze()" in by_line[50]["fix"]
    assert "every 20 steps" in by_line[60]["message"]


def test_a_healthy_job_and_a_single_pause_get_no_finding(traced):
    def healthy(job, step):
        job.launch(30 * MS)
        job.do(20, 25 * MS)
        job.wait(30)
        job.do(60, 300 * MS * (step == 20) + 20 * US, inside=[SAVE])

    trace = traced(Job().loop(40, healthy))
    assert trace.findings().filter(topic="time").is_empty()
    assert trace.slow_steps()["iteration", "line", "every"].rows() == [(20, 60, None)]


def test_a_wait_is_charged_for_the_launches_that_it_exposes(traced):
    def waits(job, step):
        job.launch(10 * MS)
        job.wait(30)
        for _ in range(20):
            job.do(70, 200 * US)
            job.launch(10 * US)

    trace = traced(Job().loop(20, waits))
    top = trace.host_stalls().row(0, named=True)
    assert (top["line"], top["kind"]) == (30, "gpu_wait")
    assert top["idle_ns"] == pytest.approx(trace.gpu_time()["idle_ns"].item(), rel=0.01)
    assert trace.findings().filter(rule="needless-syncs")["subject"].item().endswith(":30 (train)")


def test_pauses_shorter_than_the_period_are_not_blamed_on_their_neighbours():
    def brief(job, step):
        job.launch(3 * MS)
        job.do(20, 2 * MS + step * 7919 % 500 * US)
        job.wait(30)
        job.do(40, MS, "sleep")

    job = Job().loop(300, brief)
    top = job.sampled().host_stalls().row(0, named=True)
    assert (top["line"], top["kind"]) == (40, "sleep")
    assert top["idle_ns"] == pytest.approx(job.idle[40], rel=0.05)


def test_a_launch_by_autograd_is_charged_to_the_thread_that_it_works_for():
    def backward(job, step):
        job.launch(MS)
        job.do(40, 20 * MS)
        job.launch(MS, AUTOGRAD)

    assert Job().loop(10, backward).sampled().host_stalls()["line"].to_list() == [40]


def test_a_gap_with_no_sample_is_unknown():
    job = Job().loop(20, faulty)
    job.spans = [span for span in job.spans if span[3][0][1] != 50]
    unknown = job.sampled().host_stalls().filter(kind="unknown").row(0, named=True)
    assert unknown["file"] is None
    assert unknown["idle_ns"] == pytest.approx(job.idle[50], rel=0.02)


def test_the_commands_show_the_lines(tmp_path, capsys):
    path, folded, page = (str(tmp_path / name) for name in ("t.bin", "t.folded", "t.html"))
    trace = Job().loop(60, faulty).sampled()
    trace.save(path)
    assert main(["report", path]) == 0
    assert "waited longest for train.py:" in " ".join(capsys.readouterr().out.split())
    assert main(["report", path, "--all"]) == 0
    report = capsys.readouterr().out
    assert "Lines that stall the GPU" in report
    assert "Steps far slower than the median" in report
    assert main(["kernels", path, "--section", "stalls"]) == 0
    assert "train.py:50 (train)" in capsys.readouterr().out
    assert main(["export", path, "-o", folded, "--weight", "idle"]) == 0
    weights = dict(line.rsplit(" ", 1) for line in (tmp_path / "t.folded").read_text().splitlines())
    assert "/src/train.py:50 (train);[gc]" in weights
    assert sum(map(int, weights.values())) == trace.host_stalls()["idle_ns"].sum()
    assert main(["report", path, "--html", page]) == 0
    assert "<title>[gc]: 1.2" in (tmp_path / "t.html").read_text()


@pytest.mark.parametrize("source", ["sampled", "profiled"])
def test_the_step_without_one_line_is_that_of_the_job_without_it(source, tmp_path):
    def step(job, number):
        job.do(10, 17 * MS + number * 100_000, "io", [LOADER])
        job.launch(12 * MS)
        job.do(20, 9 * MS)

    job = Job().loop(40, step)
    trace = job.sampled() if source == "sampled" else job.profiled(tmp_path / "trace.json")
    loader = trace.findings().filter(pl.col("message").str.contains("data loader"))
    assert loader["fixed_step_ns"].item() == pytest.approx(12 * MS, rel=0.05)


def on_host(trace):
    return trace.findings().filter(rule="waiting-on-host")


def test_one_long_pause_is_no_part_of_what_the_repeated_ones_would_save():
    def body(job, step):
        job.launch(10 * MS)
        job.do(40, 20 * MS)
        job.do(60, 1000 * MS * (step == 20), inside=[SAVE])

    trace = Job().loop(40, body).sampled()
    assert on_host(trace)["subject"].to_list() == ["/src/train.py:40 (train)"]
    tables = {name: trace.table(name) for name in ("kernels", "api_calls", "ranges")}
    [row] = on_host(gpuscope.from_frames(**tables)).to_dicts()
    assert row["step_ns"] - row["fixed_step_ns"] == pytest.approx(10 * MS, rel=0.3)


def test_a_line_with_two_causes_is_not_saved_twice():
    def body(job, step):
        job.launch(10 * MS)
        job.wait(30)
        job.do(40, 10 * MS, "sleep")
        job.do(40, 30 * MS, "gc")

    found = on_host(Job().loop(40, body).sampled())
    saved_ns = (found["step_ns"] - found["fixed_step_ns"]).to_list()
    assert saved_ns == pytest.approx([30 * MS, 10 * MS], rel=0.1)


@pytest.mark.parametrize(
    ("pauses_ms", "fires"), [([50] * 6, True), ([50] * 2, False), ([900, 50, 50, 50], False)]
)
def test_a_job_with_no_steps_needs_pauses_that_repeat(pauses_ms, fires):
    job = Job()
    for pause_ms in [*pauses_ms, 0]:
        job.launch(10 * MS)
        job.wait(30)
        job.do(40, pause_ms * MS, "sleep")
    job.kernels = [(*it[:2], f"kernel_{it[3]}", it[3]) for it in job.kernels]
    job.steps = [(0, 1, "start", 1)]
    trace = job.sampled()
    assert trace.step_summary().is_empty()
    assert on_host(trace)["subject"].to_list() == ["/src/train.py:40 (train)"] * fires


def test_pauses_on_many_lines_get_no_advice_on_loading_data():
    def body(job, step):
        job.launch(100 * MS)
        job.do(100 + step % 20, 120 * MS)

    [row] = on_host(Job().loop(40, body).sampled()).to_dicts()
    assert row["subject"] == "work on the host"
    assert row["fix"].startswith("No one line stands out")


def test_loading_a_model_is_no_stall():
    job = Job()
    for _ in range(20):
        job.launch(MS)
        job.wait(30)
        job.do(40, 10 * MS)
    trace = job.sampled()
    tables = {name: trace.table(name) for name in ("api_calls", "host_samples", "stacks")}
    copies = trace.kernels.with_columns(kind=pl.lit("h2d"), size_bytes=1 << 20, pageable=True)
    metadata = {"key": ["allocator_settings"], "value": [""], "layer": ["pytorch"]}
    found = gpuscope.from_frames(**tables, copies=copies, metadata=metadata).findings()
    assert found["rule"].to_list() == ["pageable-copies"]
    assert "pin_memory=True" in found["fix"][0]


@pytest.mark.parametrize(
    ("function", "kind"),
    [("run", "compute"), ("compile_fx_inner", "compile"), ("record_function", "compile")],
)
def test_replaying_a_compiled_graph_is_not_compiling(function, kind):
    def body(job, step):
        job.launch(10 * MS)
        job.do(40, 20 * MS, inside=[(f"{TORCH}/_inductor/compile_fx.py", 1875, function)])

    assert Job().loop(20, body).sampled().host_stalls()["kind"][0] == kind


def test_a_pause_before_a_new_threads_first_launch_is_the_main_threads():
    def threaded(job, step):
        job.do(40, 20 * MS)
        job.launch(MS, thread=100 + step)

    stalls = Job().loop(10, threaded).sampled().host_stalls()
    assert stalls["line", "kind"].rows() == [(40, "compute")]


@pytest.mark.parametrize("call", ["cudaMalloc", "hipMalloc"])
def test_a_profilers_calls_give_the_kind(call, tmp_path):
    def allocates(job, step):
        job.launch(MS)
        job.calls.append((job.now, job.now + 20 * MS, call, MAIN, len(job.calls) + 1))
        job.do(40, 20 * MS)

    stalls = Job().loop(10, allocates).profiled(tmp_path / "t.json").host_stalls()
    assert stalls["line", "kind"].row(0) == (40, "allocator")
