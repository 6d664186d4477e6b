"""The FLOPs and the least memory traffic of one call of each operator."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest
from typing import NamedTuple

from gpuscope._analysis.operators.inputs import Inputs, Shape

# What a transcendental function or a random number counts as.
_FUNCTION_FLOPS = 8


class Cost(NamedTuple):
    flops: float
    #: NaN where the types are unknown.
    read_bytes: float
    written_bytes: float
    #: Whether it is a matmul, a convolution or attention.
    dense: bool = False
    m: float | None = None
    n: float | None = None
    k: float | None = None
    batch: float | None = None


def _require(holds: object) -> None:
    if not holds:
        raise ValueError("the inputs do not fit the operator")


def _broadcast(*shapes: Shape) -> int:
    """The elements in the result."""
    sizes = [set(each) - {1} for each in zip_longest(*map(reversed, shapes), fillvalue=1)]
    _require(all(len(size) < 2 for size in sizes))
    return math.prod(size.pop() for size in sizes if size)


def _matmul(
    inputs: Inputs, at: int = 0, bias: int | None = None, *, transposed: bool = False
) -> Cost:
    a, b = inputs.shapes[at : at + 2]
    _require(a and b)
    *a_batch, m, k = a if len(a) > 1 else [1, *a]
    *b_batch, inner, n = b[::-1] if transposed else b if len(b) > 1 else [*b, 1]
    _require(inner == k)
    batch = _broadcast(a_batch, b_batch)
    # Each element of `float4_e2m1fn_x2` is two values.
    k *= 2 if inputs.dtype(at).endswith("_x2") else 1
    added = [] if bias is None or not (bias < at or inputs.has(bias)) else [bias]
    outputs = batch * m * n
    # Products of 8-bit types are written as 16 bits or more.
    written = outputs * max(inputs.itemsize(at), 2)
    read = inputs.nbytes(at, at + 1, *added)
    return Cost(outputs * (2 * k + len(added)), read, written, True, m, n, k, batch)


def _grouped_matmul(inputs: Inputs) -> Cost:
    """The groups divide a dimension of each matrix that is not a batch, so it counts once."""
    (*a_groups, m, k), (*b_groups, inner, n) = inputs.shapes[:2]
    _require(inner == k)
    batch = _broadcast(a_groups, b_groups) if a_groups and b_groups else 1
    written = batch * m * n * max(inputs.itemsize(0), 2)
    return Cost(2 * batch * m * n * k, inputs.nbytes(0, 1), written, True, m, n, k, batch)


def _convolution(
    inputs: Inputs, stride: int, padding: int, dilation: int, transposed: int | None = None
) -> Cost:
    """The numbers are the positions of those arguments."""
    if transposed is not None and inputs.integers(transposed)[0]:
        return _transposed_convolution(inputs, stride)
    (batch, _, *sizes), (channels, *filter_shape) = inputs.shapes[:2]
    settings = [(inputs.integers(at) * 3)[: len(sizes)] for at in (stride, padding, dilation)]
    outputs = batch * channels
    for size, kernel, step, pad, spacing in zip(sizes, filter_shape[1:], *settings, strict=True):
        _require(step > 0 and size + 2 * pad > spacing * (kernel - 1))
        outputs *= (size + 2 * pad - spacing * (kernel - 1) - 1) // step + 1
    flops = 2 * outputs * math.prod(filter_shape)
    return Cost(flops, inputs.nbytes(), outputs * inputs.itemsize(0), True)


def _transposed_convolution(inputs: Inputs, stride: int) -> Cost:
    (_, channels, *_), weight = inputs.shapes[:2]
    _require(channels == weight[0] > 0)
    written = inputs.nbytes(0) * weight[1] / channels * math.prod(inputs.integers(stride))
    return Cost(2 * inputs.numel(0) * math.prod(weight[1:]), inputs.nbytes(), written, True)


def _convolution_backward(inputs: Inputs) -> Cost:
    """The gradients of the input and of the weight each cost as much as the forward pass."""
    _require(len(inputs.shapes[0]) == len(inputs.shapes[1]) == len(inputs.shapes[2]) > 2)
    of_input, of_weight, _ = inputs.integers(10)
    forward = 2 * inputs.numel(1 if inputs.integers(7)[0] else 0) * math.prod(inputs.shapes[2][1:])
    read = inputs.nbytes(0) + of_weight * inputs.nbytes(1) + of_input * inputs.nbytes(2)
    written = of_input * inputs.nbytes(1) + of_weight * inputs.nbytes(2)
    return Cost((of_input + of_weight) * forward, read, written, True)


@dataclass(frozen=True)
class _Attention:
    """Where a fused attention has its arguments. The backward pass has the gradient first."""

    heads_axis: int
    causal: int
    backward: bool = False
    #: Whether a causal mask ends at the last key, and does not start at the first.
    from_end: bool = False
    #: With sequences of several lengths, or a sliding window, the shapes do not give the work.
    lengths: int | None = None
    window: int | None = None

    def __call__(self, inputs: Inputs) -> Cost:
        first = int(self.backward)
        query, key, value = inputs.shapes[first : first + 3]
        _require(len(query) == len(key) == len(value) == 4 and query[3] == key[3])
        _require(self.lengths is None or not inputs.has(self.lengths))
        _require(self.window is None or inputs.text(self.window) in ("", "-1"))
        queries, keys = query[3 - self.heads_axis], key[3 - self.heads_axis]
        pairs: float = queries * keys
        if mask := inputs.integers(self.causal)[0]:
            side = min(queries, keys)
            whole = side * keys if self.from_end or mask == 2 else side * queries
            pairs = whole - side * side / 2
        heads, (query_size, value_size) = query[0] * query[self.heads_axis], (query[3], value[3])
        if self.backward:
            flops = 2 * heads * pairs * (3 * query_size + 2 * value_size)
            return Cost(flops, inputs.nbytes(0, 0, 1, 2, 3), inputs.nbytes(1, 2, 3), True)
        written = heads * queries * value_size * inputs.itemsize(0)
        flops = 2 * heads * pairs * (query_size + value_size)
        return Cost(flops, inputs.nbytes(0, 1, 2), written, True)


def _per_element(inputs: Inputs, flops: float, *, writes: bool = True) -> Cost:
    """It reads its inputs once, and may write a result like the first."""
    _require(inputs.has(0))
    return Cost(flops * inputs.numel(0), inputs.nbytes(), writes * inputs.nbytes(0))


def _elementwise(
    inputs: Inputs, flops: int = 1, itemsize: float | None = None, *, in_place: bool = False
) -> Cost:
    tensors = [at for at in range(len(inputs.shapes)) if inputs.has(at)]
    _require(inputs.shapes)
    outputs = _broadcast(*inputs.shapes)
    widest = max(map(inputs.itemsize, tensors[:1] if in_place else tensors), default=0)
    return Cost(flops * outputs, inputs.nbytes(), outputs * (itemsize or widest))


def _copy(inputs: Inputs, source: int | None, flops: int = 0) -> Cost:
    _require(inputs.shapes and (source != 0 or inputs.has(0)))
    read = 0 if source is None else inputs.nbytes(source)
    return Cost(flops * inputs.numel(0), read, inputs.nbytes(0))


def _gather(inputs: Inputs) -> Cost:
    """The index may be a view that repeats a few values, so it is not counted."""
    _require(inputs.has(2))
    moved = inputs.numel(2) * inputs.itemsize(0)
    return Cost(0, moved, moved)


def _pool(inputs: Inputs, *, indices: bool = False) -> Cost:
    """Outputs are counted as if the edges were padded, and an index has 8 bytes."""
    window = inputs.integers(1)
    stride = inputs.integers(2) if inputs.text(2).strip("[]") else window
    _require(inputs.has(0) and min(stride) > 0)
    outputs = inputs.numel(0) / (stride[0] * stride[-1])
    written = outputs * (inputs.itemsize(0) + 8 * indices)
    return Cost(outputs * window[0] * window[-1], inputs.nbytes(0), written)


def _upsample(inputs: Inputs) -> Cost:
    outputs = math.prod(inputs.shapes[0][:2] + inputs.integers(1))
    return Cost(outputs, inputs.nbytes(0), outputs * inputs.itemsize(0))


def _fft(inputs: Inputs) -> Cost:
    points = math.prod(inputs.shapes[0][axis] for axis in inputs.integers(1))
    return _per_element(inputs, 5 * math.log2(points))


def _dropout(inputs: Inputs) -> Cost:
    """It also writes a mask."""
    cost = _per_element(inputs, _FUNCTION_FLOPS)
    return cost._replace(written_bytes=cost.written_bytes + inputs.numel(0))


_Model = Callable[[Inputs], Cost]
_ARITHMETIC = """
    abs add addcdiv addcmul bitwise_and bitwise_not bitwise_or ceil clamp clamp_max clamp_min div
    floor hardsigmoid hardsigmoid_backward hardswish hardswish_backward hardtanh hardtanh_backward
    leaky_relu leaky_relu_backward lerp masked_fill maximum minimum mul native_dropout_backward neg
    pow reciprocal relu round rsqrt rsub sigmoid_backward sign sqrt sub tanh_backward threshold
    threshold_backward tril triu where
