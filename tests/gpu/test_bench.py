"""The built-in suite on a real GPU: `gpuscope bench -o FOLDER/bench.json` makes its result."""

import os
from pathlib import Path

import pytest

from gpuscope import bench
from gpuscope.bench._jobs import BUILT_IN

pytestmark = pytest.mark.gpu


def test_every_case_is_measured():
    given = os.environ.get("GPUSCOPE_TEST_RECORDINGS")
    if given and not Path(given, "bench.json").exists():
        pytest.skip("run `gpuscope bench -o FOLDER/bench.json`")
    result = bench.read(Path(given, "bench.json")) if given else bench.run(devices=[0])
    cases = [(job.name, case, "ok") for job in BUILT_IN.values() for case in job.cases]
    assert [(one.job, one.case, one.status) for one in result.measurements] == cases
    for one in result.measurements:
        assert 0.05 < one.mean_power_w / result.machine.power_limit_w < 1.1
    sizes = [one.peak_bytes for one in result.measurements if "float32, batch" in one.case]
    assert sizes == sorted(sizes)
