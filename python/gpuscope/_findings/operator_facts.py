"""The operator calls of the steady state, and how fast a well-made kernel would do their work."""

import math
from collections.abc import Iterator
from typing import Any

import polars as pl

from gpuscope._analysis.operators import parse_shapes

# The share of the data sheet's bandwidth that a kernel with several inputs reaches.
_BANDWIDTH_SHARE = 0.85
# What cuBLAS usually reaches on large matrices, for a job with none of its own to go by.
_MATMUL_SHARE = 0.65
_LARGE_MATMUL_NS = 20_000
_LAUNCH_NS = 3000
_ITEM_BYTES = {"fp8": 1, "fp16": 2, "tf32": 4}
_CONVERSION = "(?i)nchwToNhwc|nhwcToNchw"
_OF_THE_CALL = (
    "^(rank|device|variant|name|outer|shapes|dtype|folded|call_site|backward|category|precision"
    "|m|n|k|batch|count|flops|bytes|written_bytes|peak_.*)$"
)

SEQUENCE = ("rank", "device", "variant")
"""Calls follow one another only among rows that agree in these."""
IS_MATMUL = pl.col("m").is_not_null() & pl.col("flops").is_not_null()
ALIGNMENT = 16 // pl.col("precision").replace_strict(_ITEM_BYTES, default=None)
"""The elements in the 16 bytes that tensor cores load at once. Null where they are not used."""


def numbered(launches: pl.DataFrame) -> pl.DataFrame:
    """The steady state's launches in the host's order, each with the number of its `call`.

    Where shapes change, the steps whose shapes are known stand for all the steps.
    """
    phase, time = ("rank", "device", "phase"), pl.col("gpu_ns").cast(pl.Float64)
    known = pl.col("variant").is_not_null() & (
        pl.col("complete") == pl.col("complete").any().over(phase)
    )
    weight = (time.sum() / (time * pl.col("known")).sum()).over(phase)
    weighed = (
        launches.filter("steady")
        .with_columns(known=known)
        .with_columns(
            pl.col("gpu_ns", "count", "flops", "bytes", "written_bytes") * weight.fill_nan(1),
            weight=weight.fill_nan(1),
        )
    )
    ordered = weighed.filter("known").sort(*SEQUENCE, "position")
    starts = (pl.col("count") > 0) | pl.col("name").is_null()
    return ordered.with_columns(call=starts.cum_sum())


def _sizes(shapes: Any) -> Iterator[int]:
    if shapes and isinstance(shapes[0], int):
        yield math.prod(shapes)
    for inner in shapes or ():
        if isinstance(inner, list):
            yield from _sizes(inner)


def calls(launches: pl.DataFrame) -> pl.DataFrame:
    """A row for each call of `numbered` launches. `elements` are those of its largest input."""
    time = pl.col("gpu_ns")
    frame = launches.group_by("call", maintain_order=True).agg(
        pl.col(_OF_THE_CALL).first(),
        gpu_ns=time.sum(),
        kernel=pl.col("kernel").get(time.arg_max()),
        conversion_ns=time.filter(pl.col("kernel").str.contains(_CONVERSION)).sum(),
    )
    texts = frame["shapes"].drop_nulls().unique()
    sizes = [min(max(_sizes(parse_shapes(text)), default=0), 2**63) for text in texts]
    elements = pl.Series(map(float, sizes), dtype=pl.Float64)
    return frame.with_columns(
        elements=pl.col("shapes").replace_strict(
            texts, elements, default=None, return_dtype=pl.Float64
        )
    )


def streaming_ns(size_bytes: pl.Expr) -> pl.Expr:
    return size_bytes / (_BANDWIDTH_SHARE * pl.col("peak_bytes_per_s")) * 1e9


def roofline_ns(flops: pl.Expr, flops_per_s: pl.Expr, size_bytes: pl.Expr) -> pl.Expr:
    """The time of a row's calls at the lower roof. It is null if either roof is unknown."""
    compute_ns, memory_ns = flops / flops_per_s * 1e9, streaming_ns(size_bytes)
    known = pl.when(compute_ns.is_not_null(), memory_ns.is_not_null())
    return known.then(pl.max_horizontal(compute_ns, memory_ns) + _LAUNCH_NS * pl.col("count"))


def matmul_share(calls: pl.DataFrame) -> float:
    """The share of the peak that the job's own large, aligned matmuls reach."""
    ideal_ns = pl.col("flops") / pl.col("peak_flops_per_s") * 1e9
    peers = calls.filter(
        IS_MATMUL,
        pl.all_horizontal(pl.col("n", "k") % ALIGNMENT == 0),
        pl.col("m") % ALIGNMENT == 0,
        ideal_ns > streaming_ns(pl.col("bytes")),
        ideal_ns > _LARGE_MATMUL_NS * pl.col("count"),
    )
    share = peers.select(ideal_ns.sum() / pl.sum("gpu_ns")).item()
    return float(share) if 0 < share <= 1 else _MATMUL_SHARE
