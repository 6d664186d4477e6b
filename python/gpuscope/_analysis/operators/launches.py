"""The core's launches by operator, with each operator's cost and its GPU's peaks."""

import polars as pl

from gpuscope._analysis.kernels.gpus import Gpus
from gpuscope._analysis.operators import models, modules
from gpuscope._engine.handle import Handle

DENSE = ["matmul", "convolution", "attention"]

_INPUTS = ["name", "shapes", "dtypes", "arguments"]
_SIZES = ["m", "n", "k", "batch"]
_COSTS = {name: pl.Boolean if name == "dense" else pl.Float64 for name in models.Cost._fields}
_PRECISIONS = {"float64": "fp64", "float32": "fp32", "float16": "fp16", "bfloat16": "fp16"}
_TF32 = r"(?i)tf32|xf32|tensorop|nvjet"
_16_BITS = r"(?i)bf16|fp16|f16f16|nvjet_(sm\d+_)?[th]|gemm_f16|h884|h1688"


def launches(handle: Handle, *, always: bool = False) -> pl.DataFrame:
    """A row for each launch at one `position` of the steps that share a sequence, its `variant`.

    Launches outside the `steady` state have neither, and are summed by operator and kernel. The
    `count` of an operator's calls, and so its `flops` and `bytes`, are on its first launch. Unless
    `always`, a trace with no shapes has no rows, and costs no scan.
    """
    # Where there are shapes, `always` changes nothing.
    always = always and handle.timed("operator_launches", False).is_empty()

    def read() -> pl.DataFrame:
        frame = _with_costs(_with_modules(handle.timed("operator_launches", always)))
        return _with_peaks(frame, Gpus(handle.table("devices")))

    return handle.cached(f"launches {always}", read)


def _with_modules(frame: pl.DataFrame) -> pl.DataFrame:
    paths = modules.readable(pl.concat([frame["module"], frame["entered"]]).drop_nulls().unique())
    folded = {path: modules.folded(name) for path, name in paths.items()}
    # Inductor's kernels are named after the operators that they fuse.
    fused = pl.col("kernel").str.starts_with("triton_") & ~pl.col("name").str.contains("::")
    fused = (fused & (pl.col("name") != pl.col("kernel"))).fill_null(False)
    # A compiled region is one call, but each of its kernels stands for an operator.
    by_launch = fused | pl.col("name").str.contains("Compiled").fill_null(True)
    return frame.with_columns(
        pl.col("module", "entered").replace(paths),
        pl.col("outer").str.strip_prefix("autograd::engine::evaluate_function: "),
        folded=pl.col("module").replace(folded),
        name=pl.when(fused).then("kernel").otherwise("name"),
        count=pl.when(by_launch).then("launch_count").otherwise("count"),
        **{name: pl.when(~fused).then(name) for name in _INPUTS[1:]},
        dtype=pl.col("dtypes").str.extract("([^,]+)"),
    )


def _with_costs(frame: pl.DataFrame) -> pl.DataFrame:
    distinct = frame.select(_INPUTS).drop_nulls(["name", "shapes"]).unique()
    found = ((inputs, models.cost(*inputs)) for inputs in distinct.iter_rows())
    rows = [
        (*inputs, *map(float, cost[:3]), *cost[3:])
        for inputs, cost in found
        if cost and not _is_absurd(cost)
    ]
    costs = pl.DataFrame(rows, dict.fromkeys(_INPUTS, pl.String) | _COSTS, orient="row")
    frame = frame.join(
        costs.fill_nan(None), _INPUTS, "left", nulls_equal=True, maintain_order="left"
    )
    # The GPU's own memory is not what limits a copy to or from it.
    count = pl.when(~pl.col("kernel").is_in(["h2d", "d2h", "p2p", "h2h"])).then("count")
    return frame.with_columns(
        pl.col("flops", "written_bytes") * count,
        pl.col(_SIZES).cast(pl.Int64, strict=False),
        pl.col("dense").fill_null(False),
        bytes=(pl.col("read_bytes") + pl.col("written_bytes")) * count,
    ).drop("read_bytes")


def _is_absurd(cost: models.Cost) -> bool:
    """No GPU does this much in one call."""
    return any(part > 2**80 or part < 0 for part in cost[:3])


def _with_peaks(frame: pl.DataFrame, gpus: Gpus) -> pl.DataFrame:
    def any_kernel(pattern: str) -> pl.Expr:
        return pl.col("kernel").str.contains(pattern).any().over("rank", *_INPUTS)

    dtype = pl.col("dtype")
    precision = (
        pl.when(~pl.col("dense"))
        .then(pl.when(dtype="float64").then(pl.lit("fp64")).otherwise(pl.lit("fp32")))
        .when(dtype == "float32", any_kernel(_TF32))
        .then(pl.lit("tf32"))
        .when(dtype.str.starts_with("float8"))
        .then(pl.lit("fp8"))
        # Nsight Systems' ranges have no types, but a library's kernels are named after theirs.
        .when(dtype.is_null(), any_kernel(_16_BITS))
        .then(pl.lit("fp16"))
        .otherwise(dtype.replace_strict(_PRECISIONS | {"int8": "int8"}, default=None))
    )
    frame = frame.with_columns(precision=precision.cast(pl.String))
    keys = frame.select("rank", "device", "precision").unique()
    found = [(gpus.at(rank, device), precision) for rank, device, precision in keys.iter_rows()]
    peaks = keys.with_columns(
        peak_flops_per_s=pl.Series(
            [gpu.peak_flops_per_s(one) for gpu, one in found], dtype=pl.Float64
        ),
        peak_bytes_per_s=pl.Series([gpu.peak_bytes_per_s for gpu, _ in found], dtype=pl.Float64),
    )
    return frame.join(peaks, keys.columns, "left", nulls_equal=True, maintain_order="left")
