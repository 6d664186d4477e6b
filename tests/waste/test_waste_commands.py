"""`gpuscope memory` and `gpuscope export` on a trace with accesses."""

import json

import pytest
from waste.programs import Program

import gpuscope


@pytest.fixture
def path(tmp_path):
    p = Program()
    table, slices = p.alloc("a.cu:1\x1b[2J", 4800), p.alloc("a.cu:12", 9600)
    p.kernel([table[:1200:4], table[1200:2400]], name="look_up")
    for start in range(0, 9600, 3200):
        p.kernel([], [slices[start : start + 3200]], name="fill")
    p.kernel([table], name="unsampled", observed="objects")
    p.free(table, slices)
    p.trace().save(tmp_path / "trace.bin")
    return tmp_path / "trace.bin"


def test_the_usual_report_ends_with_what_to_fix(cli, path):
    out = cli("memory", path).stdout
    assert out.endswith(cli("memory", path, "--waste").stdout)
    assert "3 operations each use their own slice of 9.38 KiB, of up to 3.12 KiB." in out
    assert "largest working set" in out
    assert "\x1b" not in out


def test_thresholds(cli, path):
    def rules(*more):
        done = cli("memory", path, "--section", "waste", "--format", "json", *more)
        return {row["rule"] for row in json.loads(done.stdout)["waste"]}

    changes = ["temporary-idleness=4", "sliced-access=4", "uneven-access=0.61", "late-free=2"]
    changed = rules(*(f"--threshold={change}" for change in changes))
    assert rules() - changed == {change.partition("=")[0] for change in changes}
    for bad in ("late-free", "late=2", "overallocation=2"):
        done = cli("memory", path, "--threshold", bad)
        assert (done.returncode, done.stdout) == (2, "")


def test_a_heat_map_is_drawn(cli, path):
    out = cli("memory", path, "--heatmap", "a.cu:1").stdout
    assert f"{'█' * 12}{'░' * 12}{'·' * 24}  r     look_up" in out
    assert f"{'/' * 48}  r     unsampled" in out
    out = cli("memory", path, "--heatmap", "sliced-access").stdout
    assert f"{'·' * 16}{'█' * 16}{'·' * 16}  w     fill" in out


def test_a_heat_map_for_scripts(cli, path):
    done = cli("memory", path, "--heatmap", hex(2 << 32), "--format", "json")
    assert sum(cell["touches"] for cell in json.loads(done.stdout)["heatmap"]) == 48


def test_a_heat_map_of_an_object_with_no_finding_that_is_gone_by_the_peak(cli, tmp_path):
    p = Program()
    for name, size in (("data.cu:1", 900), ("a.cu:1", 200), ("a.cu:1", 100)):
        buffer = p.alloc(name, size)
        p.kernel([buffer])
        p.free(buffer)
    p.trace().save(path := tmp_path / "trace.bin")
    for subject, size in (["a.cu:1"], 200), (["0x300000010"], 100), (["a.cu:1", "--at=65ns"], 100):
        assert f"to {size} B from a.cu:1" in cli("memory", path, "--heatmap", *subject).stdout


@pytest.mark.parametrize("subject", ["b.cu", "0x10", "0xzz", "0x" + "f" * 40, "("])
def test_a_heat_map_of_nothing(cli, path, subject):
    done = cli("memory", path, "--heatmap", subject)
    assert (done.returncode, done.stdout) == (2, "")


def test_a_track_for_each_object(cli, path, tmp_path):
    assert cli("export", path, "-o", tmp_path / "out.json", "--objects").returncode == 0
    events = json.loads((tmp_path / "out.json").read_text())["traceEvents"]
    tracks = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    assert list(tracks.values()) == ["a.cu:1\x1b[2J 0x100000000", "a.cu:12 0x200000000"]
    drawn = [
        [
            (e["name"], round(e["ts"] * 1000), round(e.get("dur", 0) * 1000))
            for e in events
            if e.get("tid") == tid and "ts" in e
        ]
        for tid in tracks
    ]
    assert drawn[0] == [
        ("4800 bytes", 10, 70),
        ("temporary-idleness", 30, 40),
        ("look_up", 30, 0),
        ("unsampled", 70, 0),
    ]
    assert drawn[1][:3] == [
        ("9600 bytes", 20, 70),
        ("early-allocation", 20, 20),
        ("late-free", 60, 30),
    ]
    with pytest.raises(gpuscope.UsageError, match="perfetto"):
        gpuscope.load(path).export(tmp_path / "tables", objects=True)


def test_every_slice_of_a_track_lies_inside_its_object(tmp_path):
    p = Program()
    a = p.alloc("a", 100)
    p.kernel([a])
    p.trace().export(tmp_path / "out.json", objects=True)
    events = json.loads((tmp_path / "out.json").read_text())["traceEvents"]
    # Perfetto puts a slice of no length at its parent's end beside it, and not inside.
    assert [e["cat"] for e in events if e["ph"] == "X"] == ["object"]


def test_without_accesses_it_says_how_to_get_them(cli, path, tmp_path):
    plain = gpuscope.from_frames(memory_events=gpuscope.load(path).memory_events)
    plain.save(path := tmp_path / "plain.bin")
    assert "--accesses objects" in cli("memory", path, "--waste").stdout
    assert "--accesses objects" in cli("memory", path, "--heatmap", "0x100000000").stderr
    plain.export(tmp_path / "out.json", objects=True)
    events = json.loads((tmp_path / "out.json").read_text())["traceEvents"]
    assert [e["cat"] for e in events if e["ph"] == "X"] == ["object", "object"]
