import gzip
import json
import random

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import gpuscope

BASE_NS = 1_700_000_000_000_000_000


def rows(table, *columns):
    return table.select(columns).collect().rows()


def test_every_table_is_filled(sample, write, warnings_of):
    trace = gpuscope.load(write(sample("kineto.json")))
    assert (trace.ranks, warnings_of(trace)) == ([3], {})
    assert rows(trace.kernels, "start_ns", "end_ns", "name", "stream", "grid_y", "registers") == [
        (BASE_NS + 1_000_030_988, BASE_NS + 2_000_030_989, "gemm", 7, 2, 32),
        (BASE_NS + 2_000_040_000, BASE_NS + 2_500_040_000, "relu(float*)", 7, None, None),
    ]
    assert rows(trace.copies, "kind", "size_bytes", "pageable") == [
        ("d2h", 4096, True),
        ("set", 64, None),
    ]
    assert rows(trace.api_calls, "name", "thread", "correlation") == [
        ("cudaLaunchKernel", 41, 7),
        ("cuLaunchKernel", 41, 8),
    ]
    assert rows(trace.ranges, "name", "kind") == [("step", "annotation"), ("aten::mm", "operator")]
    assert rows(trace.memory_events, "action", "size_bytes", "layer", "total_allocated_bytes") == [
        ("alloc", 512, "pytorch", 512),
        ("free", 512, "pytorch", 0),
    ]
    assert rows(trace.devices, "name", "sm_count") == [("Test GPU", 132)]


def test_the_api_version_is_not_taken_for_the_drivers(sample, write):
    text = sample("kineto.json").replace('"schemaVersion": 1', '"cuda_driver_version": 13000')
    metadata = dict(rows(gpuscope.load(write(text)).metadata, "key", "value"))
    assert (metadata["cuda_driver_api_version"], metadata.get("driver_version")) == ("13000", None)


def test_the_schema_of_2021(write):
    at = '"ts": 1606911006433418'
    trace = gpuscope.load(
        write(f"""[
        {{"ph": "X", "cat": "Kernel", "name": "k", "pid": 1, "tid": "stream 7", {at}, "dur": 0}},
        {{"ph": "X", "cat": "Runtime", "name": "cudaFree", "pid": 9, "tid": "33", {at}, "dur": 1}},
        {{"ph": "i", "name": "[memory]", {at}, "args": {{"Device Type": 0, "Bytes": 8}}}}]""")
    )
    assert rows(trace.kernels, "start_ns", "device", "stream") == [(1606911006433418000, 1, 7)]
    assert rows(trace.api_calls, "thread") == [(33,)]
    assert rows(trace.memory_events, "layer", "device", "address") == [("host", None, None)]
    assert "no-rank" in trace.known_diagnostics()["code"]


def test_a_fractional_unix_time_is_exact_and_gets_no_base(sample, write):
    trace = gpuscope.load(write(sample("kineto.json").replace("2000040", "1712195495505582.988")))
    assert rows(trace.kernels, "start_ns")[1] == (1712195495505582988,)


@pytest.mark.parametrize(
    "rewrite",
    [
        lambda text: json.dumps(json.loads(text), separators=(",", ":"), sort_keys=True),
        lambda text: json.dumps(json.loads(text, parse_int=str, parse_float=str)),
        lambda text: ("\ufeff" + text.replace("\n", "\r\n")).encode("utf-16-le"),
        lambda text: f"\ufeff// saved by hand\n{text}",
        lambda text: text.replace("}\n  ]", "},\n  ]").replace(": 0.25", ": inf"),
        lambda text: text.replace('"cbid": 211', '"Process Group": '),
        lambda text: gzip.compress(text[:999].encode()) + gzip.compress(text[999:].encode()),
    ],
    ids=["sorted", "numbers as text", "utf-16", "comment", "sloppy", "empty value", "gzip members"],
)
def test_spelling_does_not_matter(rewrite, sample, write, warnings_of):
    clean = gpuscope.load(write(sample("kineto.json"), "clean"))
    trace = gpuscope.load(write(rewrite(sample("kineto.json"))))
    assert warnings_of(trace) == {}
    for table in clean.row_counts():
        assert_frame_equal(trace.table(table), clean.table(table), check_row_order=False)


@pytest.mark.parametrize(
    "name",
    [
        b"bad \xff byte",
        b"bell\x07",
        b'say "hi"',
        b'f("a", "b")',
        b"two\nlines",
        rb"C:\Users\new\a.py",
        b"C:\\dir\\",
    ],
)
def test_damaged_names_are_repaired(name, sample, write, warnings_of):
    trace = gpuscope.load(write(sample("kineto.json").encode().replace(b"gemm", name)))
    assert rows(trace.kernels, "name", "correlation")[0] == (name.decode(errors="replace"), 7)
    assert trace.row_counts()["kernels"] == 2
    assert warnings_of(trace) == {"repaired-text": 1}


