"""Rules on what keeps a GPU busy. A call gets only the first that applies to it.

A rule picks calls, and gives each the `fixed_ns` that it would take and the `fault` that it shares
with others. Each fault is a finding.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import polars as pl

from gpuscope._analysis.kernels.gpus import Gpu
from gpuscope._analysis.operators import launches
from gpuscope._common.sites import short_site
from gpuscope._common.units import counted, percent
from gpuscope._findings import operator_facts as facts
from gpuscope._findings.finding import Edit, Finding, Saving
from gpuscope._findings.operator_facts import (
    ALIGNMENT,
    IS_MATMUL,
    SEQUENCE,
    roofline_ns,
    streaming_ns,
)
from gpuscope._findings.run import WORTH_SHARE, Row, Run, largest, total

# FlashAttention-2 reaches a third of an H100's peak, and pads to tiles of about this size.
_ATTENTION_SHARE, _ATTENTION_TILE = 1 / 3, 64
# Fused attention computes the scores again: five matmuls where the backward pass had four.
_RECOMPUTED = 5 / 4
# Fused Adam reads four tensors and writes three. Unfused, its addcdiv reads three and writes one.
_ADAM_PASSES = 7 / 4
# In NHWC, batch norm reads its input twice, at about half of a stream's rate.
_BATCH_NORM_SLOWDOWN = 3
# A longer chain is taken to have more than one result.
_LONGEST_CHAIN = 16
# The time after a fix may be this many times the estimate, or as many times less.
_SPREAD = 1.6

_NAME, _GPU_NS, _COUNT = pl.col("name"), pl.col("gpu_ns"), pl.col("count")
_M, _N, _K, _BATCH = (pl.col(name).cast(pl.Float64) for name in ("m", "n", "k", "batch"))
_PEAK = pl.col("peak_flops_per_s")


class _Words(NamedTuple):
    what: str
    """The subject, where no module is known."""
    evidence: str
    fix: str


def _unfused_attention(calls: pl.DataFrame, run: Run) -> pl.DataFrame:
    """Between two projections, batched matmuls make and use a matrix that a softmax works on."""
    is_batched = IS_MATMUL & (_BATCH > 1)
    bounds = (IS_MATMUL & ~is_batched) | (pl.col("category") == "convolution")
    calls = calls.with_columns(part=bounds.fill_null(False).cum_sum())
    part = (*SEQUENCE, "part")
    softmax = _NAME.str.contains("softmax") & ~_NAME.str.contains("log_softmax")
    calls = calls.with_columns(scores=pl.when(softmax).then("elements").max().over(part))
    scores = pl.col("scores")
    makes, uses = (is_batched & (_BATCH * _M * side == scores) for side in (_N, _K))
    # Only matmuls need their heads contiguous, or in another order.
    rearranges = (_NAME == "aten::copy_") & pl.col("outer").str.contains(
        "matmul|einsum|reshape|flatten|contiguous|View|Transpose|dot_product"
    )
    found = calls.filter(makes.any().over(part), uses.any().over(part))
    found = found.filter(makes | uses | (pl.col("elements") == scores) | rearranges)

    def padded(side: pl.Expr) -> pl.Expr:
        return (side / _ATTENTION_TILE).ceil() * _ATTENTION_TILE / side

    keys = pl.when(makes).then(_N).otherwise(_K)
    flops = pl.col("flops") * padded(_M) * padded(keys)
    flops *= pl.when("backward").then(_RECOMPUTED).otherwise(1)
    item_bytes = pl.col("written_bytes") / (_COUNT * _BATCH * _M * _N)
    fused_ns = roofline_ns(
        flops, _ATTENTION_SHARE * _PEAK, pl.col("bytes") - _COUNT * scores * item_bytes
    )
    return found.with_columns(
        fixed_ns=pl.when(makes | uses).then(fused_ns).otherwise(0),
        fault=pl.col("folded").filter(makes).first().over(part),
        makes=makes,
    ).filter(pl.col("fixed_ns").is_not_null().all().over(part))


def _attention_words(found: pl.DataFrame) -> _Words:
    first = largest(found.filter("makes"), "gpu_ns")
    scores = f"{first['batch']}x{first['m']}x{first['n']}"
    fix = (
        "Use torch.nn.functional.scaled_dot_product_attention, which never stores the scores. In "
        'transformers, pass attn_implementation="sdpa".'
    )
    if found["outer"].str.contains("scaled_dot_product").any():
        fix = (
            "scaled_dot_product_attention fell back to its math backend. Call it under "
            "sdpa_kernel(SDPBackend.FLASH_ATTENTION), whose warnings say which input to change."
        )
    evidence = f"Separate matmuls and a softmax write and reread attention scores of {scores}"
    return _Words(f"attention {scores}", evidence, fix)


def _fp32_matmul(calls: pl.DataFrame, run: Run) -> pl.DataFrame:
    gpus = map(Gpu.of, run.trace.devices.collect().iter_rows(named=True))
    peak = min((gpu.peak_flops_per_s("tf32") or 0 for gpu in gpus), default=0)
    flops, size_bytes = pl.col("flops"), pl.col("bytes")
    is_compute_bound = flops / _PEAK * 1e9 > streaming_ns(size_bytes)
    found = calls.filter(IS_MATMUL, is_compute_bound, peak > _PEAK, precision="fp32")
    at_roof_ns = roofline_ns(flops, pl.lit(facts.matmul_share(calls) * peak), size_bytes)
    # What fills only part of the GPU now will do so on tensor cores too.
    return found.with_columns(
        fixed_ns=pl.max_horizontal(at_roof_ns, _GPU_NS * _PEAK / peak), fault=0, folded=None
    )


def _fp32_words(found: pl.DataFrame) -> _Words:
    return _Words(
        "float32 matmuls",
        f"Matmuls in float32, such as {_matmul(largest(found, 'gpu_ns'))}, use no tensor cores",
        'Call torch.set_float32_matmul_precision("high"), which rounds their inputs to TF32. '
        "Under torch.autocast with bfloat16 they would be faster still.",
    )


def _unaligned_matmul(calls: pl.DataFrame, run: Run) -> pl.DataFrame:
    """Only the length of a row matters, and that of the result's rows is always N."""
    matmuls = calls.filter(IS_MATMUL, ALIGNMENT.is_not_null())
    sides = [pl.col(side) for side in "nkm"]
    odd = [pl.when(side % ALIGNMENT != 0, side > 2 * ALIGNMENT).then(side) for side in sides]
    row_lengths = matmuls.select(odd[0].drop_nulls().unique()).to_series().implode()
    # A kernel's name may say how many elements it loads at once.
    loaded = pl.col("kernel").str.extract(r"align(\d)\b").cast(pl.Int64)
    fault = pl.coalesce(
        *(pl.when(side.is_in(row_lengths)).then(side) for side in odd),
        pl.when(loaded < ALIGNMENT).then(pl.coalesce(odd)),
    )
    fixed_ns = roofline_ns(pl.col("flops"), facts.matmul_share(calls) * _PEAK, pl.col("bytes"))
    found = matmuls.with_columns(fault=fault, fixed_ns=fixed_ns).drop_nulls("fault")
    return found.filter(_SPREAD * pl.col("fixed_ns") < _GPU_NS)


