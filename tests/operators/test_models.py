"""Each model against a count made by hand, or by enumeration."""

import itertools
import math
import random

import pytest

from gpuscope._analysis.kernels.gpus import Gpu
from gpuscope._analysis.operators import models, modules


def cost(name, shapes, arguments=(), dtype="bfloat16"):
    """`arguments` are by position."""
    values = "|".join(str(dict(arguments).get(at, "")) for at in range(20)).replace(" ", "")
    dtypes = ",".join(dtype if shape else "" for shape in shapes)
    name = name if "::" in name else f"aten::{name}"
    return models.cost(name, str(shapes).replace(" ", ""), dtypes, values)


@pytest.mark.parametrize(
    ("name", "shapes", "flops", "elements"),
    [
        ("mm", [[3, 5], [5, 7]], 210, 15 + 35 + 21),
        ("addmm", [[7], [3, 5], [5, 7], [], []], 231, 7 + 15 + 35 + 21),
        ("bmm", [[2, 3, 5], [2, 5, 7]], 420, 30 + 70 + 42),
        ("baddbmm", [[2, 3, 7], [2, 3, 5], [2, 5, 7]], 462, 42 + 30 + 70 + 42),
        ("mv", [[3, 5], [5]], 30, 15 + 5 + 3),
        ("dot", [[5], [5]], 10, 11),
        ("linear", [[2, 3, 5], [7, 5], []], 420, 30 + 35 + 42),
        ("_grouped_mm", [[12, 5], [4, 5, 7], [4]], 840, 60 + 140 + 84),
        ("_grouped_mm", [[4, 3, 5], [4, 5, 7]], 840, 60 + 140 + 84),
        ("add", [[4, 1], [8], []], 32, 4 + 8 + 32),
        ("mul_", [[4, 8], []], 32, 64),
        ("gelu_backward", [[32], [32]], 256, 96),
        ("sigmoid_", [[32]], 256, 64),
        ("normal_", [[32], []], 256, 32),
        ("flip", [[4, 8], []], 0, 64),
        ("gather", [[100, 8], [], [4, 8]], 0, 64),
        ("sum", [[4, 8], []], 32, 32),
        ("_softmax", [[4, 8], [], []], 160, 64),
        ("native_layer_norm", [[4, 8], [], [8], [8], []], 224, 80),
        ("copy_", [[4, 8], [8], []], 0, 40),
        ("cat", [[[4, 8], [1, 8]], []], 0, 80),
        ("fill_", [[32], []], 0, 32),
        ("_foreach_add_", [[[4], [8]], [[4], [8]], []], 12, 36),
    ],
)
def test_flops_and_bytes(name, shapes, flops, elements):
    found = cost(name, shapes)
    assert (found.flops, found.read_bytes + found.written_bytes) == (flops, 2 * elements)


@pytest.mark.parametrize(
    ("name", "arguments", "flops", "written"),
    [
        ("avg_pool2d", {1: [2], 2: []}, 384, 96),
        ("max_pool2d_with_indices", {1: [3, 3], 2: [2, 2]}, 9 * 96, 96 + 4 * 96),
        ("upsample_bilinear2d", {1: [16, 16]}, 1536, 1536),
        ("_fft_c2c", {1: [2, 3]}, 5 * 6 * 384, 384),
    ],
)
def test_work_that_follows_from_arguments(name, arguments, flops, written):
    assert cost(name, [[2, 3, 8, 8], []], arguments)[:3] == (flops, 2 * 384, 2 * written)


def test_fp8_is_read_as_bytes():
    found = cost("_scaled_mm", [[16, 32], [32, 64], [], [], []], dtype="float8_e4m3fn")
    assert found[:3] == (2 * 16 * 32 * 64, 16 * 32 + 32 * 64, 2 * 16 * 64)


def test_unknown_types_leave_flops_but_no_bytes():
    found = models.cost("aten::mm", "[[3,5],[5,7]]", None, None)
    assert found.flops == 210
    assert math.isnan(found.read_bytes)


