"""JAX's traces, and the files of other profilers, which are refused by name."""

import gzip
import json

import pytest

import gpuscope

XPLANE = b"\n\x90\x01\x12\t/host:CPU\x1a\x05"


def rows(table, *columns):
    return table.select(columns).collect().rows()


def chrome(*events):
    return json.dumps({"traceEvents": [{"ph": "X", "ts": 1, "dur": 1, **e} for e in events]})


def test_every_table_is_filled(sample, write, warnings_of):
    trace = gpuscope.load(write(sample("jax.json")))
    assert warnings_of(trace) == {}
    columns = ("start_ns", "name", "device", "stream", "grid_y", "shared_memory_bytes", "graph")
    assert rows(trace.kernels, *columns) == [
        (1_000_001, "gemm_fusion", 1, 13, 2, 48, None),
        (1_904_000, "loop_add_fusion", 1, 13, None, None, 9),
    ]
    assert rows(trace.copies, "kind", "size_bytes", "stream", "pageable") == [
        ("h2d", 64, 14, False),
        ("set", 128, 13, None),
    ]
    assert rows(trace.api_calls, "thread", "correlation") == [(11, 2)]
    assert rows(trace.ranges, "kind") == [("python",), ("annotation",)]
    assert rows(trace.table("coverage"), "start_ns", "end_ns") == [(900_000, 2_000_000)]


def test_a_capture_is_read_once_and_two_are_two_runs(sample, tmp_path, warnings_of):
    def capture(name, text):
        folder = tmp_path / "plugins/profile" / name
        folder.mkdir(parents=True)
        (folder / "box.xplane.pb").write_bytes(XPLANE)
        for file in ("box.trace.json.gz", "perfetto_trace.json.gz"):
            (folder / file).write_bytes(gzip.compress(text.encode()))

    capture("2026_01_01", sample("jax.json"))
    trace = gpuscope.load(tmp_path)
    assert (trace.ranks, trace.row_counts()["kernels"], warnings_of(trace)) == ([0], 2, {})
    capture("2026_01_02", sample("jax.json").replace("96.0", "97.0"))
    with pytest.raises(gpuscope.ReadError, match="2 different runs"):
        gpuscope.load(tmp_path)


def test_work_on_another_device_is_refused(sample, write):
    text = sample("jax.json").replace("GPU:1", "TPU:0")
    with pytest.raises(gpuscope.ReadError, match="JAX or TensorFlow"):
        gpuscope.load(write(text))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (XPLANE, "XPlane"),
        (chrome({"name": "k", "pid": 6, "args": {"BeginNs": "1"}}), "rocprof"),
        ('{"rocprofiler-sdk-tool": [{}]}', "rocprof"),
        ('"Kind","Agent_Id","Kernel_Name","Start_Timestamp"\n', "rocprof"),
        ('"Domain","Function","Thread_Id","Start_Timestamp"\n', "rocprofv3"),
        ('"Name","Calls","TotalDurationNs","AverageNs"\n', "rocprofv3"),
        ("Time (%),Total Time (ms),Instances,Name\n", "nsys stats"),
        ("Total (MB),Count,Avg (MB),StdDev (MB),Operation\n", "nsys stats"),
        ("Start (ns),Duration (ns),CorrId,GrdX,Name\n", "nsys stats"),
        ("PID,TID,DevId,Count,TStdDev (ns),API Name,Kernel Name\n", "nsys stats"),
        (chrome({"cat": "Op", "name": "MatMul"}), "TensorFlow"),
        (chrome({"cat": "gpu_op", "name": "k"}), "Chrome trace"),
        (chrome({"cat": "cpu_op", "name": "mm"}, {"cat": "kernel", "ph": "B"}), "Chrome trace"),
        (chrome({"cat": "cpu_op", "name": "mm"}, {"cat": "new", "args": {"stream": 7}}), "Chrome"),
    ],
    ids=lambda value: value if len(value) < 13 else "",
)
def test_unreadable_gpu_work_is_refused_by_name(content, cause, write, tmp_path):
    write("notes", "README")
    for path in (write(content, "puzzle"), tmp_path):
        with pytest.raises(gpuscope.ReadError, match=f"puzzle.*{cause}"):
            gpuscope.load(path)


def test_unknown_work_beside_kernels_is_a_warning(write, warnings_of):
    text = chrome({"cat": "kernel", "name": "k"}, {"cat": "new", "args": {"stream": 7}})
    assert warnings_of(gpuscope.load(write(text))) == {"unread-work": 1}


def test_only_a_missing_duration_is_an_instant(sample, write, warnings_of):
    content = json.loads(sample("jax.json"))
    kernel = next(it for it in content["traceEvents"] if "kernel_details" in it.get("args", ()))
    kernel["dur"] = float("nan")
    trace = gpuscope.load(write(json.dumps(content)))
    assert rows(trace.kernels, "name") == [("loop_add_fusion",)]
    assert warnings_of(trace) == {"bad-time": 1}
