"""The recordings from an H200, whose operations were also run alone."""

import json
from statistics import mean, median

import pytest
from energy_accuracy import score_recordings

import gpuscope


@pytest.fixture(scope="module")
def folders(shared):
    return sorted((shared / "data/recorded").glob("energy-*"))


def test_a_varied_mix_is_resolved(folders):
    scores = score_recordings(folders, "varied")
    assert mean(abs(score.error) for score in scores) <= 0.05
    assert mean(score.covered for score in scores) >= 0.8
    assert median(score.margin for score in scores) <= 0.15


def test_a_fixed_loop_is_not_called_resolved(folders):
    scores = score_recordings(folders, "fixed")
    assert not any(score.resolved for score in scores)
    assert mean(score.covered for score in scores) >= 0.8
    assert mean(abs(s.error) for s in scores) <= mean(abs(s.error_by_time) for s in scores)


def test_totals_are_those_of_the_counter(folders):
    for folder in folders:
        trace = gpuscope.load(folder)
        ranges = trace.ranges.collect()
        for name, joules in json.loads((folder / "truth.json").read_text())[
            "counter_joules"
        ].items():
            start_ns, end_ns = ranges.filter(name=name).select("start_ns", "end_ns").row(0)
            total = trace.select(start_ns=start_ns, end_ns=end_ns).energy_summary()
            assert total["total_j"][0] == pytest.approx(joules, rel=0.01)


def test_a_power_log_gives_a_profiler_trace_energy(shared, cli):
    done = cli("energy", shared / "data/recorded/gpt2", "--format", "json")
    found = json.loads(done.stdout)
    assert 100 < found["energy"][0]["kernel_j"] < found["energy"][0]["total_j"] < 250
    assert not any(row["resolved"] for row in found["kernel_energy"])
    assert found["period"][0]["count"] == 4