def _matmul(call: Row) -> str:
    return f"{call['batch']}x{call['m']}x{call['n']}x{call['k']}".removeprefix("1x")


def _unaligned_words(found: pl.DataFrame) -> _Words:
    worst = largest(found, "gpu_ns")
    size, share = worst["fault"], worst["flops"] / worst["gpu_ns"] * 1e9 / worst["peak_flops_per_s"]
    multiple = found.select(ALIGNMENT.max()).item()
    return _Words(
        f"matmul {_matmul(worst)}",
        f"{size:,} is no multiple of {multiple}, so matmuls such as {_matmul(worst)} get a slow "
        f"kernel, at {percent(share)} of the peak",
        f"Pad that size from {size:,} to {-(-size // 64) * 64:,}, and ignore the extra entries.",
    )


def _layout_conversions(calls: pl.DataFrame, run: Run) -> pl.DataFrame:
    """In NCHW, PyTorch's own batch norm also has only one block for each channel."""
    converts = pl.col("conversion_ns") > 0
    fixed_ns = streaming_ns(_BATCH_NORM_SLOWDOWN * pl.col("bytes"))
    slow_norm = _NAME.str.contains("native_batch_norm") & (fixed_ns < _GPU_NS)
    slow_norm &= ~pl.col("kernel").str.contains("channels_last") & converts.any().over(SEQUENCE)
    return calls.filter(converts | slow_norm).with_columns(
        gpu_ns=pl.when(converts).then("conversion_ns").otherwise(_GPU_NS),
        fixed_ns=pl.when(converts).then(0).otherwise(fixed_ns),
        fault=0,
        folded=None,
    )


