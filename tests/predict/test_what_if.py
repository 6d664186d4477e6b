"""Predicted steps, against making the change in a simulator."""

import random
from functools import partial

import polars as pl
import pytest
from simulated_steps import MS, US, all_reduce, run

import gpuscope
from gpuscope.reports import findings


def training(number, gpu, *, syncs=False, graph=False, kernel_ns=20 * US, pause_ns=0):
    gpu.host(pause_ns)
    if graph:
        gpu.graph([kernel_ns] * 100)
        gpu.host(10 * US)
        return
    for at in range(100):
        gpu.host(30 * US)
        gpu.launch(kernel_ns, thread=1 + (at > 40))
        if syncs and at % 10 == 9:
            gpu.sync()


def share_left(trace, *edits):
    return trace._handle.frame("what_if", [list(edits)])["share"].item()


@pytest.mark.parametrize(
    ("fixes", "faulty", "mended"),
    [
        (["launch-bound"], {}, {"graph": True}),
        (["needless-syncs"], {"syncs": True, "kernel_ns": 40 * US}, {"kernel_ns": 40 * US}),
        # The host is then what the GPU waits for.
        (["needless-syncs"], {"syncs": True}, {}),
        (["needless-syncs", "launch-bound"], {"syncs": True}, {"graph": True}),
        # Here the GPU is, and so there is nothing to gain.
        (["needless-syncs"], {"kernel_ns": 90 * US}, {"kernel_ns": 90 * US}),
    ],
)
def test_a_fix_against_making_it(fixes, faulty, mended):
    trace, step_ns = run(partial(training, **faulty))
    _, true_ns = run(partial(training, **mended))
    row = trace.what_if(fixes).row(0, named=True)
    assert row["replayed"]
    assert row["step_ns"] == pytest.approx(step_ns, rel=0.02)
    assert row["fixed_step_ns"] == pytest.approx(true_ns, rel=0.02)
    assert row["fixed_low_ns"] <= row["fixed_step_ns"] <= row["fixed_high_ns"] <= row["step_ns"]


@pytest.mark.parametrize("seed", range(12))
def test_random_programs_with_a_faster_kernel(seed):
    def program(number, gpu, factor):
        draw = random.Random(seed)
        gpu.launch(US)
        for _ in range(40):
            gpu.host(draw.choice([5, 20, 200]) * US)
            name, ns = draw.choice("ab"), draw.choice([10, 100, 400]) * US
            ns = int(ns * factor) if name == "a" else ns
            match draw.choices(["launch", "fork", "sync"], [12, 2, seed % 3])[0]:
                case "launch":
                    gpu.launch(ns, name)
                case "fork":
                    gpu.stream_waits(8, 7)
                    gpu.launch(ns, name, stream=8)
                case "sync":
                    gpu.sync("cudaDeviceSynchronize")
        gpu.launch(US)
        gpu.sync("cudaDeviceSynchronize")

    (trace, step_ns), (_, true_ns) = (run(partial(program, factor=it), 8) for it in (1, 0.25))
    assert share_left(trace) == 1
    assert share_left(trace, ("work", "a", None, 0.75)) == pytest.approx(
        true_ns / step_ns, abs=0.03
    )


def test_a_kernel_off_the_critical_path_saves_nothing():
    def program(number, gpu):
        gpu.launch(2 * MS, "beside", stream=8)
        gpu.launch(5 * MS, "main")
        gpu.sync()

    trace, _ = run(program)
    assert share_left(trace, ("work", "beside", None, 0.9)) == 1
    assert share_left(trace, ("work", "main", None, 0.9)) == pytest.approx(0.4, abs=0.01)
    path = trace.critical_path()
    assert path["name"].drop_nulls().to_list() == ["main"]
    assert path["end_ns"][:-1].to_list() == path["start_ns"][1:].to_list()
    assert path["end_ns"][-1] - path["start_ns"][0] == trace.step_summary()["median_ns"].item()


def test_the_time_of_waiting_for_a_full_queue_is_not_the_hosts():
    trace, step_ns = run(partial(training, kernel_ns=200 * US), 600)
    _, true_ns = run(partial(training, kernel_ns=50 * US))
    assert share_left(trace, ("work", "", None, 0.75)) == pytest.approx(true_ns / step_ns, abs=0.01)


def test_a_rare_stall_is_in_the_sample_of_a_long_run():
    def program(number, gpu, stalls):
        training(number, gpu, pause_ns=400 * MS * (stalls and number % 300 == 150))
        gpu.sync()

    trace, step_ns = run(partial(program, stalls=True), 1200)
    _, true_ns = run(partial(program, stalls=False))
    assert share_left(trace, ("pause", "", None, 1)) == pytest.approx(true_ns / step_ns, abs=0.02)


