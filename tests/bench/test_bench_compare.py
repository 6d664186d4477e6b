"""Result files, and machines side by side."""

import json
from dataclasses import astuple
from pathlib import Path
from xml.etree import ElementTree

import pytest

from gpuscope import ReadError, bench
from gpuscope.bench._jobs import BUILT_IN

MARKUP = "<b>$x^2$ [red]\x1b[0m"


def case(job, name, median_ns, energy_j=None, **more):
    return {"job": job, "case": name, "median_ns": median_ns, "energy_j": energy_j} | more


@pytest.fixture
def pair(result_file):
    old = result_file(
        "old",
        case("fma", "float32, a", 8e6, 4, stddev_ns=8e4, flops_per_s=2e12),
        case("solve", "", 3e9, command="./solve"),
    )
    new = result_file(
        "new",
        case("solve", "", 6e9, 50, command="./solve --more"),
        case("fma", "float32, a", 2e6, 3, flops_per_s=8e12),
        case("fma", "float32, b", 1e6, 1, flops_per_s=9e12),
        {"job": "other", "status": "failed", "message": "exit status 9"},
        label=MARKUP,
        prior_load_pct=40,
    )
    return old, new


def test_ratios_are_against_the_first(pair):
    frame = bench.compare(pair)
    assert frame.select("machine", "job", "case", "speedup", "energy_ratio").rows() == [
        ("old", "fma", "float32, a", 1, 1),
        (MARKUP, "fma", "float32, a", 4, 0.75),
        (MARKUP, "fma", "float32, b", None, None),
        ("old", "solve", "", 1, None),
        (MARKUP, "solve", "", 0.5, None),
        (MARKUP, "other", "", None, None),
    ]
    assert bench.read(pair[1]).roofs == bench.Roofs(None, 9e12, None)


def test_tables(cli, pair):
    printed = cli("bench", "compare", *pair).stdout
    lines = [" ".join(line.split()) for line in printed.splitlines()]
    assert "fma float32, a 8.00 ms 1.0% 2.00 ms 4.00" in lines
    assert "fma float32, a 4.00 J 3.00 J 0.750" in lines
    for words in ("9.00 TFLOP/s", "different commands as solve", "40% busy", "exit status 9"):
        assert words in printed
    assert "\x1b" not in printed
    rows = json.loads(cli("bench", "compare", *pair, "--format=json").stdout)["measurements"]
    assert rows == bench.compare(pair).to_dicts()


def test_charts(cli, pair):
    for name in ("bars.png", "bars.svg"):
        assert cli("bench", "compare", *pair, "--plot", name).returncode == 0
    assert Path("bars.png").read_bytes().startswith(b"\x89PNG")
    words = set(ElementTree.parse("bars.svg").getroot().itertext())
    assert {"old", ascii(MARKUP)[1:-1], "8.00 ms, 2.00 TFLOP/s", "3.00 J", "solve"} <= words


def test_machines_of_one_name_stay_apart(result_file):
    paths = [result_file(name, case("a", "", 1), label="H100") for name in ("monday", "friday")]
    labels = bench.compare([*paths, paths[0]])["machine"].to_list()
    assert labels == ["H100 (monday)", "H100 (friday)", "H100 (monday) #3"]


def test_a_result_with_nothing_in_it(cli, result_file):
    path = result_file("empty")
    assert "No machine has measured time" in cli("bench", "compare", path).stdout
    assert "no job was measured" in cli("bench", "compare", path, "--plot=bars.png").stderr


def test_a_result_survives_its_file_and_later_keys(pair):
    result = bench.read(pair[1])
    result.save("copy.json")
    content = json.loads(Path("copy.json").read_text())
    content["machine"]["colour"] = content["measurements"][0]["colour"] = "green"
    Path("copy.json").write_text(json.dumps(content), encoding="utf-16")
    assert bench.read("copy.json") == result


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": None}, "it is not a result"),
        ({"version": 2}, "its version is 2"),
        ({"machine": {}}, "machine.label is missing"),
        ({"measurements": {}}, "measurements must be a list"),
        ({"measurements": [7]}, r"measurements\[0\] must be an object"),
        ({"measurements": [case("a", "", "1")]}, r"\[0\].median_ns must be a number"),
        ({"measurements": [case("a", "", float("nan"))]}, r"\[0\].median_ns must be a number"),
        ({"measurements": [case("a", "", 1, status="OK")]}, r"\[0\].status must be ok, .*'OK'"),
        ({"measurements": [case("a", "", 1)] * 2}, r"\[1\] repeats"),
    ],
)
def test_a_bad_result_is_explained(result_file, change, message):
    path = result_file("bad")
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(ReadError, match=rf"bad\.json: .*{message}"):
        bench.read(path)


@pytest.mark.parametrize("content", [b"", b'{"format": ', b"[" * 100_000, b"\x89\xff"], ids=len)
def test_a_foreign_file(cli, content):
    Path("x.json").write_bytes(content)
    done = cli("bench", "compare", "x.json")
    assert (done.returncode, "cannot read x.json" in done.stderr) == (2, True)


def test_the_reference_has_every_case_and_no_host():
    result = bench.read("reference")
    cases = [(job.name, name) for job in BUILT_IN.values() for name in job.cases]
    assert [(one.job, one.case) for one in result.measurements] == cases
    assert all(one.median_ns and one.energy_j and one.peak_bytes for one in result.measurements)
    assert (result.machine.host, result.machine.shared) == (None, False)
    # The H100's data sheet gives 3.35 TB/s, and 67 and 34 TFLOP/s.
    assert astuple(result.roofs) == pytest.approx((3.35e12, 67e12, 34e12), rel=0.12)
