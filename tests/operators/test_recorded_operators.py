"""Cuts of tests/gpu/jobs/operators.py, recorded on an H100: by default, but for `every-step`."""

from pathlib import Path

import polars as pl
import pytest

import gpuscope
from gpuscope._analysis.operators import launches

# FlopCounterMode's counts for one step. It does not halve causal attention.
MATMULS, ATTENTION = 154_618_822_656 + 515_396_075_520, 25_769_803_776 + 64_424_509_440
STEP_FLOPS = pytest.approx(MATMULS + ATTENTION / 2, rel=0.001)


def load(name):
    return gpuscope.load(Path(__file__).with_name("data") / f"{name}.bin")


def usual_step(trace):
    found = launches(trace._handle, always=True).filter("steady", "is_kernel")
    most = found.filter(pl.col("launch_count") == pl.col("launch_count").max())
    return most.filter(variant=most["variant"][0]).sort("position")


@pytest.mark.parametrize("name", ["transformer", "transformer-every-step", "checkpointed"])
def test_a_steps_flops_are_pytorchs_count(name):
    step = load(name).step_summary().row(0, named=True)
    assert step["flops"] == STEP_FLOPS
    assert step["modelled_share"] > 0.95
    assert (step["hfu"] > 1.1 * step["mfu"]) == (name == "checkpointed")


def test_carried_steps_have_the_operators_of_described_ones():
    carried, described = usual_step(load("transformer")), usual_step(load("transformer-every-step"))
    columns = ["kernel", "name", "shapes", "module", "call_site", "backward"]
    assert carried[columns].rows() == described[columns].rows()
    assert carried["seen_ns"].sum() < carried["gpu_ns"].sum() / 2


def test_a_graph_has_the_layers_of_its_eager_run():
    def calls(trace, steps):
        found = trace.module_summary(fold=False).drop_nulls("flops")
        return found.select("module", pl.col("count", "flops") / steps).rows()

    eager = load("transformer-every-step")
    steps = eager.module_summary()["count"][0]
    # Three eager steps come before the capture, and forty replays after it.
    graph = load("graph")
    assert calls(graph, 43)[-1] == calls(eager, steps)[-1] == ("Transformer.head", 1, 6 * 2**35)
    assert graph.module_summary()["flops"][0] / 43 == STEP_FLOPS
    operators = graph.operator_summary()
    assert operators.drop_nulls("name")["gpu_ns"].sum() > 0.99 * operators["gpu_ns"].sum()


def test_operators_share_the_energy_of_their_kernels():
    trace = load("graph")
    found = trace.operator_summary()
    work_j = sum(trace.energy_summary()["kernel_j", "copy_j"].row(0))
    assert work_j > 0
    assert found["energy_j"].sum() == pytest.approx(work_j, rel=0.001)
    assert (found["energy_low_j"] <= found["energy_j"]).all()
    assert 0 < trace.module_summary()["energy_j"][0] < found["energy_j"].sum()


def test_decoding_has_tokens_and_no_attention_with_another_steps_cache():
    trace = load("decoding")
    assert trace.step_summary()["phase", "tokens"].rows() == [("prefill", 16 * 512), ("decode", 16)]
    decode = trace.operator_summary(steady=True).filter(phase="decode")
    assert decode.filter(category="attention").drop_nulls("shapes")["seen_share"].min() == 1
    assert decode.filter(category="matmul")["flops"].is_not_null().all()