def _layout_words(found: pl.DataFrame) -> _Words:
    return _Words(
        "convolutions",
        "Around convolutions, cuDNN converts tensors from NCHW to NHWC and back"
        + ", and batch norm is slower in NCHW" * (found["conversion_ns"] == 0).any(),
        "Call .to(memory_format=torch.channels_last) on the model and on its input.",
    )


def _unfused_optimizer(calls: pl.DataFrame, run: Run) -> pl.DataFrame:
    found = calls.filter(~_NAME.str.contains("_fused_"), category="optimizer")
    is_adam = (
        _NAME.str.contains(each).any().over(SEQUENCE) for each in ("lerp", "sqrt", "addcdiv")
    )
    update = "lerp|sqrt|addcdiv|addcmul|mul_|div|add"
    fixed_ns = pl.when(_NAME.str.contains("addcdiv")).then(_ADAM_PASSES * _GPU_NS).otherwise(0)
    return found.filter(*is_adam, _NAME.str.contains(update)).with_columns(
        fixed_ns=fixed_ns, fault=0, folded=None
    )


def _optimizer_words(found: pl.DataFrame) -> _Words:
    return _Words(
        "optimizer",
        "Adam passes over every parameter once for each operation of its update",
        "Pass fused=True to torch.optim.AdamW or Adam, which makes one pass.",
    )


def _unfused_elementwise(calls: pl.DataFrame, run: Run) -> pl.DataFrame:
    """Fused, a chain reads its input and writes its result. Its backward pass reads both."""
    category, elements = pl.col("category"), pl.col("elements")
    fusible = category.is_in(["elementwise", "copy", "reduction"]) & _NAME.str.starts_with("aten::")
    place = pl.struct(*SEQUENCE, "folded", "backward", fusible=fusible.fill_null(False))
    # Calls that other rules took leave gaps in the numbers.
    broken = (place.rle_id().diff() != 0) | (pl.col("call").diff() != 1)
    chains = calls.with_columns(chain=broken.fill_null(True).cum_sum()).filter(fusible)
    # Weights and statistics are small beside the tensors that flow through.
    chains = chains.filter(2 * elements >= elements.max().over("chain"), pl.col("bytes") > 0)
    # Work in place, and casts alone, are often on separate tensors.
    makes_temporary = (category == "elementwise") & ~_NAME.str.ends_with("_")
    chains = chains.filter(pl.len().over("chain") >= 3, makes_temporary.sum().over("chain") >= 2)
    written = pl.col("written_bytes")
    read = (pl.col("bytes") - written).first()
    result = written.filter(category != "reduction").last()
    moved = read + result * pl.when(pl.col("backward").first()).then(2).otherwise(1)
    each = (moved * (pl.len() / _LONGEST_CHAIN).ceil()).over("chain")
    # Every call keeps a part, and so its launch: entering compiled code costs the host as much.
    fused_ns = roofline_ns(pl.lit(0), pl.lit(1), each) / pl.len().over("chain")
    # Modules of one class share their lines, and so their fix.
    line = pl.coalesce(pl.min("call_site").over("folded"), "folded")
    return chains.with_columns(
        fixed_ns=fused_ns, fault=pl.when(pl.col("folded").is_not_null()).then(line)
    ).drop_nulls("fixed_ns")


def _elementwise_words(found: pl.DataFrame) -> _Words:
    chains = found.group_by("chain", maintain_order=True).agg(
        "name", pl.first("backward"), pl.sum("gpu_ns")
    )
    names = chains.sort("backward", -_GPU_NS, maintain_order=True)["name"][0]
    listed = ", ".join(name.removeprefix("aten::") for name in names[:8]) + ", …" * (len(names) > 8)
    return _Words(
        "elementwise operators",
        f"In a chain of {counted(len(names), 'operator')} ({listed}), each reads and writes a "
        "whole tensor",
        "Fuse them: apply torch.compile to that code, or use PyTorch's own operator if it has "
        "one, such as gelu or rms_norm.",
    )


_RULES: dict[
    str, tuple[Callable[[pl.DataFrame, Run], pl.DataFrame], Callable[[pl.DataFrame], _Words]]
] = {
    "unfused-attention": (_unfused_attention, _attention_words),
    "fp32-matmul": (_fp32_matmul, _fp32_words),
    "unaligned-matmul": (_unaligned_matmul, _unaligned_words),
    "layout-conversions": (_layout_conversions, _layout_words),
    "unfused-optimizer": (_unfused_optimizer, _optimizer_words),
    "unfused-elementwise": (_unfused_elementwise, _elementwise_words),
}
RULES = tuple(_RULES)


def _longest(found: pl.DataFrame, column: str) -> list[str]:
    times = found.drop_nulls(column).group_by(column).agg(_GPU_NS.sum())
    return times.sort(-_GPU_NS, column)[column].to_list()


