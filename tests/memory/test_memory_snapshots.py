"""PyTorch memory snapshots: layouts, histories that start mid-run, and pickles to refuse."""

import gzip
import json
import os
import pickle
from collections import OrderedDict
from pathlib import Path

import polars as pl
import pytest

import gpuscope

MIB = 2**20
DATA = Path(__file__).parent / "data"
FINAL = ["final_requested_bytes", "final_allocated_bytes", "final_reserved_bytes"]
FRAMES = [{"name": "step", "filename": "job.py", "line": 7}]
BASE = 2**63 + 4096


@pytest.fixture
def load(tmp_path):
    def read(content, protocol=4):
        path = tmp_path / f"{len(os.listdir(tmp_path))}.pickle"
        path.write_bytes(content if isinstance(content, bytes) else pickle.dumps(content, protocol))
        return gpuscope.load(path)

    return read


def entry(action, address, size, **more):
    return {"action": action, "addr": address, "size": size, "stream": 0, "frames": FRAMES, **more}


def segment(address, *blocks, **more):
    """Each block is a size and a request, or None if it is free."""
    made, at = [], address
    for size, requested in blocks:
        state = "inactive" if requested is None else "active_allocated"
        made.append({"address": at, "size": size, "requested_size": requested or 1, "state": state})
        at += size
    return {"device": 0, "address": address, "total_size": at - address, "blocks": made, **more}


def codes(trace):
    return dict(trace.diagnostics.select("code", "count").collect().rows())


@pytest.mark.parametrize("protocol", range(2, 6))
def test_a_history_that_starts_mid_run_in_every_protocol(load, protocol):
    history = [
        entry("free_requested", BASE + 5 * MIB, 14 * MIB + 1, time_us=10),
        entry("free_completed", BASE + 5 * MIB, 14 * MIB + 1, time_us=10),
        entry("snapshot", 0, 0, time_us=11),
        entry("alloc", BASE + 5 * MIB, 2 * MIB - 9, time_us=12),
    ]
    blocks = [(5 * MIB, 5 * MIB), (2 * MIB, 2 * MIB - 9), (13 * MIB, None)]
    marks = [{"stage": "START", "name": "step", "device": 0, "time_us": 11}]
    snapshot = {"segments": [segment(BASE, *blocks)], "device_traces": [history, []]}
    trace = load({**snapshot, "external_annotations": marks, "other": (1.5, None, 2**70)}, protocol)
    summary = trace.memory_summary()
    assert summary.select(FINAL).rows() == [(7 * MIB - 9, 7 * MIB, 20 * MIB)]
    assert summary["peak_allocated_bytes"].item() == 20 * MIB
    live = trace.memory_at(12_000).select("start_ns", "call_site")
    assert live.rows() == [(9_999, None), (12_000, "job.py:7 (step)")]
    assert trace.ranges.select("start_ns", "end_ns").collect().rows() == [(11_000, 12_000)]
    assert codes(trace)["snapshot-free-without-alloc"] == 1
    replay = trace.replay().row(0, named=True)
    assert (replay["estimate"], replay["match_share"]) == (True, 1.0)


def test_the_old_layout_with_no_clock(load):
    history = [{"real_size": 100, "addr": 4096 + 1024, "frames": FRAMES}]
    blocks = [
        {"size": 1024, "state": "inactive"},
        {"size": 512, "state": "active_allocated", "history": history},
    ]
    segments = [{"device": 1, "address": 4096, "total_size": 1536, "stream": 0, "blocks": blocks}]
    for snapshot in (
        segments,
        {"segments": segments},
        {"segments": segments, "device_traces": [[]]},
    ):
        trace = load(snapshot)
        found = trace.memory_at().select("address", "requested_bytes", "call_site", "device")
        assert found.rows() == [(5120, 100, "job.py:7 (step)", 1)]
        assert "no-clock" in codes(trace)


def test_the_final_state_is_believed_over_the_history(load):
    history = [entry("segment_alloc", 0, 2 * MIB), entry("alloc", 0, 10), entry("unheard_of", 0, 0)]
    pooled = segment(4 * MIB, (512, 3), (2 * MIB - 512, None), segment_pool_id=(0, 1))
    trace = load({"segments": [pooled], "device_traces": [history]})
    assert trace.memory_summary().select(FINAL).rows() == [(3, 512, 2 * MIB)]
    assert trace.memory_at(99)["pool"].to_list() == [1]
    assert codes(trace).items() >= {"snapshot-history-differs": 2, "snapshot-bad-entry": 1}.items()


@pytest.mark.parametrize("name", ["gpt-cap7500-default", "gpt-cap6000-expandable"])
def test_any_tail_of_a_real_history_gives_the_same_end(load, name):
    snapshot = pickle.loads(gzip.decompress((DATA / f"{name}.pickle.gz").read_bytes()))
    whole, history = load(snapshot), snapshot["device_traces"][0]
    for start in (1, 200, 411, len(history) - 3, len(history)):
        tail = load({**snapshot, "device_traces": [history[start:]]})
        assert tail.memory_summary().select(FINAL).equals(whole.memory_summary().select(FINAL))
        assert "snapshot-history-differs" not in codes(tail)


def test_an_older_block_keeps_the_remainder_that_the_history_shows_it_had(load):
    history = [
        entry("alloc", 5 * MIB, 2 * MIB),
        entry("free_completed", 0, 4 * MIB + 1),
        entry("free_completed", 5 * MIB, 2 * MIB),
    ]
    trace = load({"segments": [segment(0, (20 * MIB, None))], "device_traces": [history]})
    assert trace.memory_at()["size_bytes"].to_list() == [5 * MIB, 2 * MIB]
    assert trace.replay()["match_share"].item() == 1


