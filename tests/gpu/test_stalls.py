"""On a real GPU, each stall gets its rule, and its cure saves about what was estimated."""

import polars as pl
import pytest

pytestmark = pytest.mark.gpu

RULES = {
    "syncs": "needless-syncs",
    "launches": "launch-bound",
    "host": "waiting-on-host",
    "pageable": "pageable-copies",
}


def phase(trace, name):
    kernels = trace.kernels.filter(name=f"{name}(long)")
    start_ns, end_ns = kernels.select(pl.min("start_ns"), pl.max("end_ns")).collect().row(0)
    return trace.select(start_ns=start_ns, end_ns=end_ns), end_ns - start_ns


@pytest.mark.parametrize(("name", "rule"), RULES.items())
def test_a_stall_and_its_cure(job, name, rule):
    trace = job("stalls").trace
    (stalled, before_ns), (cured, after_ns) = phase(trace, name), phase(trace, f"{name}_cured")
    top = stalled.findings().row(0, named=True)
    assert top["rule"] == rule
    assert cured.findings().is_empty()
    # The estimates leave out the first iteration, and the last that is cut short.
    assert top["saving_low_ns"] <= before_ns - after_ns <= top["saving_high_ns"] * 1.05


def test_arguments_alone_show_a_kernel_in_host_memory(access_job):
    top = access_job("host_memory").trace.findings().row(0, named=True)
    assert top["rule"] == "kernel-reads-host-memory"
    assert top["subject"].startswith("spread_tiles")