def _finding(rule: str, found: pl.DataFrame, run: Run, exposed: float) -> Finding:
    words = _RULES[rule][1](found)
    modules, sites = _longest(found, "folded"), _longest(found, "call_site")
    subject = ", ".join(modules[:2]) or words.what
    if len(modules) > 2:
        subject = f"{modules[0]} and {len(modules) - 1} more"
    place = f", chiefly at {short_site(sites[0])}" if sites else ""
    gpu_ns, fixed_ns = total(found, "gpu_ns"), total(found, "fixed_ns")
    part = percent(gpu_ns / total(run.gpu_time, "busy_ns"))
    saved_ns = (gpu_ns - fixed_ns) * exposed
    least_ns = min(max(gpu_ns - fixed_ns * _SPREAD, 0) * exposed**2, 0.8 * saved_ns)
    return Finding(
        rule,
        "operator",
        subject,
        f"{words.evidence}. That takes {run.cost(gpu_ns)}, {part} of the GPU's work{place}.",
        words.fix,
        Saving("ns", saved_ns, least_ns, gpu_ns - fixed_ns / _SPREAD),
        work_ns=gpu_ns - fixed_ns,
    )


def _edits(rule: str, found: pl.DataFrame, every: pl.DataFrame) -> tuple[Edit, ...]:
    """Each launch of a call is shortened alike, and a call that is fused away has no launches."""
    saved = found.select("call", saved_ns=_GPU_NS - pl.col("fixed_ns"))
    if every["weight"].gt(1.1).any():
        # The launches of most steps are not known one by one.
        return (Edit("work", share=total(saved, "saved_ns") / total(every, "gpu_ns")),)
    rows = every.with_columns(
        nth=pl.int_range(pl.len()).over(*SEQUENCE, "kernel"), call_ns=_GPU_NS.sum().over("call")
    ).join(saved, "call", "left", maintain_order="left")
    is_fixed = pl.col("saved_ns").is_not_null()
    goes = is_fixed & (pl.col("saved_ns") >= 0.999 * pl.col("call_ns"))
    if rule == "unfused-optimizer":
        goes = is_fixed & (is_fixed.cum_sum().over(SEQUENCE) > 1)
    parts = {"work": (pl.col("saved_ns") / pl.col("call_ns")).fill_nan(0), "launch": goes}
    places = rows.with_columns(**parts).group_by("kernel", "nth", maintain_order=True)
    shares = places.agg((pl.col(list(parts)) * _GPU_NS).sum() / _GPU_NS.sum()).fill_nan(0)
    return tuple(
        Edit(kind, name, nth, round(share, 6))
        for kind in ("work", "launch")
        for name, nth, share in shares.filter(pl.col(kind) != 0)["kernel", "nth", kind].rows()
    )


def _exposed(run: Run, kernels_ns: float) -> float:
    """The part of a kernel's time that the step waits for.

    Other kernels may run beside it, and while the host is behind a shorter kernel saves nothing.
    """
    busy_ns = total(run.gpu_time, "busy_ns")
    behind_ns = total(run.frame("launch_bound"), "idle_ns")
    return min(busy_ns / kernels_ns, 1) * busy_ns / (busy_ns + behind_ns)


def find(run: Run) -> Iterator[Finding]:
    if not run.timed or (every := launches(run.trace._handle)).is_empty():
        return
    every = facts.numbered(every)
    if not (total(every, "gpu_ns") and total(run.gpu_time, "busy_ns")):
        return
    calls, exposed = facts.calls(every), _exposed(run, total(every, "gpu_ns"))
    worth_ns = WORTH_SHARE * run.span_ns / exposed
    for rule, (pick, _) in _RULES.items():
        picked = pick(calls, run)
        is_worth = (_GPU_NS - pl.col("fixed_ns")).sum().over("fault") >= worth_ns
        # An optimizer's many launches may cost the host more than its kernels cost the GPU.
        shown = picked.filter(is_worth | (rule == "unfused-optimizer"))
        for _, found in shown.group_by("fault", maintain_order=True):
            edits, is_small = _edits(rule, found, every), found.filter(is_worth).is_empty()
            yield replace(_finding(rule, found, run, exposed), edits=edits, needs_replay=is_small)
        calls = calls.join(picked.filter(is_worth), "call", "anti", maintain_order="left")
    claimed = every.join(calls, "call", "anti").group_by("kernel").agg(_GPU_NS.sum())
    run.claimed_ns.update(claimed.iter_rows())
