"""What `gpuscope.diff` compares when runs differ in length, or in the GPUs that they touch."""

import random

import polars as pl
import pytest
from made_up_runs import STEP, US, real, row, run, tables

from gpuscope import diff, from_frames

KERNELS = ["kernels"]


def served(seed):
    """Requests of every kind, in no order."""
    rng = random.Random(seed)
    return lambda _: rng.sample([*STEP[:3], *STEP[4:]], rng.randint(1, 3))


def test_runs_with_no_loop_are_compared_by_launch_on_request(cli, tmp_path):
    before = run(200, served(1), only=KERNELS)
    after = run(500, served(2), scale={"relu": 1.1}, only=KERNELS)
    found = diff(before, after, per="launch")
    assert real(found) == [("kernel", "relu", "gpu_ns", "worse")]
    assert (set(found["per"]), row(found, "relu")["after"]) == ({"launch"}, pytest.approx(33 * US))
    paths = [tmp_path / "before.bin", tmp_path / "after.bin"]
    before.export(paths[0])
    after.export(paths[1])
    assert "--per launch" in " ".join(cli("diff", *paths).stdout.split())
    assert "mean launch" in cli("diff", *paths, "--per=launch").stdout


def test_a_shuffled_step_is_counted_by_its_launches():
    def shuffled(number):
        return random.Random(number).sample(STEP, len(STEP))

    found = diff(
        *(run(n, shuffled, scale={"adam": x}, only=KERNELS) for n, x in [(30, 1), (75, 2)])
    )
    assert real(found)[0] == ("kernel", "adam", "gpu_ns", "worse")
    assert row(found, "adam")["change"] == pytest.approx(50 * US)
    assert row(found, "gemm")["verdict"] == "unchanged"


def test_a_kernel_that_runs_once_is_not_shared_among_the_steps():
    def starting(number):
        return [*[("init", 700)] * (number == 0), *STEP]

    found = diff(run(2, starting), run(40, starting))
    assert real(found) == []
    assert [row(found, "init")[key] for key in ("per", "before", "after")] == ["run", 7e5, 7e5]


def test_a_gpu_that_is_only_opened_does_not_halve_the_average():
    kernels = tables()["kernels"]
    stray = kernels.head(1).with_columns(device=1)
    found = diff(from_frames(kernels=kernels), from_frames(kernels=pl.concat([stray, kernels])))
    assert real(found) == []
    assert row(found, "gemm")["after"] == pytest.approx(600 * US)


def test_a_slow_first_step_does_not_hide_a_change_in_a_range():
    def warming(number):
        return [(name, us * (100 if number == 0 else 1)) for name, us in STEP]

    found = diff(run(50, warming), run(50, scale={"gemm": 1.2}), per="iteration")
    compute = row(found, "compute")
    assert (compute["before"], compute["after"]) == pytest.approx((800 * US, 920 * US))
    assert compute["verdict"] == "worse"


def test_a_second_loop_that_grows_is_no_change_of_every_kernel():
    def phases(number):
        return STEP if number < 40 else [("decode", 300), ("sample", 100)]

    found = diff(run(60, phases, only=KERNELS), run(400, phases, only=KERNELS))
    kernels = [each[1] for each in real(found) if each[0] == "kernel"]
    assert (kernels, row(found, "gemm")["per"]) == (["decode", "sample"], "run")


def test_a_numbered_range_that_runs_twice_is_one_range():
    def numbered(steps):
        found = tables(steps)
        number = (pl.int_range(pl.len()) // 6).cast(pl.String)
        name = pl.when(name="compute").then("batch " + number).otherwise("name")
        return from_frames(**found | {"ranges": found["ranges"].with_columns(name=name)})

    found = diff(numbered(200), numbered(300))
    assert real(found) == []
    assert row(found, "batch N")["after"] == pytest.approx(800 * US)
