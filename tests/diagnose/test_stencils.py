"""The five bottlenecks of benches/workloads/stencil.cu, as recorded on an H100 with counters."""

from pathlib import Path

import pytest

import gpuscope

RULES = {
    "copies": "copies-around-every-launch",
    "few-blocks": "too-few-blocks",
    "rereads": "cache-rereads",
    "host-memory": "kernel-reads-host-memory",
    "tiled": "bandwidth-bound",
}


def load(version):
    return gpuscope.load(Path(__file__).with_name("data") / f"stencil-{version}.bin")


@pytest.mark.parametrize(("version", "rule"), RULES.items())
def test_each_gets_its_rule_first(version, rule):
    rules = load(version).findings()["rule"].to_list()
    assert rules[0] == rule
    assert version != "tiled" or rules == [rule]


def test_the_roofline_has_the_stencils_arithmetic():
    """Six operations for each cell, which is read and written once, in eight bytes."""
    row = load("tiled").roofline().row(0, named=True)
    assert row["name"].startswith("spread_tiles")
    assert row["flops_per_byte"] == pytest.approx(6 / 16, rel=0.01)
