"""What people see of operators and modules, on the example and on made-up jobs."""

import json
from pathlib import Path

import polars as pl
import pytest
from made_up_model import trained

import gpuscope
from gpuscope.reports import operators, steps

EXAMPLES = Path(__file__).parents[2] / "examples"
EXAMPLE = EXAMPLES / "gpt2-train.bin"
TOKENS, WIDTH, VOCABULARY = 16 * 1024, 768, 50257


def test_the_tree_of_the_example():
    trace = gpuscope.load(EXAMPLE)
    tree = operators.modules(trace).frame
    assert tree["layer"].to_list()[:3] == ["GPT2", "│ blocks", "│ │ blocks.*"]
    assert tree.filter(depth=0)["share"].sum() == pytest.approx(1)
    step_ns = trace.step_summary()["gpu_ns"].item()
    assert tree.filter(depth=0)["step_gpu_ns"].sum() == pytest.approx(step_ns, rel=0.01)
    head = tree.filter(module="GPT2.head").row(0, named=True)
    flops = head["flops_per_s"] * head["step_gpu_ns"] / 1e9
    assert flops == pytest.approx(6 * TOKENS * WIDTH * VOCABULARY, rel=0.01)
    # The logits, and the input and the weight that autocast made, all in 16 bits.
    kept = 2 * (TOKENS * VOCABULARY + TOKENS * WIDTH + WIDTH * VOCABULARY)
    assert head["kept_bytes"] == pytest.approx(kept, rel=0.01)


def test_unfolded_layers_add_up_to_the_folded_one(cli):
    def rows(*options):
        done = cli("operators", EXAMPLE, "--format=json", *options)
        return pl.DataFrame(json.loads(done.stdout)["modules"], infer_schema_length=None)

    layers = rows("--unfold").filter(pl.col("module").str.ends_with(".qkv"))
    folded = rows().filter(module="GPT2.blocks.*.qkv")
    assert layers.height == 12
    assert layers["gpu_ns", "kept_bytes"].sum().rows() == folded["gpu_ns", "kept_bytes"].rows()


def test_the_report_and_its_page(cli, tmp_path):
    printed = cli("report", EXAMPLE, "--html", tmp_path / "page.html", "--top=8").stdout
    for shown in (printed, (tmp_path / "page.html").read_text()):
        for words in (
            "MFU 16.5%",
            "Model in a step",
            "│ blocks",
            "16384x768, 768x50257",
            "carried",
        ):
            assert words in shown
    assert "aten::mm" in cli("kernels", EXAMPLE).stdout


def test_time_with_no_model_is_shown_as_such():
    trace = trained(lambda job: job.operator("mystery", [[64]], {"mystery_kernel": 1_374_000}))
    section = operators.operators(trace)
    row = section.frame.filter(name="aten::mystery").row(0, named=True)
    assert (row["roof"], row["flops"], row["step_count"]) == ("no model", None, 1)
    assert section.notes == ("50.0% of the time has no model, so its FLOPs are unknown.",)
    assert "50.0% of the GPU's time has no model" in steps.summary(trace).summary[0]


def test_a_job_without_operators_has_categories(cli):
    printed = cli("operators", EXAMPLES / "before.bin").stdout
    assert "(matmul)" in printed
    assert "There are no operators here" in printed
    assert "Operators" not in cli("report", EXAMPLES / "before.bin").stdout


def test_time_a_token(shared):
    trace = gpuscope.load(shared / "data/public/operators/vllm_decode_graph.json.gz")
    assert "352 µs a token, with 32 a step" in steps.summary(trace).summary[0]


def on_another_library(kernel, tflops):
    def step(job):
        with job.inside("Net"), job.inside("Net.head"):
            job.matmul(8192, 8192, 4096, tflops, kernel)

    return trained(step, steps=30)


def test_a_diff_pairs_operators_and_modules_whose_kernels_differ(cli, tmp_path):
    before, after = on_another_library("gemm_a", 200), on_another_library("gemm_b", 100)
    found = gpuscope.diff(before, after).filter(pl.col("kind").is_in(["operator", "module"]))
    changes = dict(found["name", "change_share"].rows())
    slower = {"aten::mm in Net.head": 1, "Net.head": 1, "Net": 2 / 3}
    same = {"aten::mm in Net.body": 0, "Net.body": 0}
    assert changes == pytest.approx(slower | same, abs=0.001)
    assert set(found.filter(verdict="worse")["name"]) == set(slower)
    paths = tmp_path / "before.bin", tmp_path / "after.bin"
    before.save(paths[0])
    after.save(paths[1])
    printed = cli("diff", *paths).stdout.partition("Time by module")[2].partition("\n\n")[0]
    assert [line.split()[-1] for line in printed.splitlines()[2:]] == ["Net.head"]
    assert cli("diff", *paths, "--fail-on", "module=50%").returncode == 1
    assert cli("diff", *paths, "--fail-on", "module=150%").returncode == 0


def test_an_elementwise_operator_is_known_by_its_data_and_not_its_weight():
    assert operators._label("aten::mul", "[[64],[8,32,64]]", "elementwise") == "mul 8x32x64"


def test_the_step_is_said_to_gain_less_only_where_the_replay_finds_so(shared):
    def gains_less(path):
        found = gpuscope.load(path).findings().filter(topic="operator")
        return set(found["message"].str.contains("The step gains less"))

    assert gains_less(EXAMPLE) == {False}
    assert gains_less(shared / "data/public/operators/qwen_h100.json.gz") == {True}


def test_time_outside_modules_that_is_beyond_64_bits(monkeypatch):
    trace = gpuscope.load(EXAMPLE)
    phases = operators._by_phase(trace).with_columns(phase_ns=1e20)
    monkeypatch.setattr(operators, "_by_phase", lambda _: phases)
    rest = operators.modules(trace).frame.filter(layer=operators.OUTSIDE)
    assert rest["gpu_ns"].item() == 2**63 - 1
