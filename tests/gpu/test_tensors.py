"""Recordings of real pools against their own statistics. record_tensors.py makes them."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest

import gpuscope
from gpuscope.errors import DamagedTraceWarning

pytestmark = pytest.mark.gpu

JOBS = Path(__file__).parent / "jobs"
KINDS = ["requested", "allocated", "reserved"]


@pytest.fixture(scope="module")
def tensor_recordings(tmp_path_factory):
    if given := os.environ.get("GPUSCOPE_TEST_RECORDINGS"):
        return Path(given)
    folder = tmp_path_factory.mktemp("tensors")
    subprocess.run([sys.executable, JOBS.parent / "record_tensors.py", folder], check=True)
    return folder


@pytest.fixture
def outcome(tensor_recordings):
    def read(name, statuses=(0,)):
        result = json.loads((tensor_recordings / f"tensors_{name}.json").read_text())
        assert result["status"] in statuses, result["stderr"]
        return json.loads(result["stdout"] or "null")

    return read


@pytest.fixture
def load(tensor_recordings):
    return lambda name: gpuscope.load(tensor_recordings / f"tensors_{name}.bin")


def events(trace, layer, **equal):
    return trace.memory_events.filter(layer=layer, **equal).sort("time_ns").collect()


def metadata(trace, key):
    return trace.metadata.filter(key=key).collect()["value"].to_list()


def sites(trace, rows):
    """The comments on the job's own lines that made these events, innermost frames only."""
    frames = trace.stacks.filter(pl.col("file").str.contains("jobs/tensors_")).sort("depth")
    frames = frames.unique("stack", keep="first").collect()
    found = rows.join(frames, on="stack", how="left")["file", "line"].unique().rows()
    texts = [(JOBS / Path(file).name).read_text().splitlines()[line - 1] for file, line in found]
    return {text.replace("//", "#").partition("# ")[2] for text in texts}


def assert_summary(trace, expected):
    summary = trace.memory_summary().row(0, named=True)
    names = [name for name in expected if name.startswith(("peak_", "final_"))]
    assert {name: summary[name] for name in names} == {name: expected[name] for name in names}


@pytest.mark.parametrize(
    "name", ["default", "expandable", "split", "capped", "isolated", "compiled", "broken", "trees"]
)
def test_peaks_and_totals_equal_memory_stats(outcome, load, name):
    stats, trace = outcome(name), load(name)
    assert_summary(trace, stats)
    blocks = events(trace, "pytorch", action="alloc")
    growth = events(trace, "pytorch").filter(
        pl.col("action").is_in(["segment_alloc", "segment_map"])
    )
    totals = [
        blocks["requested_bytes"].sum(),
        blocks["size_bytes"].sum(),
        growth["size_bytes"].sum(),
    ]
    assert totals == [stats[f"total_{kind}_bytes"] for kind in KINDS]
    assert blocks.height == stats["allocations"]
    assert {"batch", "backward"} <= sites(trace, blocks)
    assert stats["history"] == []


def test_settings_streams_and_private_pools(outcome, load):
    assert metadata(load("expandable"), "allocator_settings") == ["expandable_segments:True"]
    assert metadata(load("split"), "allocator_settings") == [
        "max_split_size_mb:24",
        "roundup_power2_divisions:[1:2,8:8,>:4]",
    ]
    assert metadata(load("capped"), "capacity_bytes") == [
        str(int(0.004 * outcome("capped")["device_bytes"]))
    ]
    rows = events(load("default"), "pytorch")
    assert rows.filter(action="free_requested").height >= 40
    assert rows["stream"].n_unique() == 3
    assert rows["pool"].drop_nulls().unique().to_list() == [1]


def test_the_drivers_allocations_have_python_stacks_too(load):
    trace = load("default")
    segments = events(trace, "pytorch", action="segment_alloc")
    driver = events(trace, "driver", action="alloc").join(segments, on="address", how="semi")
    assert driver["stack"].to_list() == segments["stack"].to_list()