@pytest.mark.parametrize("seed", range(20))
def test_convolutions_against_enumeration(seed):
    rng = random.Random(seed)
    groups, dimensions = rng.choice([1, 2]), rng.randint(1, 3)
    sizes, kernel, stride, padding, dilation = (
        [rng.randint(*limits) for _ in range(dimensions)]
        for limits in [(7, 12), (1, 3), (1, 3), (0, 2), (1, 2)]
    )
    outputs = [
        sum(start + d * (k - 1) < size + p for start in range(-p, size + p, s))
        for size, k, s, p, d in zip(sizes, kernel, stride, padding, dilation, strict=True)
    ]
    image, weight = [2, 4, *sizes], [6, 4 // groups, *kernel]
    flops = 2 * 2 * math.prod(outputs) * math.prod(weight)
    settings = {2: padding, 3: stride, 4: dilation}
    assert cost("cudnn_convolution", [image, weight], settings).flops == flops
    for mask in itertools.product([False, True], repeat=3):
        shapes = [[2, 6, *outputs], image, weight]
        found = cost("convolution_backward", shapes, {7: False, 10: list(mask)})
        assert found.flops == flops * sum(mask[:2])
    assert cost("cudnn_convolution_transpose", [[2, 6, *outputs], weight], {4: stride})[0] == flops


@pytest.mark.parametrize(
    ("forward", "backward", "causal_at", "heads_first"),
    [
        ("_cudnn_attention_forward", "_cudnn_attention_backward", (10, 14), True),
        ("_flash_attention_forward", "_flash_attention_backward", (8, 11), False),
        ("_efficient_attention_forward", "_efficient_attention_backward", (9, 14), False),
        ("flash_attn::_flash_attn_forward", "flash_attn::_flash_attn_backward", (5, 11), False),
    ],
)
@pytest.mark.parametrize("causal", [False, True])
def test_grouped_query_attention(forward, backward, causal_at, heads_first, causal):
    query, key = ([2, heads, 100, 64] if heads_first else [2, 100, heads, 64] for heads in (8, 2))
    flops = 4 * 2 * 8 * 100 * 100 * 64 / (1 + causal)
    assert cost(forward, [query, key, key], {causal_at[0]: causal}).flops == flops
    assert cost(backward, [query, query, key, key], {causal_at[1]: causal}).flops == 2.5 * flops


def test_a_causal_query_at_the_end_of_a_cache_sees_nearly_all_of_it():
    shapes = [[1, 1, 8, 64], [1, 1000, 8, 64], [1, 1000, 8, 64]]
    assert cost("_flash_attention_forward", shapes, {8: True}).flops == 4 * 8 * 999.5 * 64


@pytest.mark.parametrize(
    ("name", "shapes", "arguments"),
    [
        ("index", [[4, 4]], {}),
        ("mm", [[3, 5], [4, 7]], {}),
        ("add", [[3], [4]], {}),
        ("_foreach_add_", [[], []], {}),
        ("cudnn_convolution", [[1, 3, 8, 8], [4, 3, 3, 3]], {}),
        ("_flash_attention_forward", [[100, 8, 64]] * 3, {8: True}),
        ("_flash_attention_forward", [[1, 100, 8, 64]] * 3, {8: True, 11: 16}),
        ("_flash_attention_forward", [[1, 100, 8, 64]] * 3, {}),
    ],
)
def test_what_the_inputs_do_not_determine_has_no_model(name, shapes, arguments):
    assert cost(name, shapes, arguments) is None


def test_no_input_makes_a_model_raise():
    rng = random.Random(0)

    def shape():
        sizes = [rng.choice([0, 1, 2, 10**14]) for _ in range(rng.randrange(6))]
        return [sizes, sizes] if rng.random() < 0.1 else sizes

    for name in list(models._MODELS) * 40:
        one = shape()
        shapes = [one if rng.random() < 0.7 else shape() for _ in range(rng.randrange(8))]
        arguments = {at: rng.choice(["", 0, 1, -1, [0, 1, 1], "x", 1e99]) for at in range(16)}
        found = cost(name, shapes, arguments)
        assert found is None or all(isinstance(part, int | float) for part in found[:3])


@pytest.mark.parametrize(
    ("name", "tflops"),
    [
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA H200", 989),
        ("NVIDIA H20", 148),
        ("NVIDIA A100-SXM4-80GB", 312),
        ("NVIDIA A10", 125),
        ("NVIDIA L4", 121),
        ("NVIDIA RTX A4000", None),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
        (None, None),
    ],
)
def test_peaks_go_by_the_whole_name(name, tflops):
    assert Gpu(name).peak_flops_per_s("fp16") == (tflops and tflops * 1e12)


def test_the_profilers_modules_are_numbered_among_their_siblings():
    paths = ["GPT_0.Block_10.Linear_21", "GPT_0.Block_10.Linear_20", "GPT_0.Block_9.Norm_9"]
    found = modules.readable([*(f"nn.Module: {path}" for path in paths), "GPT.h.0"])
    assert list(map(modules.folded, found.values())) == [
        *["GPT.Block.*.Linear_1", "GPT.Block.*.Linear_0", "GPT.Block.*.Norm"],
        "GPT.h.*",
    ]
    assert found["nn.Module: GPT_0.Block_9.Norm_9"] == "GPT.Block.0.Norm"
