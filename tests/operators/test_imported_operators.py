"""Operators from PyTorch's profiler."""

import json

import polars as pl
import pytest

import gpuscope


def event(category, name, start, end, thread=1, **args):
    times = {"ts": start, "dur": end - start}
    return {"ph": "X", "cat": category, "name": name, "pid": 9, "tid": thread, "args": args} | times


def test_shapes_modules_and_functions(tmp_path):
    inputs = {
        "Input Dims": [[8], [4, 2], [2, 8], [], []],
        "Input type": ["c10::BFloat16"] * 3 + ["Scalar", "ScalarList"],
        "Concrete Inputs": ["", "", "", "1", "[1, 2]"],
        "Sequence number": 7,
    }
    events = [
        event("cpu_op", "aten::addmm", 20, 30, **inputs),
        # An outer range may start at the same instant, and come later in the file.
        event("cpu_op", "aten::linear", 20, 35),
        event("cpu_op", "AddmmBackward0", 50, 60, 2, **{"Sequence number": 7}),
        event("cpu_op", "aten::sum", 51, 59, 2),
        event("cuda_runtime", "cudaLaunchKernel", 22, 24, correlation=1),
        event("cuda_runtime", "cudaLaunchKernel", 52, 54, 2, correlation=2),
        event("kernel", "first", 25, 28, correlation=1, device=0),
        event("kernel", "second", 55, 57, correlation=2, device=0),
        event("python_function", "nn.Module: Net_0", 10, 40),
        event("python_function", "model.py(12): forward", 11, 39),
        event("python_function", "nn.Module: Linear_3", 12, 38),
        event("python_function", "torch/nn/modules/linear.py(124): forward", 13, 37),
    ]
    (tmp_path / "t.json").write_text(json.dumps({"traceEvents": events}, indent=1))
    trace = gpuscope.load(tmp_path / "t.json")
    stored = trace.ranges.drop_nulls("shapes").select("shapes", "dtypes", "arguments", "sequence")
    assert stored.collect().rows() == [
        ("[[8],[4,2],[2,8],[],[]]", "bfloat16,bfloat16,bfloat16,,", "|||1|[1,2]", 7)
    ]
    columns = ["name", "category", "gpu_ns", "flops", "module", "call_site"]
    assert trace.operator_summary().select(columns).rows() == [
        ("aten::addmm", "matmul", 3000, 160, "Net.Linear", "model.py:12 (forward)"),
        ("aten::sum", "reduction", 2000, None, "Net.Linear", "model.py:12 (forward)"),
    ]
    assert trace.module_summary().select("forward_ns", "backward_ns").row(1) == (3000, 2000)


@pytest.mark.parametrize("name", ["qwen_h100", "timesformer_h100"])
def test_matmuls_equal_the_published_figures(shared, name):
    folder, file = shared / "data/public", f"operators/{name}.json.gz"
    manifest = json.loads((folder / "manifest.json").read_text())
    (truth,) = (entry["truth"] for entry in manifest if entry["file"] == file)
    found = gpuscope.load(folder / file).operator_summary().filter(category="matmul")
    found = found.drop_nulls("name").sort("gpu_ns")
    expected = pl.DataFrame(truth["gemms"]).sort("gpu_ns")
    assert found.select("name", "count", "flops").rows() == (
        expected.select("name", "count", pl.col("flops_per_call") * pl.col("count")).rows()
    )
    assert found["gpu_ns"].to_list() == pytest.approx(expected["gpu_ns"].to_list(), rel=0.01)
