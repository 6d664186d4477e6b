import csv
import gzip
import json
from decimal import Decimal

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import gpuscope


@pytest.fixture
def inputs(sample, write):
    return [write(sample("kineto.json"), "timeline"), write(sample("smi.csv"), "log")]


def kernels(*rows):
    return pl.DataFrame(rows, schema=["start_ns", "end_ns", "name"], orient="row")


def timeline(path):
    """The events, with their times in nanoseconds on the trace's clock."""
    text = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    document = json.loads(text, parse_float=Decimal)
    for event in document["traceEvents"]:
        assert event.get("ts", 0) >= 0
        event["ns"] = int(event.get("ts", 0) * 1000) + document["baseTimeNanoseconds"]
    return document["traceEvents"]


def counter(events, name):
    return [(event["ns"], event["args"]["value"]) for event in events if event["name"] == name]


def test_parquet_loads_back_the_same(inputs, cli, tmp_path):
    assert cli("export", *inputs, "-o", tmp_path / "out").returncode == 0
    before, after = gpuscope.load(inputs), gpuscope.load(tmp_path / "out")
    for table in [*before.row_counts(), "diagnostics"]:
        assert_frame_equal(after.table(table), before.table(table), check_exact=True)


def test_csv_keeps_formulas_as_text(tmp_path):
    trace = gpuscope.from_frames(kernels=kernels((2**60 + 1, 2**60 + 2, '=cmd("a,b")')))
    trace.export(tmp_path / "out", "csv")
    [row] = csv.DictReader((tmp_path / "out/kernels.csv").read_text().splitlines())
    assert (row["start_ns"], row["name"], row["device"]) == (str(2**60 + 1), '\'=cmd("a,b")', "")


def test_a_folder_keeps_its_other_files(inputs, cli, write):
    folder = write("mine", "out/notes.txt").parent
    assert "--force" in cli("export", *inputs, "-o", folder).stderr
    assert cli("export", *inputs, "-o", folder, "--force").returncode == 0
    assert [path.name for path in folder.iterdir() if path.suffix != ".parquet"] == ["notes.txt"]


@pytest.mark.parametrize("name", ["out.json", "out.json.gz"])
def test_perfetto_has_every_track(name, inputs, cli, tmp_path):
    assert cli("export", *inputs, "-o", tmp_path / name).returncode == 0
    trace, events = gpuscope.load(inputs), timeline(tmp_path / name)
    slices = [(e["ns"], e["ns"] + e["dur"] * 1000, e["name"]) for e in events if e["ph"] == "X"]
    for table in (trace.kernels, trace.ranges, trace.api_calls):
        assert set(table.select("start_ns", "end_ns", "name").collect().rows()) <= set(slices)
    assert [size for _, size in counter(events, "pytorch allocated_bytes")] == [512, 0]
    power = trace.sensors.filter(sensor="power_instant_w").select("time_ns", "value").collect()
    assert counter(events, "power_instant_w") == power.rows()
    labels = {event["args"]["name"] for event in events if event["ph"] == "M"}
    assert labels == {"rank 3 host", "rank 3 GPU 0 (Test GPU)", "thread 41", "stream 7"}
    starts, ends = ({e["id"] for e in events if e["ph"] == phase} for phase in "sf")
    assert len(starts & ends) == 2


def test_a_time_range_holds_what_touches_it(inputs, cli, tmp_path):
    path = tmp_path / "out.json"
    assert cli("export", inputs[0], "-o", path, "--from", "0.5", "--to", "0.6").returncode == 0
    events = timeline(path)
    assert {event["name"] for event in events if event["ph"] == "X"} == {"step", "gemm"}
    assert counter(events, "pytorch allocated_bytes") == [(1_700_000_001_500_000_001, 512)]


def test_overlapping_kernels_get_lanes_and_names_stay_text(tmp_path):
    rows = [(0, 10, 'a "b" \\ \n\x1b é'), (5, 15, "crosses"), (20, 30, "later")]
    gpuscope.from_frames(kernels=kernels(*rows)).export(tmp_path / "out.json")
    slices = [event for event in timeline(tmp_path / "out.json") if event["ph"] == "X"]
    assert [event["name"] for event in slices] == [name for *_, name in rows]
    assert slices[0]["tid"] == slices[2]["tid"] != slices[1]["tid"]


def test_folded_time_follows_the_launching_ranges(inputs, cli, tmp_path):
    assert cli("export", *inputs, "-o", tmp_path / "out.folded").returncode == 0
    assert (tmp_path / "out.folded").read_text().splitlines() == [
        "step;[memcpy d2h] 12000",
        "step;[memset] 1000",
        "step;aten::mm;gemm 1000000001",
        "step;relu(float*) 500000000",
    ]


def test_folded_names_cannot_break_a_line(tmp_path):
    frame = kernels((0, 5, "a;b\nc"), (5, 9, "d")).with_columns(rank=pl.Series([0, 1]))
    gpuscope.from_frames(kernels=frame).export(tmp_path / "out", "folded")
    assert (tmp_path / "out").read_text() == "rank 0;a,b c 5\nrank 1;d 4\n"


def test_folded_memory_is_the_peak_by_call_stack(tmp_path):
    events = {
        "time_ns": [1, 2, 3, 4],
        "action": ["alloc", "alloc", "alloc", "free"],
        "address": [1000, 2000, 3000, 1000],
        "size_bytes": [100, 20, 3, 100],
        "stack": [7, 7, None, None],
    }
    stacks = {
        "stack": [7, 7],
        "depth": [0, 1],
        "function": ["inner", "main"],
        "file": ["a.py", None],
        "line": [3, None],
    }
    gpuscope.from_frames(memory_events=events, stacks=stacks).export(tmp_path / "out.folded")
    assert (tmp_path / "out.folded").read_text() == "(no stack) 3\nmain;inner (a.py:3) 120\n"


@pytest.mark.parametrize(
    ("name", "arguments", "cause"),
    [
        ("smi.csv", ["out.folded"], "no kernels or copies"),
        ("smi.csv", ["out.folded", "--weight", "memory"], "no memory events"),
        ("raw.csv", ["out.json"], "no events with a time"),
        ("smi.csv", ["out.json", "--weight", "time"], "applies to folded"),
        ("smi.csv", ["absent/out"], "cannot write"),
        ("smi.csv", ["absent/out.json"], "cannot write"),
    ],
)
def test_a_failed_export_leaves_nothing(name, arguments, cause, sample, write, cli, tmp_path):
    source = write(sample(name))
    done = cli("export", source, "-o", tmp_path / arguments[0], *arguments[1:])
    assert (done.returncode, list(tmp_path.iterdir())) == (2, [source])
    assert cause in done.stderr
