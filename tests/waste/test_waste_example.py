"""The rules on real recordings of examples/wasteful.cu, and of its mended twin."""

from pathlib import Path

import pytest
from waste.planted import EXAMPLES, check_twin, found, planted

import gpuscope

MIB = 1 << 20


@pytest.fixture(scope="module")
def trace():
    return gpuscope.load(EXAMPLES / "wasteful.bin")


def test_each_pattern_is_found_at_its_line_and_nothing_else(trace):
    expected = planted(EXAMPLES / "wasteful.cu")
    assert len(dict(expected)) == 10
    assert found(trace) == expected
    assert set(trace.findings()["rule"]) == set(dict(expected))


def test_each_saving_is_what_the_source_implies(trace):
    assert trace.memory_waste().select("rule", "saving_bytes").rows() == [
        ("overallocation", 144 * MIB),
        ("temporary-idleness", 128 * MIB),
        ("unused-allocation", 96 * MIB),
        ("early-allocation", 64 * MIB),
        ("sliced-access", 60 * MIB),
        ("late-free", 48 * MIB),
        ("redundant-allocation", 48 * MIB),
        ("memory-leak", 8 * MIB),
        ("dead-write", 0),
        ("uneven-access", 0),
    ]


def test_the_donor_and_the_dead_write_are_named(trace):
    lines = (EXAMPLES / "wasteful.cu").read_text().splitlines()
    for rule, code in (("redundant-allocation", "&staging"), ("dead-write", "cudaMemset")):
        site = trace.memory_waste().filter(rule=rule)["other_site"].item()
        assert code in lines[int(site.partition("wasteful.cu:")[2].split()[0]) - 1]


def test_the_twin_has_none_and_the_predicted_peak(trace):
    check_twin(trace, gpuscope.load(Path(__file__).parents[1] / "accesses/data/mended.bin"))


def test_the_hot_part_of_the_table(trace):
    row = trace.memory_waste().filter(rule="uneven-access").row(0, named=True)
    heat = trace.memory_heatmap(row["address"], row["start_ns"], buckets=128).filter(step=1)
    # Of 2**26 look-ups, seven in eight go to the first 64 of 8,192 entries.
    assert heat["touches"].to_list() == [2**26 * 7 / 8 / 64 + 1024] + [1024] * 127