def test_the_jobs_own_history_is_unchanged_and_agrees(outcome, load):
    history, trace = outcome("history")["history"], load("history")
    assert history == outcome("history_plain")["history"]
    theirs = [(size, frames) for action, size, frames in history if action == "alloc"]
    stacks = trace.stacks.sort("depth").collect().partition_by("stack", as_dict=True)
    ours = events(trace, "pytorch", action="alloc")["requested_bytes", "stack"].rows()
    for (size, frames), (requested, stack) in zip(theirs, ours, strict=True):
        assert size == requested
        # PyTorch has no frames for the backward pass.
        assert frames in ([], list(map(list, stacks[stack,]["function", "line"].rows())))


def test_an_uncaught_failure(outcome, load):
    stats, trace = outcome("oom", [1]), load("oom")
    assert_summary(trace, stats)
    failures = events(trace, "pytorch", action="oom")
    assert failures["size_bytes"].to_list() == [100_000_256]
    assert 0 < failures["device_free_bytes"].item() < stats["device_bytes"]
    assert sites(trace, failures) == {"fatal"}
    assert metadata(trace, "capacity_bytes") == [str(int(0.02 * stats["device_bytes"]))]
    assert metadata(trace, "fatal_error") == ["OutOfMemoryError"]


def test_sigkill_loses_under_two_seconds(outcome, load):
    stats = outcome("kill", [-signal.SIGKILL, 128 + signal.SIGKILL])
    with pytest.warns(DamagedTraceWarning):
        trace = load("kill")
    assert stats["time_ns"] - events(trace, "pytorch")["time_ns"].max() < 2e9


def test_a_long_run_loses_nothing_and_its_memory_is_flat(outcome, load):
    result = outcome("long")
    counts = load("long").memory_events.filter(layer="pytorch").group_by("action").len().collect()
    assert counts.filter(action="alloc")["len"].item() == result["allocations"]
    assert counts.filter(action="free")["len"].item() == result["allocations"]
    assert result["resident_bytes"][-1] - result["resident_bytes"][2] < 20e6


def test_recordings_from_inside(outcome, load):
    for name, stats in zip(["first", "second"], outcome("twice"), strict=True):
        assert_summary(load(name), stats)
        assert metadata(load(name), "history") == ["partial"]
        assert len(metadata(load(name), "capacity_bytes")) == 1


def test_kernels_fall_in_operators_and_modules(outcome, load):
    outcome("operators")
    trace = load("operators")
    ranges = trace.ranges.collect()
    counts = dict(ranges.group_by("name").len().rows())
    for name in ["forward", "Sequential", "Sequential.1", "aten::gelu", "GeluBackward0"]:
        assert counts[name] == 40
    launches = trace.api_calls.join(trace.kernels, on="correlation", how="semi").collect()
    operators = ranges.filter(kind="operator").rename({"start_ns": "begin", "end_ns": "end"})
    inside = launches.join_where(
        operators,
        pl.col("start_ns") >= pl.col("begin"),
        pl.col("end_ns") <= pl.col("end"),
        pl.col("thread") == pl.col("thread_right"),
    )
    assert inside["correlation"].n_unique() == trace.kernels.collect().height


def test_the_stream_ordered_backend_is_left_to_the_driver(outcome, load):
    outcome("async")
    trace = load("async")
    assert events(trace, "pytorch").is_empty()
    assert sites(trace, events(trace, "driver", action="alloc", size_bytes=12345 * 512)) == {
        "tensor"
    }


def test_cupy(outcome, load):
    result, trace = outcome("cupy", [1]), load("cupy")
    assert not result["has_torch"]
    assert_summary(trace, result)
    assert sites(trace, events(trace, "cupy", action="alloc")) == {"array"}
    assert events(trace, "cupy", action="oom")["size_bytes"].to_list() == [1 << 30]
    assert metadata(trace, "capacity_bytes") == [str(64 << 20)]


def test_a_pool_in_cuda_has_source_lines(outcome, load):
    outcome("pool")
    trace = load("pool")
    blocks = events(trace, "arena", action="alloc")
    assert blocks["size_bytes", "requested_bytes"].rows() == [(4096, 4000), (1 << 20, 1 << 20)]
    assert sites(trace, blocks[0]) == {"block"}
    segment = events(trace, "driver", action="alloc", size_bytes=8 << 20)
    assert sites(trace, segment) == {"segment"}
    innermost = trace.stacks.filter(stack=segment["stack"].item(), depth=0).collect()
    assert innermost["function"].item().startswith("reserve")