@pytest.mark.parametrize("size", [130_674 << 30, 200_000 << 30, 2**63 - 1, 2**64 - 512])
def test_a_failed_request_of_any_size_is_kept(load, size):
    failure = {"action": "oom", "size": size, "device_free": 900 * MIB, "frames": FRAMES}
    trace = load({"segments": [segment(0, (20 * MIB, 20 * MIB))], "device_traces": [[failure]]})
    found = trace.explain_oom().row(0, named=True)
    assert (found["request_bytes"], found["fatal"]) == (min(size, 2**63 - 1), True)
    assert (found["cause"], found["call_site"]) == ("capacity", "job.py:7 (step)")
    assert "Check the shape" in found["advice"]
    assert not trace.memory_advice()["fits"].any()
    assert trace.findings()["rule"].to_list() == ["out-of-memory"]


@pytest.mark.parametrize("in_use", [False, True])
def test_no_setting_frees_a_graphs_pool_that_is_older_than_the_history(load, in_use):
    blocks = [(20 * MIB, 20 * MIB if in_use else None), (780 * MIB, None)]
    segments = [segment(0, *blocks, segment_pool_id=(0, 1)), segment(BASE, (90 * MIB, 90 * MIB))]
    failure = {"action": "oom", "size": 200 * MIB, "device_free": 50 * MIB}
    trace = load({"segments": segments, "device_traces": [[failure]]})
    assert trace.explain_oom().select("cause", "settings").rows() == [("other_pool", None)]
    assert not trace.memory_advice()["fits"].any()


def test_entries_and_values_that_a_pickle_shares(load):
    pair = [entry("alloc", 0, 512, frames=FRAMES * 3), entry("free_completed", 0, 512)]
    snapshot = {"segments": [segment(0, (2 * MIB, None))], "device_traces": [pair * 1500]}
    trace = load(snapshot)
    live = trace.liveness().collect()
    assert trace.stacks.filter(stack=live["stack"][0]).collect()["line"].to_list() == [7] * 3
    assert live["call_site"].to_list() == ["job.py:7 (step)"] * 1500


class Hostile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("protocol", range(2, 6))
def test_a_pickle_that_names_code_is_refused(load, tmp_path, protocol):
    with pytest.raises(gpuscope.ReadError, match=r"names a class or function \(.*mkdir"):
        load({"segments": [Hostile(str(tmp_path / "ran"))]}, protocol)
    assert not (tmp_path / "ran").exists()
    with pytest.raises(gpuscope.ReadError, match="OrderedDict"):
        load(OrderedDict(segments=[]), protocol)


def wrappers():
    """Distinct tuples, of about a byte each."""
    return b"".join(b"M" + n.to_bytes(2, "little") + b"\x85" * 60 + b"0" for n in range(8000))


def repeating():
    wide = {"address": 0, "total_size": 512, "blocks": [{"size": 0}] * 5000}
    return pickle.dumps({"segments": [wide] * 5000})


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (pickle.dumps({"segments": [segment(0, (512, 1))]})[:-9], "cut short"),
        (pickle.dumps({"weights": [1.0]}), "not a PyTorch memory snapshot"),
        (b"\x80\x04" + b"]" * 100 + b"a" * 99 + b".", "nested over 64"),
        (b"\x80\x04" + b"(" * 100, "nested over 64"),
        (b"\x80\x04\x8d" + (2**62).to_bytes(8, "little"), "string of over 16 MiB"),
        (b"\x80\x04\x8b\xff\xff\xff\x7f", "integer of over 256 bytes"),
        (b"\x80\x04Nr\xff\xff\xff\x7f.", "memo slot"),
        (b"\x80\x04h\x05.", "empty memo slot"),
        (b"\x80\x04" + b"N" * (2**20 + 1), "1,048,576 values"),
        (b"\x80\x04" + wrappers(), "over 16 times"),
        (b"\x80\x04Na.", "no container"),
        (repeating(), "over and over"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_pickle_is_refused_with_its_cause(load, content, cause):
    with pytest.raises(gpuscope.ReadError, match=rf"0\.pickle.*{cause}"):
        load(content)


def test_public_snapshots_give_their_manifests_figures(shared):
    folder = shared / "data/public"
    manifest = json.loads((folder / "manifest.json").read_text())
    files = manifest if isinstance(manifest, list) else manifest["files"]
    truths = {one["file"]: one["truth"] for one in files if one["file"].startswith("snapshot/")}
    assert truths
    for name, truth in truths.items():
        trace = gpuscope.load(folder / name)
        expected = tuple(truth[column.removeprefix("final_")] for column in FINAL)
        assert trace.memory_summary().select(FINAL).rows() == [expected]
        assert codes(trace).get("snapshot-free-without-alloc", 0) == truth["frees_without_alloc"]
        end = trace.memory_map(trace.span_ns[1])
        assert end["segment_address"].n_unique() == truth["segment_count"]
        assert (end["state"] == "live").sum() == truth["block_states"]["active_allocated"]
        if truth["block_size_sum"] == truth["reserved_bytes"]:
            gaps = end.filter(pl.col("state") == "free")["size_bytes"]
            assert gaps.len() == truth["block_states"]["inactive"]
            assert gaps.max() == truth["largest_free_block"]
        else:
            assert "snapshot-inconsistent" in codes(trace)