@pytest.mark.parametrize("late_ns", [9 * MS, 60 * MS])
@pytest.mark.parametrize(("ranks", "skew_ns"), [(2, 0), (4, 3 * 10**9), (12, 0)])
def test_a_straggler_is_mended_until_the_next_slowest(ranks, skew_ns, late_ns):
    def program(number, *gpus, late_ns):
        gpus[-1].host(late_ns)
        gpus[0].host(2 * MS)
        for gpu in gpus:
            gpu.launch(10 * MS)
        all_reduce(gpus)
        for gpu in gpus:
            gpu.sync()

    trace, _ = run(partial(program, late_ns=late_ns), ranks=ranks, skew_ns=skew_ns)
    _, true_ns = run(partial(program, late_ns=0), ranks=ranks)
    assert trace.what_if(["late-rank"])["fixed_step_ns"].item() == pytest.approx(true_ns, rel=0.02)


def test_findings_and_the_report_take_their_steps_from_the_replay():
    trace, _ = run(partial(training, syncs=True, pause_ns=600 * US, kernel_ns=10 * US))
    found = trace.findings().drop_nulls("fixed_step_ns")
    assert found.height > 1
    for row in found.iter_rows(named=True):
        assert trace.what_if([row])["fixed_step_ns"].item() == pytest.approx(
            row["fixed_step_ns"], abs=2
        )
    together = trace.what_if(found)
    assert together.equals(trace.what_if(found["rule"]))
    assert together.equals(trace.what_if(found.rows()))
    _, true_ns = run(partial(training, graph=True, kernel_ns=10 * US))
    every = trace.what_if([*found["rule"], "needless-syncs"])
    assert every["fixed_step_ns"].item() == pytest.approx(true_ns, rel=0.02)
    assert "together: step" in findings.ranked(trace).notes[0]
    nothing = trace.what_if([]).row(0, named=True)
    assert nothing["fixed_low_ns"] == nothing["fixed_high_ns"] == nothing["step_ns"]


def test_a_trace_with_no_launch_calls_is_not_replayed():
    whole, _ = run(training)
    trace = gpuscope.from_frames(kernels=whole.kernels.collect(), ranges=whole.ranges.collect())
    assert not trace.what_if(["launch-bound"])["replayed"].item()
    with pytest.raises(gpuscope.MissingDataError, match="launch calls"):
        trace.critical_path()


def test_bad_fixes():
    trace, _ = run(training)
    for fixes, words in [
        (["faster"], "no rule is named 'faster'"),
        ([3], "a fix is the name of a rule"),
        (None, "a fix is the name of a rule"),
        ([{"rule": "late-rank", "subject": "rank 9"}], "has no finding late-rank on rank 9"),
    ]:
        with pytest.raises(gpuscope.UsageError, match=words):
            trace.what_if(fixes)
    kernels = pl.DataFrame({"name": ["once"], "start_ns": [0], "end_ns": [MS]})
    with pytest.raises(gpuscope.MissingDataError, match="has no steps"):
        gpuscope.from_frames(kernels=kernels).what_if(["launch-bound"])


def test_a_queue_from_before_the_recording_is_no_part_of_the_step():
    whole, step_ns = run(partial(training, kernel_ns=90 * US), steps=5)
    last = pl.col("correlation") > 400
    trace = gpuscope.from_frames(
        kernels=whole.kernels.filter(last).collect(),
        api_calls=whole.api_calls.filter(last).collect(),
        ranges=whole.ranges.filter(name="ProfilerStep#4").collect(),
    )
    assert share_left(trace, ("work", "", None, 0.5)) == pytest.approx(0.5, abs=0.02)
    path = trace.critical_path()
    assert (path["end_ns"] - path["start_ns"]).sum() == pytest.approx(step_ns, rel=0.02)


@pytest.mark.parametrize("call", ["cudaStreamWaitEvent", "cudaStreamWaitEvent_ptsz"])
def test_a_wait_for_an_event_holds_though_it_cost_nothing(call):
    def step(number, gpu):
        gpu.launch(4 * MS, "a", stream=8)
        gpu.launch(8 * MS, "b")
        gpu._call(call, gpu.now + US)
        gpu.launch(2 * MS, "c")
        gpu.sync("cudaDeviceSynchronize")

    assert share_left(run(step)[0], ("work", "b", None, 1.0)) == pytest.approx(0.6, abs=0.01)
