"""`gpuscope diff`, on runs that were recorded on an H100 by tests/gpu/record_repeats.py."""

import json
from pathlib import Path

import pytest
from made_up_runs import SITES, STEP, real, run

import gpuscope
from gpuscope.reports import changes

DATA = Path(__file__).with_name("data")
BEFORE, AFTER = (DATA.parents[2] / "examples" / name for name in ("before.bin", "after.bin"))


@pytest.mark.parametrize(
    ("first", "second", "slow", "kernel"),
    [
        (DATA / "cuda-600.bin", DATA / "cuda-300.bin", DATA / "cuda-400-slow.bin", "smooth"),
        (BEFORE, DATA / "torch-30.bin", AFTER, "erfinv"),
    ],
    ids=["cuda", "torch"],
)
def test_real_runs(first, second, slow, kernel):
    assert real(gpuscope.diff(first, second)) == []
    top = gpuscope.diff(second, slow).row(0, named=True)
    assert (kernel in top["name"], top["metric"], top["verdict"]) == (True, "gpu_ns", "worse")
    assert top["change_share"] == pytest.approx(0.1, abs=0.01)


def test_across_formats(cli):
    done = cli("diff", DATA / "torch-8-kineto.bin", AFTER, "--format=json")
    rows = [row for row in json.loads(done.stdout)["changes"] if row["kind"] == "kernel"]
    changed = [row["name"] for row in rows if row["verdict"] in ("worse", "better", "vanished")]
    assert ["erfinv" in name for name in changed] == [True]
    printed = " ".join(cli("diff", DATA / "torch-8-kineto.bin", AFTER).stdout.split())
    for words in ("kineto, then gpuscope", "of 8 before and 40 after.", "Not known in both runs"):
        assert words in printed


def test_public_files(shared):
    stencil = shared / "data/public/stencil"
    found = gpuscope.diff(stencil / "omp-target-v0.sqlite", stencil / "omp-target-v1.sqlite")
    assert {each[1] for each in real(found)[:2]} == {"h2d", "d2h"}


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """`relu` is a fifth slower, and a kernel of 2% of the run is new."""
    folder = tmp_path_factory.mktemp("pair")
    run(sites=SITES).save(folder / "a.bin")
    step = [*STEP, ("=new\x1b[0m", 16)]
    run(50, step, scale={"relu": 1.2}, sites=SITES).save(folder / "b.bin")
    return folder / "a.bin", folder / "b.bin"


@pytest.mark.parametrize(
    ("gate", "status", "words"),
    [
        ("10%", 1, "kernel time of relu went from 30.0 µs to 36.0 µs per iteration (+20.0%)"),
        ("25%", 0, ""),
        ("0.01", 1, "and 1 more"),
        ("run=10%,memory=0%", 0, ""),
        ("run.time=1%", 2, "within the noise"),
        ("memory=1%,kernel.time=10%", 1, "failed on kernel.time=10%"),
        ("energy=5%", 2, "cannot check energy=5%"),
        ("5", 2, "not a part such as 5%"),
        ("speed=5%", 2, "'speed' is none of"),
    ],
)
def test_gates(cli, pair, gate, status, words):
    done = cli("diff", *pair, "--fail-on", gate)
    assert (done.returncode, words in done.stderr) == (status, True), done.stderr
    assert "\x1b" not in done.stdout + done.stderr


def test_what_people_and_scripts_get(cli, pair):
    done = cli("diff", *pair)
    lines = [" ".join(line.split()) for line in done.stdout.splitlines()]
    at = lines.index("Changes, causes first")
    assert lines[at + 2].startswith("appeared +16.0 µs 0 s kernel time =new")
    assert lines[at + 3].startswith("+20.0% +6.00 µs 30.0 µs")
    assert (done.returncode, done.stdout.count("=new"), done.stdout.count("wall time")) == (0, 1, 1)
    assert "=new" in cli("diff", *pair, "--section", "appeared").stdout
    assert "The longer run is cut to the shorter" in " ".join(lines)
    assert "gemm" not in done.stdout
    assert "gemm" in cli("diff", *pair, "--all", "--top=0").stdout
    assert "Nothing changed" in cli("diff", pair[0], pair[0], "--format=markdown").stdout
    assert "kernel,'=new" in cli("diff", *pair, "--format=csv").stdout
    tables = json.loads(cli("diff", *pair, "--format=json").stdout)
    assert tables["changes"] == gpuscope.diff(*pair).to_dicts()
    assert [row["name"] for row in tables["appeared"]] == ["=new\x1b[0m"]


def test_a_noise_above_the_figure_itself_is_an_amount():
    row = {"metric": "gpu_ns", "before": 1_000.0, "after": 9e6, "noise": 53_590.0}
    assert (changes.within(row), changes.within(row | {"noise": 360.0})) == ("±53.6 µs", "±36%")


def test_python_frames_do_not_appear_or_vanish():
    def run(line):
        ranges = {"start_ns": [0, 0], "end_ns": [10**9] * 2, "kind": ["python", "annotation"]}
        return gpuscope.from_frames(ranges=ranges | {"name": [f"a.py({line}): f", line]})

    assert gpuscope.diff(run("x"), run("y")).filter(verdict="appeared")["name"].to_list() == ["y"]


def test_a_change_that_a_wide_noise_may_hide_is_not_called_unchanged(cli):
    lines = cli("diff", BEFORE, AFTER).stdout.splitlines()
    assert next(line for line in lines if line.startswith("idle time")).endswith("within noise")
    assert next(line for line in lines if line.startswith("peak memory")).endswith("unchanged")
