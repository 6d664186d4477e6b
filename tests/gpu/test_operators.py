"""The operators of a default recording, held against `--operators` and against plain runs."""

from pathlib import Path

import polars as pl
import pytest

pytestmark = pytest.mark.gpu

DESCRIPTION = "name", "shapes", "dtypes"


@pytest.fixture
def job(operator_job):
    return operator_job


def innermost(trace, events, kind):
    """Each event, with the innermost range of that kind at its `time_ns` on its `thread`."""
    first, last = events["time_ns"].min(), events["time_ns"].max()
    ranges = trace.ranges.filter(
        pl.col("start_ns") <= last, pl.col("end_ns") >= first, kind=kind
    ).collect()
    around = events.join_where(
        ranges,
        pl.col("time_ns") >= pl.col("start_ns"),
        pl.col("time_ns") <= pl.col("end_ns"),
        pl.col("thread") == pl.col("thread_right"),
    )
    inner = around.sort("depth").unique("order", keep="last")
    return events.select("order").join(inner, on="order", how="left")


def described(trace, events):
    """Each event's operator with its inputs, and its module."""
    events = events.sort("time_ns").select("time_ns", "thread").with_row_index("order")
    operators, modules = (
        innermost(trace, events, it).sort("order") for it in ("operator", "module")
    )
    return operators.select(DESCRIPTION).with_columns(module=modules["name"]).rows()


def launches(trace, step=None):
    calls = trace.api_calls.join(trace.kernels, on="correlation", how="semi")
    calls = calls.rename({"start_ns": "time_ns"}).sort("time_ns").collect()
    if step is None:
        return calls
    marks = trace.ranges.filter(name="Optimizer.step#AdamW.step").collect()["end_ns"].sort()
    return calls.filter(pl.col("time_ns").is_between(marks[step - 1], marks[step]))


@pytest.mark.parametrize("name", ["transformer", "resnet", "varying", "checkpointed"])
def test_a_window_says_what_every_step_would(job, name):
    few, every = job(f"{name}-default").trace, job(f"{name}-operators").trace
    second = described(few, launches(few, 1))
    assert second == described(every, launches(every, 1))
    assert all(shapes for _, shapes, _, _ in second)
    assert few.row_counts()["ranges"] < every.row_counts()["ranges"] / 2
    assert few.iterations().height == 40


def test_prefill_and_decode_are_both_described(job):
    few, every = job("decoding-default").trace, job("decoding-operators").trace
    first = described(few, launches(few)[:100])
    assert first == described(every, launches(every)[:100])
    heads = [shapes for _, shapes, _, module in first if module == "Transformer.head"]
    assert heads == ["[[8192,512],[512,8192]]", "[[16,512],[512,8192]]"]


def test_a_backward_node_leads_to_its_forward_operators_line(job):
    trace = job("transformer-default").trace
    ranges = trace.ranges.sort("start_ns").collect()
    node = ranges.filter(name="autograd::engine::evaluate_function: AddmmBackward0")[-1]
    forward = ranges.filter(name="aten::addmm", sequence=node["sequence"].item()).row(
        named=True, index=0
    )
    assert forward["shapes"] == "[[1536],[8192,512],[512,1536],[],[]]"
    outer = ranges.filter(pl.col("start_ns") <= forward["start_ns"], pl.col("stack").is_not_null())
    frames = trace.stacks.filter(stack=outer["stack"][-1]).sort("depth").collect()
    own = frames.filter(pl.col("file").cast(str).str.ends_with("operators.py"))
    source = (Path(__file__).parent / "jobs/operators.py").read_text().splitlines()
    assert source[own["line"][0] - 1].endswith("# qkv")


def test_a_graphs_kernels_have_the_operators_of_an_eager_step(job):
    trace, eager = job("graph-default").trace, job("transformer-operators").trace
    kernels = trace.kernels.filter(pl.col("graph").is_not_null()).select("node").unique()
    nodes = kernels.join(trace.graph_nodes, on="node").collect()
    assert described(trace, nodes) == described(eager, launches(eager, 5))
    assert trace.iterations().height >= 40


def test_the_compilers_own_graphs_are_described(job):
    trace = job("reduced-default").trace
    kernels = trace.kernels.filter(pl.col("graph").is_not_null()).select("node", "name").unique()
    nodes = kernels.join(trace.graph_nodes, on="node").sort("time_ns").collect()
    assert nodes.height == kernels.collect().height
    for kernel, (operator, *_) in zip(nodes["name"], described(trace, nodes), strict=True):
        expected = "CompiledFunction" if kernel.startswith("triton_") else "aten::"
        assert operator.startswith(expected), kernel


@pytest.mark.parametrize("name", ["compiled", "reduced", "partly_compiled", "profiled"])
def test_the_job_compiles_and_computes_what_it_does_alone(job, name):
    ours, plain = job(f"{name}-default").said, job(f"{name}-plain").said
    assert ours["compiles"] == plain["compiles"]
    assert ours["profiled_matmuls"] == plain["profiled_matmuls"]
    # Attention's backward pass adds in no fixed order.
    assert ours["losses"][0] == plain["losses"][0]
    assert ours["losses"] == pytest.approx(plain["losses"], abs=0.01)


def test_odd_inputs_have_their_shapes_or_none(job):
    seen = set(job("odd-default").trace.ranges.select(DESCRIPTION).collect().rows())
    assert seen >= {
        ("aten::relu", None, None),
        ("aten::sum", "[[1,2,1,2,1,2,3],[],[],[]]", "float16,,,"),
        ("aten::t", "[[4,4]]", "float8_e4m3fn"),
        ("aten::cat", "[[[4,4],[0,4],[1,4]],[]]", "float32,"),
    }
