"""`gpuscope.diff` on made-up runs."""

import random
from functools import partial
from itertools import pairwise

import polars as pl
import pytest
from made_up_runs import MIB, SITES, STEP, US, real, row, run, tables

import gpuscope
from gpuscope import diff, from_frames

KERNELS = ["kernels"]


@pytest.mark.parametrize("seed", range(1, 6))
def test_noise_is_no_change_and_a_tenth_is_the_top_row(seed):
    rng = random.Random(seed)
    name = rng.choice(STEP)[0]
    before = run(rng.randint(20, 60), seed=seed)
    assert real(diff(before, run(rng.randint(20, 60), seed=-seed - 9))) == []
    found = diff(before, run(rng.randint(20, 60), seed=seed + 99, scale={name: 1.1}))
    assert [each for each in real(found) if each[0] == "kernel"] == real(found)[:1]
    assert real(found)[0] == ("kernel", name, "gpu_ns", "worse")


def test_the_figures_of_runs_that_differ_in_length():
    before, after = run(40), run(100, scale={"gemm": 0.5})
    found = diff(before, after)
    gemm = row(found, "gemm")
    assert found.row(0, named=True) == gemm
    expected = {"before": 600 * US, "after": 300 * US, "change": -300 * US, "change_share": -0.5}
    expected |= {"run_share": -300 / 820, "before_count": 2, "after_count": 2}
    assert {key: gemm[key] for key in expected} == pytest.approx(expected, rel=1e-4)
    assert (gemm["verdict"], gemm["per"]) == ("better", "iteration")
    wall = row(found, "total", "wall_ns")
    assert [wall[key] for key in ("before_count", "after_count")] == pytest.approx([40, 100])
    assert row(found, "compute")["after"] == pytest.approx(500 * US)
    assert row(found, "data", "host_ns")["after"] == pytest.approx(20 * US)
    assert row(diff(after, before), "gemm")["noise"] == pytest.approx(gemm["noise"], rel=0.01)
    whole = row(diff(before, after, per="run"), "gemm")
    assert (whole["before"], whole["after"], whole["per"]) == (24_000 * US, 30_000 * US, "run")


def test_a_steady_shift_within_the_noise_is_no_change_however_many_launches():
    before, after = run(2000, only=KERNELS), run(2000, scale={"gemm": 1.02}, only=KERNELS)
    assert real(diff(before, after)) == []
    assert real(diff(before, after, noise=0.01))[0][1] == "gemm"


