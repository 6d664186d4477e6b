"""Each rule on operators finds its fault, saves what its fix does, and is silent after it."""

from pathlib import Path

import polars as pl
import pytest
from made_up import US
from made_up_model import trained

import gpuscope
from gpuscope._findings.operators import RULES

SLOW_KERNEL = "cutlass_75_tensorop_bf16_s1688gemm_bf16_128x128_tn_align1"
HIDDEN = [8192, 4096]


def head(job, mended, vocabulary=50257):
    with job.inside("Net"), job.inside("Net.head"):
        if mended:
            job.matmul(8192, 50304, 768)
        else:
            job.matmul(8192, vocabulary, 768, 50, SLOW_KERNEL)


def attention(job, mended, tokens=2048):
    with job.inside("Net"), job.inside("Net.attention"):
        job.matmul(8192, 3072, 1024)
        if mended:
            ns = 4 * 64 * tokens**2 * 64 / 110e3
            heads = [[4, 16, tokens, 64]] * 3
            job.operator("_flash_attention_forward", heads, {"flash_fwd_kernel": ns})
        else:
            job.matmul(tokens, tokens, 64, 40, SLOW_KERNEL, batch=64)
            for name in ("mul", "add", "tanh", "_softmax"):
                job.stream(name, [4, 16, tokens, tokens])
            job.matmul(tokens, 64, tokens, 40, SLOW_KERNEL, batch=64)
        job.matmul(8192, 1024, 1024)


def activation(job, mended):
    with job.inside("Net"), job.inside("Net.act"):
        for name in ["gelu"] if mended else ["pow", "mul", "add", "tanh", "mul"]:
            job.stream(name, HIDDEN)


def optimizer(job, mended):
    passes = {"mul_": 2, "lerp_": 3, "addcmul_": 3, "sqrt": 2, "div_": 2, "addcdiv_": 4}
    passes = {"_fused_adamw_": 7} if mended else {f"_foreach_{k}": v for k, v in passes.items()}
    with job.inside("Optimizer.step#AdamW.step", "annotation"):
        for name, count in passes.items():
            job.operator(name, [[]], {f"multi_tensor_apply_kernel<{name}>": count * 100 * US})


def float32(job, mended):
    rate, kernel = (100, "cutlass_80_tensorop_s1688gemm_tf32") if mended else (17, "ampere_sgemm")
    job.matmul(4096, 4096, 4096, rate, kernel, dtype="float32")


def convolution(job, mended):
    kernels = {"sm80_xmma_fprop_implicit_gemm": 300 * US}
    if not mended:
        kernels = {"cudnn::nchwToNhwcKernel": 90 * US} | kernels | {"nhwcToNchwKernel": 80 * US}
    job.operator("cudnn_convolution", [[128, 64, 56, 56], [64, 64, 3, 3]], kernels)


FAULTS = {
    "unaligned-matmul": (head, "Net.head"),
    "unfused-attention": (attention, "Net.attention"),
    "unfused-elementwise": (activation, "Net.act"),
    "unfused-optimizer": (optimizer, "optimizer"),
    "fp32-matmul": (float32, "float32 matmuls"),
    "layout-conversions": (convolution, "convolutions"),
}


def advice(trace):
    return trace.findings().filter(pl.col("rule").is_in(RULES))


def step_ns(trace):
    return trace.step_summary()["mean_ns"].item()


@pytest.mark.parametrize("rule", RULES)
def test_a_rule_saves_what_its_fix_does(rule):
    step, subject = FAULTS[rule]
    faulty, mended = (trained(lambda job, x=x: step(job, x)) for x in (False, True))
    (found,) = advice(faulty).to_dicts()
    assert (found["rule"], found["subject"]) == (rule, subject)
    saved_ns = found["step_ns"] - found["fixed_step_ns"]
    assert saved_ns == pytest.approx(step_ns(faulty) - step_ns(mended), rel=0.1)
    assert found["saving_low_ns"] < found["saving_ns"] <= found["saving_high_ns"]
    assert advice(mended).is_empty()


def test_the_savings_of_all_rules_add_up():
    def every(mended):
        return trained(lambda job: [step(job, mended) for step, _ in FAULTS.values()])

    found = advice(faulty := every(False))
    saved_ns = (found["step_ns"] - found["fixed_step_ns"]).sum()
    assert found.height >= 4
    assert saved_ns == pytest.approx(step_ns(faulty) - step_ns(every(True)), rel=0.1)


def test_unaligned_attention_is_only_unfused():
    found = advice(trained(lambda job: attention(job, False, tokens=2047)))
    assert found["rule"].to_list() == ["unfused-attention"]


def test_the_fix_names_the_size_and_its_padding():
    fix = advice(trained(lambda job: head(job, False, 32001)))["fix"].item()
    assert "32,001 to 32,064" in fix


@pytest.mark.parametrize(
    "step",
    [
        lambda job: job.matmul(8191, 4096, 4096, 60),
        lambda job: job.matmul(4096, 4096, 8191, 60),
        lambda job: job.matmul(8192, 4097, 4096, 190),
        lambda job: job.matmul(1, 32768, 8192, 0.5, "gemv", dtype="float32"),
        lambda job: [job.stream("add_", HIDDEN, 2) for _ in range(9)],
        lambda job: [job.stream("copy_", HIDDEN, 2) for _ in range(9)],
        lambda job: [(job.stream("mul", HIDDEN), job.matmul(512, 512, 512)) for _ in range(9)],
        lambda job: [job.matmul(8192, 8192, 1024), job.stream("_softmax", [8192, 8192])],
    ],
    ids=[
        "odd rows",
        "odd batch in a weight's gradient",
        "odd but fast",
        "float32 bound by memory",
        "accumulation",
        "casts",
        "no chain",
        "a classifier's softmax",
    ],
)
def test_what_only_looks_like_a_fault(step):
    assert advice(trained(step)).is_empty()


def test_a_rule_cannot_pass_a_trace_without_operators(cli):
    done = cli(
        "check", Path(__file__).parents[2] / "examples/before.bin", "--fail-on", "unaligned-matmul"
    )
    assert (done.returncode, "no operators" in done.stderr) == (2, True)


def test_eager_attention_in_a_public_trace(shared):
    found = advice(gpuscope.load(shared / "data/public/operators/timesformer_h100.json.gz"))
    assert found["rule"][0] == "unfused-attention"
    # The GPU works for 158 ms of a step of 382 ms, and the rest is the host's.
    assert "That takes 136 ms a step" in found["message"][0]
    assert 0.6 < found["saving_ns"][0] / 158e6 < 0.85
    assert found["step_ns"][0] - found["fixed_step_ns"][0] == pytest.approx(found["saving_ns"][0])
    assert "unaligned-matmul" not in found["rule"]
