"""Real runs of one job differ by nothing, and a kernel that is a tenth slower is the top row."""

import os
from itertools import combinations, product
from pathlib import Path

import pytest
import record_repeats
from record_repeats import STEPS

import gpuscope

pytestmark = pytest.mark.gpu

SLOWED = {"cuda": "smooth"}


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    if given := os.environ.get("GPUSCOPE_TEST_RECORDINGS"):
        return Path(given)
    record_repeats.main(folder := tmp_path_factory.mktemp("repeats"))
    return folder


def runs(recordings, job, kind):
    paths = [recordings / f"repeat_{job}_{kind}_{n}.bin" for n in range(len(STEPS[job][kind]))]
    if not all(path.exists() for path in paths):
        pytest.skip(f"run record_repeats.py for {job}")
    return list(map(gpuscope.load, paths))


@pytest.mark.parametrize("job", STEPS)
def test_runs_of_one_job_are_unchanged(recordings, job):
    for kind in ("same", "slow"):
        for before, after in combinations(runs(recordings, job, kind), 2):
            assert set(gpuscope.diff(before, after)["verdict"]) == {"unchanged"}, (before, after)


@pytest.mark.parametrize("job", STEPS)
def test_a_slowed_kernel_is_the_top_row(recordings, job):
    for before, after in product(runs(recordings, job, "same"), runs(recordings, job, "slow")):
        found = gpuscope.diff(before, after)
        top = found.row(0, named=True)
        assert found.filter(verdict="worse", kind="kernel").to_dicts() == [top], (before, after)
        assert SLOWED.get(job, "erfinv") in top["name"]
        assert top["change_share"] == pytest.approx(0.1, abs=0.02)


def test_the_profiler_of_pytorch_sees_the_same_kernels(recordings):
    ours = runs(recordings, "transformer", "same")[0]
    found = gpuscope.diff(recordings / "repeat_kineto.json.gz", ours)
    kernels = found.filter(kind="kernel", metric="gpu_ns", per="iteration")
    assert kernels.height > 30
    assert set(kernels["verdict"]) == {"unchanged"}
