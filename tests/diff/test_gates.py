"""A gate fails on a regression, passes a healthy job, and exits with 2 where it cannot tell."""

from pathlib import Path

import pytest
from made_up_runs import SITES, STEP, run

DATA = Path(__file__).with_name("data")
STEP_100_MS = [(name, us * 125) for name, us in STEP]


@pytest.fixture
def gate(cli, tmp_path):
    def status(before, after, words):
        before.save(tmp_path / "a.bin")
        after.save(tmp_path / "b.bin")
        return cli("diff", tmp_path / "a.bin", tmp_path / "b.bin", "--fail-on", words).returncode

    return status


@pytest.mark.parametrize("stalled", [(50, 100, 150), (101, 102, 103), (120,), (6, 12, 18)])
@pytest.mark.parametrize("where", ["gpu", "host"])
def test_stalls_do_not_pass_for_noise(gate, stalled, where):
    def step(number):
        return [*STEP_100_MS, ("sync", 10**7 if number in stalled and where == "gpu" else 5)]

    def pause_us(number):
        return 10**7 if number in stalled and where == "host" else 20

    before = run(200, [*STEP_100_MS, ("sync", 5)], seed=1)
    assert gate(before, run(200, step, pause_us=pause_us, seed=2), "run.time=5%") == 1


def test_one_short_pause_of_the_host_is_no_verdict(gate):
    step = [(name, us * 15) for name, us in STEP]
    after = run(30, step, pause_us=lambda number: 20_000 if 9 <= number <= 12 else 20, seed=2)
    assert gate(run(60, step, seed=1), after, "run.time=5%") == 2


@pytest.mark.parametrize("seed", range(2, 6))
def test_healthy_runs_pass(gate, seed):
    assert gate(run(200, seed=1), run(50 * seed, seed=seed), "5%") == 0


def test_memory_does_not_vouch_for_a_run_with_no_kernels(gate):
    after = run(sites=SITES, only=["memory_events", "stacks"])
    statuses = [gate(run(sites=SITES), after, words) for words in ("5%", "memory=5%")]
    assert statuses == [2, 0]


@pytest.mark.parametrize("kept", [0.02, 0.5, 0.99])
def test_a_trace_that_is_cut_passes_no_gate(cli, tmp_path, kept):
    whole, cut = DATA / "cuda-600.bin", tmp_path / "cut.bin"
    cut.write_bytes(whole.read_bytes()[: int(kept * whole.stat().st_size)])
    assert cli("check", whole, "--fail-on=error").returncode == 0
    assert cli("check", cut, "--fail-on=error").returncode == 2
    assert cli("diff", whole, cut, "--fail-on=run.time=50%").returncode == 2


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--fail-on=warning --to=1ns", "has no kernels"),
        ("--fail-on=dead-write", "has no accesses"),
        ("--fail-on=late-rank", "has only one rank"),
    ],
)
def test_a_rule_that_lacks_its_data_passes_nothing(cli, arguments, words):
    done = cli("check", DATA / "cuda-600.bin", *arguments.split())
    assert (done.returncode, words in done.stderr) == (2, True)