"""
_TRANSCENDENTAL = """
    cos elu elu_backward erf exp gelu gelu_backward log log1p mish mish_backward sigmoid silu
    silu_backward sin softplus softplus_backward tanh
"""
# Names are without `aten::` and the underscores at their ends.
_BY_NAMES: dict[str, _Model] = {
    "mm bmm mv dot vdot matmul int_mm": _matmul,
    "addmm baddbmm addmv addmm_activation": partial(_matmul, at=1, bias=0),
    "linear": partial(_matmul, bias=2, transposed=True),
    "scaled_mm": partial(_matmul, bias=4),
    "scaled_mm_v2": _matmul,
    "grouped_mm scaled_grouped_mm scaled_grouped_mm_v2": _grouped_matmul,
    "convolution": partial(_convolution, stride=3, padding=4, dilation=5, transposed=6),
    "cudnn_convolution": partial(_convolution, stride=3, padding=2, dilation=4),
    "conv1d conv2d conv3d cudnn_convolution_relu": partial(
        _convolution, stride=3, padding=4, dilation=5
    ),
    "cudnn_convolution_add_relu": partial(_convolution, stride=5, padding=6, dilation=7),
    "conv_depthwise2d conv_depthwise3d": partial(_convolution, stride=4, padding=5, dilation=6),
    "miopen_convolution miopen_depthwise_convolution": partial(
        _convolution, stride=4, padding=3, dilation=5
    ),
    "cudnn_convolution_transpose": partial(_transposed_convolution, stride=4),
    "miopen_convolution_transpose": partial(_transposed_convolution, stride=5),
    "convolution_backward": _convolution_backward,
    "scaled_dot_product_attention": _Attention(1, 5),
    "scaled_dot_product_flash_attention": _Attention(1, 4),
    "scaled_dot_product_efficient_attention scaled_dot_product_cudnn_attention": _Attention(1, 6),
    "scaled_dot_product_flash_attention_backward": _Attention(1, 11, True),
    "scaled_dot_product_efficient_attention_backward": _Attention(1, 11, True),
    "scaled_dot_product_cudnn_attention_backward cudnn_attention_backward": _Attention(1, 14, True),
    "cudnn_attention_forward": _Attention(1, 10),
    "flash_attention_forward": _Attention(2, 8, from_end=True, window=11),
    "flash_attention_backward": _Attention(2, 11, True, from_end=True, window=15),
    "efficient_attention_forward": _Attention(2, 9, lengths=4),
    "efficient_attention_backward": _Attention(2, 14, True, lengths=6),
    "flash_attn::_flash_attn_forward": _Attention(2, 5, from_end=True, window=6),
    "flash_attn::_flash_attn_backward": _Attention(2, 11, True, from_end=True, window=12),
    "native_layer_norm native_group_norm native_batch_norm native_batch_norm_legit "
    "cudnn_batch_norm miopen_batch_norm": partial(_per_element, flops=7),
    "native_layer_norm_backward native_group_norm_backward native_batch_norm_backward "
    "cudnn_batch_norm_backward miopen_batch_norm_backward": partial(_per_element, flops=11),
    "fused_rms_norm softmax_backward_data log_softmax_backward_data": partial(
        _per_element, flops=4
    ),
    "fused_rms_norm_backward": partial(_per_element, flops=9),
    "softmax log_softmax": partial(_per_element, flops=5),
    "cumsum": partial(_per_element, flops=1),
    "sum mean prod amax amin max min argmax argmin all any": partial(
        _per_element, flops=1, writes=False
    ),
    "norm linalg_vector_norm foreach_norm": partial(_per_element, flops=2, writes=False),
    "var std var_mean std_mean": partial(_per_element, flops=3, writes=False),
    _ARITHMETIC: _elementwise,
    _TRANSCENDENTAL: partial(_elementwise, flops=_FUNCTION_FLOPS),
    "eq ne lt le gt ge isnan logical_and logical_not logical_or": partial(_elementwise, itemsize=1),
    "native_dropout": _dropout,
    "copy foreach_copy": partial(_copy, source=1),
    "cat flip roll": partial(_copy, source=0),
    "gather": _gather,
    "fill zero": partial(_copy, source=None),
    "normal uniform bernoulli": partial(_copy, source=None, flops=_FUNCTION_FLOPS),
    "max_pool2d_with_indices": partial(_pool, indices=True),
    "avg_pool2d": _pool,
    "upsample_nearest2d upsample_bilinear2d": _upsample,
    "fft_c2c": _fft,
}
_MODELS = {name: model for names, model in _BY_NAMES.items() for name in names.split()}
_ELEMENTWISE = dict.fromkeys(_ARITHMETIC.split(), 1) | dict.fromkeys(
    _TRANSCENDENTAL.split(), _FUNCTION_FLOPS
)
_MODELS |= {f"foreach_{name}": partial(_per_element, flops=n) for name, n in _ELEMENTWISE.items()}
_TAKE_LISTS = ("cat", "foreach_")


def cost(name: str, shapes: str | None, dtypes: str | None, arguments: str | None) -> Cost | None:
    """None for an operator with no model, and for inputs that are missing or do not fit it."""
    stem = name.removeprefix("aten::").strip("_")
    model = _MODELS.get(stem)
    if model is None or not shapes or ("[[" in shapes[1:] and not stem.startswith(_TAKE_LISTS)):
        return None
    if stem in _ELEMENTWISE and name.endswith("_"):
        model = partial(_elementwise, flops=_ELEMENTWISE[stem], in_place=True)
    try:
        return model(Inputs(shapes, dtypes, arguments))
    except (IndexError, OverflowError, TypeError, ValueError):
        return None