@pytest.mark.parametrize(
    ("old", "new", "code"),
    [
        ('"ts": 1000030.988, "dur": 1000000.001', '"ts": 0, "dur": 0', "zero-time"),
        ('1000000.001, "args": {"device', '-1, "args": {"device', "bad-time"),
        ('"ts": 1000030.988, "dur"', '"ts": null, "dur"', "bad-time"),
        ('2, 1], "block": [128, 1, 1]}},', "", "bad-json"),
        ('"block": [128, 1, 1]', '"block": [128, 1, 1}', "bad-json"),
    ],
)
def test_a_bad_event_costs_only_itself(old, new, code, sample, write, warnings_of):
    trace = gpuscope.load(write(sample("kineto.json").replace(old, new)))
    assert rows(trace.kernels, "start_ns") == [(BASE_NS + 2_000_040_000,)]
    assert (trace.row_counts()["api_calls"], warnings_of(trace)) == (2, {code: 1})


@pytest.mark.parametrize(("other_us", "kept"), [(10, 2), (1712195495505582, 1)])
def test_a_start_of_zero_is_real_only_near_the_other_events(other_us, kept, write):
    kernel = {"ph": "X", "cat": "kernel", "name": "k", "dur": 5}
    trace = gpuscope.load(write(json.dumps([{**kernel, "ts": ts} for ts in (0, other_us)])))
    assert trace.row_counts()["kernels"] == kept


def test_damage_beside_the_events_loses_none(sample, write, warnings_of):
    text = sample("kineto.json").replace('"nccl",', "]]").replace("run.json", 'C:\\a "b"\\')
    trace = gpuscope.load(write(text))
    assert rows(trace.kernels, "start_ns")[1] == (BASE_NS + 2_000_040_000,)
    assert warnings_of(trace) == {"bad-json": 1, "repaired-text": 1}


def test_a_cut_anywhere_keeps_every_whole_event(sample, write, warnings_of):
    text = sample("kineto.json")
    ends = [text.index("}},", text.index(name)) + 2 for name in ("gemm", "relu")]
    for length in [*range(text.index('{"ph"'), len(text) - 2, 13), *ends]:
        trace = gpuscope.load(write(text[:length]))
        assert trace.row_counts()["kernels"] == sum(end <= length for end in ends)
        assert warnings_of(trace)["truncated"] == 1


@pytest.fixture(scope="module")
def many():
    """Events over several windows, with names that look like the starts of events."""
    rng = random.Random(5)
    names = ["plain", 'x}, {"ph": "X", "name": "y', "é" * 300, "\\"]
    truth = [(10**6 + 1000 * n + rng.randrange(1000), rng.choice(names)) for n in range(30_000)]
    nested = '"args": {"list": [0, {"name": "not an event"}]}'
    events = (
        f'{{"ph": "X", "cat": "kernel", "name": {json.dumps(name)}, "dur": 1, {nested},'
        f' "ts": {ns // 1000}.{ns % 1000:03}}}'
        for ns, name in truth
    )
    return truth, f'{{"traceEvents": [{",".join(events)}]}}'.encode()


def test_parallel_scanning_equals_the_truth(many, write, warnings_of):
    trace = gpuscope.load(write(many[1]))
    assert (rows(trace.kernels, "start_ns", "name"), warnings_of(trace)) == (many[0], {})


def test_a_cut_gzip_stream_keeps_its_start(many, write, warnings_of):
    zipped = gzip.compress(many[1], 1)
    trace = gpuscope.load(write(zipped[: len(zipped) // 2]))
    found = rows(trace.kernels, "start_ns", "name")
    assert 14_000 < len(found) < 16_000
    assert found == many[0][: len(found)]
    assert {"bad-gzip", "truncated"} <= warnings_of(trace).keys()


def test_files_with_no_rank_stay_apart(sample, write):
    text = sample("kineto.json").replace('"rank": 3,', "")
    trace = gpuscope.load([write(text, "a"), write(text.replace("41", "42"), "b")])
    assert trace.kernels.group_by("rank").len().sort("rank").collect().rows() == [(0, 2), (1, 2)]
    assert trace.api_calls.filter(pl.col("rank") == 1).collect()["thread"][0] == 42


def test_a_null_is_no_name(sample, write):
    content = json.loads(sample("kineto.json")) | {"host_name": None}
    content["deviceProperties"][0]["name"] = None
    trace = gpuscope.load(write(json.dumps(content)))
    assert rows(trace.devices, "name") == [(None,)]
    assert rows(trace.metadata.filter(key="host"), "value") == []
