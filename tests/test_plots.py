"""`--plot`. An SVG keeps its text as text, so the tests read what is drawn from there."""

import sys
from xml.etree import ElementTree

import pytest

import gpuscope

MS = 10**6
HOSTILE = "$\\frac{$ <b>&\x1b\ufffe漢"
SHOWN = r"$\frac{$ <b>&\x1b\ufffe漢"


@pytest.fixture
def path(tmp_path):
    starts = list(range(0, 2000 * MS, 100 * MS))
    tables = {
        "kernels": {
            "start_ns": starts,
            "end_ns": [start + (60, 20)[n % 2] * MS for n, start in enumerate(starts)],
            "name": [HOSTILE, "small"] * 10,
        },
        "sensors": {
            "time_ns": range(0, 2001 * MS, 20 * MS),
            "sensor": ["power_sample_w"] * 101,
            "value": [200.0 + n % 2 * 0.01 for n in range(101)],
        },
        "memory_events": {
            "time_ns": [0, 500 * MS, 900 * MS],
            "action": ["alloc", "alloc", "free"],
            "address": [1 << 40, 2 << 40, 2 << 40],
            "size_bytes": [1 << 30, 3 << 30, 3 << 30],
            "stack": [1, 1, 1],
        },
        "stacks": {"stack": [1], "depth": [0], "file": ["a.py"], "line": [7], "function": ["f"]},
    }
    gpuscope.from_frames(**tables).save(tmp_path / "t.bin")
    return tmp_path / "t.bin"


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("kernels", {SHOWN, "75.0%: 600 ms in 10 runs", "100%"}),
        ("kernels --section idle", {"Why the GPU was idle", "100.0%: 1.12 s in 19 gaps"}),
        ("memory", {"Memory: 4.00 GiB allocated at the peak (0.500 s)", "a.py:7 (f)", "2 GiB"}),
        ("energy", {"Power: 400 J in all, measured", SHOWN}),
    ],
)
def test_a_picture_has_the_figures_and_the_tables_are_still_printed(cli, path, command, words):
    done = cli(*command.split(), path, "--plot", picture := path.with_suffix(".svg"))
    assert (done.returncode, done.stdout) == (0, cli(*command.split(), path).stdout)
    assert words <= {node.text for node in ElementTree.parse(picture).iterfind(".//{*}text")}


def test_several_ranks_have_a_row_each(cli, tmp_path):
    kernels = {"start_ns": [0, 5], "end_ns": [9, 9], "name": ["k", "k"], "rank": [0, 3]}
    gpuscope.from_frames(kernels=kernels).save(tmp_path / "t.bin")
    assert cli("kernels", tmp_path / "t.bin", "--plot", tmp_path / "k.svg").returncode == 0
    assert "rank 3, GPU" in (tmp_path / "k.svg").read_text()


def test_the_suffix_chooses_the_format(cli, path):
    assert cli("kernels", path, "--plot", path.with_suffix(".PNG")).returncode == 0
    assert path.with_suffix(".PNG").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--plot", "k.jpg"], "end its name with .png or .svg"),
        (["--plot", "absent/k.svg"], "cannot write absent/k.svg"),
        (["--plot", "k.svg", "--section", "copies"], "copies has no times"),
    ],
)
def test_what_cannot_be_drawn_leaves_nothing(cli, path, monkeypatch, options, cause):
    monkeypatch.chdir(path.parent)
    done = cli("kernels", path, *options)
    assert (done.returncode, cause in done.stderr) == (2, True)
    assert list(path.parent.iterdir()) == [path]


def test_without_matplotlib_it_says_what_to_install(cli, path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    done = cli("memory", path, "--plot", "m.png")
    assert (done.returncode, "pip install matplotlib" in done.stderr) == (2, True)
    assert cli("memory", path).returncode == 0