def test_a_kernel_that_wanders_needs_a_larger_change():
    def wandering(seed, mean):
        rng = random.Random(seed)
        levels = [rng.uniform(0.7, 1.3) for _ in range(10)]
        lengths = [mean * level * 10 / sum(levels) for level in levels]
        return run(200, lambda n: [*STEP, ("nccl", lengths[n // 20])], only=KERNELS)

    assert row(diff(wandering(1, 100), wandering(2, 110)), "nccl")["verdict"] == "unchanged"
    assert row(diff(wandering(1, 100), wandering(2, 200)), "nccl")["verdict"] == "worse"
    # Where both runs wander alike, that is the job and not chance.
    assert row(diff(wandering(1, 100), wandering(1, 110)), "nccl")["verdict"] == "worse"


def test_warm_up_and_one_stall_hide_nothing():
    def stalling(number):
        return [(name, us * (50 if number in (0, 25) else 1)) for name, us in STEP]

    found = diff(run(50, stalling), run(50, scale={"relu": 1.1}), per="iteration")
    assert real(found) == [("kernel", "relu", "gpu_ns", "worse")]
    assert row(found, "relu")["before"] == pytest.approx(30 * US)


def test_work_that_changes_as_the_job_goes_is_compared_at_the_same_steps():
    def growing(number):
        return [*STEP, ("decode", 100 + 5 * number)]

    assert real(diff(run(30, growing), run(300, growing))) == []


@pytest.mark.parametrize("first", [1, 3])
@pytest.mark.parametrize("steps", [100, 200])
def test_a_phase_that_both_runs_have_hides_no_change_whatever_their_warm_up(steps, first):
    def phased(number, first=1, wobble=0):
        length_us = 114 if number >= 80 else 100 + wobble * (number // 10 % 3 - 1)
        return [("load", 2000 * (first - 1) * (number == 0) + 20), *STEP[1:], ("smooth", length_us)]

    before = run(100, partial(phased, wobble=2))
    found = diff(before, run(steps, partial(phased, first=first), scale={"smooth": 1.1}))
    assert real(found)[0] == ("kernel", "smooth", "gpu_ns", "worse")
    assert row(found, "smooth")["change_share"] == pytest.approx(0.1, abs=0.01)


def test_what_appeared_and_vanished():
    def fused(number):
        return [*[("autotune", 9)] * (number == 0), *STEP[:2], ("gemm_relu", 210), *STEP[4:]]

    found = diff(run(40, only=KERNELS), run(60, fused, only=KERNELS))
    assert [(name, verdict) for _, name, _, verdict in real(found)] == [
        ("gemm_relu", "appeared"),
        ("gemm", "better"),
        ("relu", "vanished"),
        ("autotune", "appeared"),
    ]
    assert (row(found, "autotune")["per"], row(found, "autotune")["after"]) == ("run", 9 * US)
    assert (row(found, "relu")["after"], row(found, "gemm_relu")["change_share"]) == (0, None)


def test_a_kernel_that_joins_every_fifth_step_makes_no_step_five_times_as_long():
    found = diff(run(100), run(200, lambda n: [*STEP, *[("eval", 500)] * (n % 5 == 4)]))
    assert [each for each in real(found) if each[0] == "kernel"] == [
        ("kernel", "eval", "gpu_ns", "appeared")
    ]
    assert row(found, "eval")["after"] == pytest.approx(100 * US)


def test_more_layers_are_more_work_in_each_step():
    deeper = [STEP[0], *STEP[1:-1] * 2, STEP[-1]]
    assert row(diff(run(40), run(25, deeper)), "gemm")["change_share"] == pytest.approx(1)


@pytest.mark.parametrize(
    ("steps", "only"), [((1, 30), KERNELS), ((1, 2), KERNELS), ((2, 1), None), ((3, 4), None)]
)
def test_runs_too_short_to_show_a_loop(steps, only):
    found = diff(run(steps[0], only=only), run(steps[1], scale={"gemm": 1.5}, only=only))
    assert [each for each in real(found) if each[0] == "kernel"] == real(found)[:1]
    assert row(found, "gemm")["change"] == pytest.approx(300 * US)


def test_a_job_with_no_loop():
    def shuffled(number):
        rng = random.Random(number)
        return [
            (name, us * rng.choice([1, 100])) for name, us in rng.sample(STEP, rng.randint(1, 6))
        ]

    before, after = (run(60, shuffled, scale={"adam": x}, only=KERNELS) for x in (1, 1.1))
    found = diff(before, after)
    assert (real(found), set(found["per"])) == ([("kernel", "adam", "gpu_ns", "worse")], {"run"})
    assert (
        row(found, "gemm")["before"] == before.kernel_summary().filter(name="gemm")["total_ns"][0]
    )
    with pytest.raises(gpuscope.MissingDataError, match="shows no iterations"):
        diff(before, after, per="iteration")


def test_a_slower_host_is_blamed_on_the_innermost_range():
    changed = real(diff(run(), run(pause_us=400)))
    assert changed[0] == ("range", "data", "host_ns", "worse")
    assert {each[1:3] for each in changed[1:]} == {
        ("step", "host_ns"),
        ("total", "wall_ns"),
        ("total", "idle_ns"),
    }


def test_numbered_ranges_are_one_range():
    def numbered(steps, first):
        found = tables(steps)
        number = (pl.int_range(pl.len()) // 3 + first).cast(pl.String)
        name = pl.when(name="step").then("ProfilerStep#" + number).otherwise("name")
        return from_frames(**found | {"ranges": found["ranges"].with_columns(name=name)})

    found = diff(numbered(5, 2), numbered(9, 40))
    assert real(found) == []
    assert row(found, "ProfilerStep#N")["after"] == pytest.approx(800 * US)


def test_time_memory_and_energy_are_ranked_together():
    long = [(name, 40 * us) for name, us in STEP]
    before = run(60, long, sites=SITES, watts=300)
    after = run(90, long, sites=SITES | {"train.py:30": 95}, watts=390, scale={"softmax": 1.2})
    found = diff(before, after)
    expected = [
        ("kernel", "gemm", "energy_j", "worse"),
        ("call_site", "train.py:30 (main)", "peak_bytes", "worse"),
        ("kernel", "softmax", "gpu_ns", "worse"),
        ("run", "total", "energy_j", "worse"),
        ("run", "total", "peak_bytes", "worse"),
    ]
    assert [each for each in real(found) if each in expected] == expected
    assert row(found, "total", "energy_j")["before"] == pytest.approx(300 * 0.03202, rel=1e-3)
    assert row(found, "total", "peak_bytes")["change"] == 45 * MIB


def test_what_one_run_did_not_record_is_unknown():
    found = diff(run(sites=SITES, watts=300), run(only=KERNELS))
    assert real(found) == []
    unknown = found.filter(verdict="unknown")
    assert set(unknown["kind"]) == {"run", "kernel", "range", "call_site"}
    assert unknown["after"].is_null().all()


def test_copies_vanish_only_where_they_would_have_been_recorded():
    copy = {"start_ns": [10**11], "end_ns": [10**11 + 10**7], "kind": ["h2d"], "size_bytes": [1]}
    before = from_frames(**tables(1), copies=copy | {"device": [0]})
    assert ("copy", "h2d", "gpu_ns", "vanished") in real(diff(before, run(1)))
    other = from_frames(**tables(1), metadata={"key": ["source"], "value": ["other"]})
    assert real(diff(before, other)) == []


def test_one_long_launch_shows_a_tenth():
    before, after = (run(1, scale={"softmax": x}, only=KERNELS) for x in (1, 1.1))
    assert real(diff(before, after)) == [("kernel", "softmax", "gpu_ns", "worse")]


@pytest.mark.filterwarnings("ignore::gpuscope.DistortedTimingsWarning")
def test_distorted_times_are_not_judged():
    note = {"severity": ["warning"], "code": ["timings-distorted"], "count": [1], "message": ["x"]}
    slow = tables(scale={"gemm": 9}, sites={"train.py:10": 100})
    found = diff(run(sites=SITES), from_frames(**slow, diagnostics=note))
    assert {metric for _, _, metric, _ in real(found)} == {"peak_bytes", "reserved_bytes"}


def test_figures_are_those_of_the_average_gpu():
    def ranks(*scales):
        parts = (
            tables(scale={"gemm": x})["kernels"].with_columns(rank=n) for n, x in enumerate(scales)
        )
        return from_frames(kernels=pl.concat(parts))

    found = diff(ranks(1, 1), ranks(1, 1, 1, 2))
    assert (row(found, "gemm")["before"], row(found, "gemm")["after"]) == (600 * US, 750 * US)
    assert row(found, "relu")["verdict"] == "unchanged"


def test_counters_give_the_mean_launch():
    launch = {"launch": [0], "name": ["gemm"], "metric": ["gpu__time_duration.sum"], "value": [1e5]}
    gemm = row(diff(run(), from_frames(counters=launch)), "gemm")
    assert [gemm[key] for key in ("per", "verdict")] == ["launch", "better"]
    assert (gemm["before"], gemm["after"]) == pytest.approx((300 * US, 100 * US))


def test_batches_against_a_naive_count():
    rng = random.Random(7)
    starts = sorted(rng.sample(range(10**6), 700))
    launches = [(start, start + rng.randint(0, 9000), rng.choice("aab")) for start in starts]
    trace = from_frames(
        kernels=pl.DataFrame(launches, ["start_ns", "end_ns", "name"], orient="row")
    )
    edges = starts[50::150]

    def batches(edges):
        found = trace._handle.frame("batches", edges).filter(name="a")
        return found.select("count", "total_ns").rows()

    own = [(start, end - start) for start, end, name in launches if name == "a"]
    cut = [[ns for at, ns in own if a <= at < b] for a, b in pairwise([0, *edges, 10**6])]
    assert batches({(0, None): edges}) == [(len(each), sum(each)) for each in cut]
    even = [[ns for _, ns in own[at : at + 32]] for at in range(0, len(own), 32)]
    assert batches({}) == [(len(each), sum(each)) for each in even]


def test_bad_arguments():
    trace, empty = run(3), from_frames()
    with pytest.raises(gpuscope.MissingDataError, match="nothing to compare"):
        diff(trace, empty)
    with pytest.raises(gpuscope.MissingDataError, match="nothing to compare"):
        diff(empty, empty)
    with pytest.raises(gpuscope.ReadError, match=r"absent\.bin"):
        diff(trace, "absent.bin")
    for options in ({"per": "step"}, {"noise": 5}, {"noise": "5%"}, {"noise": float("nan")}):
        with pytest.raises(gpuscope.UsageError):
            diff(trace, trace, **options)
