"""Gives the core's fit of energy what only Python knows: how near each kernel is to each peak."""

import polars as pl

from gpuscope._analysis import kernels
from gpuscope._analysis.operators.launches import DENSE, launches
from gpuscope._engine.handle import Handle

_PEAKS = ["memory", "tensor", "fp32", "fp64"]
_CLASS = ["rank", "device", "work_class"]
# Far more than the fit has columns for.
_MOST_RATES = 2000
# Writing one constant flips few bits, and draws about this part of what other traffic does.
_CONSTANT_DATA = 0.2

_Rates = list[tuple[str, int | None, tuple[float, ...]]]


def _by_pipe(share: pl.Expr) -> dict[str, pl.Expr]:
    """A share of the peak for a row's `precision`, under the pipe that does that work."""
    pipe = pl.when(pl.col("precision").is_in(_PEAKS)).then("precision").otherwise(pl.lit("tensor"))
    return {name: pl.when(pipe == name).then(share).otherwise(0) for name in _PEAKS[1:]}


def _from_shapes(frame: pl.DataFrame) -> pl.DataFrame:
    """Each kernel at each size, with the rates of the operators that launched it."""
    operator = "rank", "device", "name", "shapes", "dtypes", "arguments"
    gpu_ns, dense = pl.col("gpu_ns").cast(pl.Float64), pl.col("dense")
    # A matmul's FLOPs say nothing of the transposes and memsets around it.
    main = pl.col("kernel_category").is_in(DENSE)
    counts = ~dense | main | (pl.col("is_kernel") & ~main.any().over(operator))

    def share(amount: str) -> pl.Expr:
        least_ns = pl.col(amount) / pl.col(f"peak_{amount}_per_s") * 1e9
        whole = least_ns.sum() / gpu_ns.filter(counts).sum()
        return pl.when(least_ns.count() > 0).then(whole).over(operator)

    constant = (pl.col("bytes") == pl.col("written_bytes")) & (pl.col("flops") == 0)
    flipped = pl.when(constant.all().over(operator)).then(_CONSTANT_DATA).otherwise(1)
    shares = frame.with_columns(counts=counts).with_columns(
        memory=share("bytes") * flipped, compute=share("flops")
    )
    known = pl.when(dense).then("compute").otherwise("memory").is_finite()
    shares = shares.filter("counts", known).with_columns(**_by_pipe(pl.col("compute")))
    means = ((pl.col(name).clip(0, 1) * gpu_ns).sum() / gpu_ns.sum() for name in _PEAKS)
    return shares.group_by(name="kernel", size="work_size").agg(*means, time=gpu_ns.sum())


def _from_counters(handle: Handle) -> pl.DataFrame:
    found = kernels.roofline(handle, None).drop_nulls("bandwidth_share")
    # The counters' `fp16` is work outside the tensor cores.
    found = found.with_columns(pl.col("precision").replace("fp16", "fp32").fill_null("tensor"))
    return found.unique("name", keep="first", maintain_order=True).select(
        "name",
        size=pl.lit(None, pl.Int64),
        memory="bandwidth_share",
        **_by_pipe(pl.col("compute_share")),
        time=pl.col("count") * pl.col("mean_ns"),
    )


def rates(handle: Handle) -> _Rates:
    """The argument of the core's analyses of energy. It costs nothing where no work is known."""
    return handle.cached("rates", lambda: _rates(handle))


def _rates(handle: Handle) -> _Rates:
    if not handle.core.count("sensors"):
        return []
    parts = []
    if handle.timed("operator_launches", False).height:
        parts.append(_from_shapes(launches(handle)))
    if handle.core.count("counters"):
        parts.append(_from_counters(handle))
    # Sums come in no fixed order, and their last digits must not change the cache's key.
    shares = pl.col(_PEAKS).fill_nan(None).fill_null(0).clip(0, 1).round(4)
    return [
        (name, size, tuple(rest))
        for part in parts
        for name, size, *rest in part.sort("time", "name", "size", descending=True)
        .head(_MOST_RATES)
        .select("name", "size", shares)
        .iter_rows()
    ]


def _by_class(frame: pl.DataFrame, *keys: str) -> pl.DataFrame:
    groups = frame.group_by(*keys, *_CLASS, maintain_order=True)
    return groups.agg(ns=pl.col("inside_ns").cast(pl.Float64).sum())


def of_groups(handle: Handle, frame: pl.DataFrame, keys: list[str]) -> pl.DataFrame:
    """The energy of each group of `launches`, with its interval and its `basis`."""
    groups = _by_class(frame, *keys).group_by(keys, maintain_order=True).agg(*_CLASS, "ns")
    listed = [list(zip(*columns, strict=True)) for columns in groups.drop(keys).iter_rows()]
    every = _by_class(launches(handle, always=True)).rows()
    return groups.select(keys).hstack(handle.frame("group_energy", rates(handle), every, listed))
