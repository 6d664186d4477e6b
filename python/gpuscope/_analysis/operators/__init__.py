"""The GPU's time, FLOPs and energy by operator, by module and by step."""

import polars as pl

from gpuscope._analysis import energy
from gpuscope._analysis.operators import modules
from gpuscope._analysis.operators.inputs import parse_shapes
from gpuscope._analysis.operators.launches import DENSE, launches
from gpuscope._common.expressions import known_total, ratio
from gpuscope._engine.handle import Handle

__all__ = [
    "category_energy",
    "launches",
    "module_summary",
    "operator_summary",
    "parse_shapes",
    "step_summary",
]

# FLOPs are totalled only if this part of the matmuls, convolutions and attention has a model.
_ENOUGH = 0.8
_ENERGY = ["energy_j", "energy_low_j", "energy_high_j"]
_STEP_COLUMNS = ["flops", "mfu", "hfu", "modelled_share"]

_flops, _bytes, _gpu_ns, _dense = map(pl.col, ("flops", "bytes", "gpu_ns", "dense"))
_needs_model = _dense | pl.col("kernel_category").is_in(DENSE) | pl.col("category").is_in(DENSE)


def _time(where: pl.Expr) -> pl.Expr:
    return _gpu_ns.filter(where).sum()


def _main(frame: pl.DataFrame, keys: list[str], column: str) -> pl.DataFrame:
    """The value of a column that has most of each group's time."""
    times = frame.group_by(*keys, column).agg(_gpu_ns.sum()).sort("gpu_ns", column)
    return times.group_by(keys).agg(pl.last(column))


def _chosen(handle: Handle, steady: bool) -> pl.DataFrame:
    frame = launches(handle, always=True)
    return frame.filter("steady") if steady else frame.with_columns(phase=pl.lit(None, pl.String))


def operator_summary(handle: Handle, steady: bool) -> pl.DataFrame:
    frame = _chosen(handle, steady).with_columns(
        module="folded", unnamed=pl.when(pl.col("name").is_null()).then("category")
    )
    keys = ["name", "shapes", "dtype", "phase", "unnamed"]

    def share(amount: pl.Expr, peak: str) -> pl.Expr:
        least_ns = amount / pl.col(peak) * 1e9
        return ratio(least_ns.sum(), _time(least_ns.is_not_null()))

    found = frame.group_by(keys).agg(
        pl.sum("count", "gpu_ns"),
        *(known_total(pl.col(name)).alias(name) for name in ("flops", "bytes")),
        seen_share=ratio(pl.sum("seen_ns"), _time(pl.col("name").is_not_null())),
        flops_per_s=ratio(_flops.sum() * 1e9, _time(_flops.is_not_null())),
        bytes_per_s=ratio(_bytes.sum() * 1e9, _time(_bytes.is_not_null())),
        compute=share(_flops, "peak_flops_per_s"),
        memory=share(_bytes, "peak_bytes_per_s"),
        dense=_dense.any(),
    )
    for column in ("category", "module", "call_site"):
        found = found.join(_main(frame, keys, column), keys, nulls_equal=True)
    found = found.join(energy.of_groups(handle, frame, keys), keys, nulls_equal=True)
    compute, memory = pl.col("compute"), pl.col("memory")
    # Each roof alone says something only of the work that it usually bounds.
    known = pl.when(_dense).then(compute).otherwise(memory).is_not_null()
    return found.sort("gpu_ns", *keys, descending=[True] + [False] * len(keys)).select(
        *["name", "shapes", "dtype", "category", "phase", "count", "gpu_ns", "seen_share"],
        *["flops", "bytes", "flops_per_s", "bytes_per_s"],
        ratio(_flops, _bytes).alias("flops_per_byte"),
        pl.when(known).then(pl.max_horizontal(compute, memory)).alias("peak_share"),
        pl.when(compute > memory)
        .then(pl.lit("compute"))
        .when(compute <= memory)
        .then(pl.lit("memory"))
        .alias("bound"),
        *_ENERGY,
        "module",
        "call_site",
        "basis",
    )


def category_energy(handle: Handle, steady: bool) -> pl.DataFrame:
    frame, keys = _chosen(handle, steady), ["category", "phase"]
    found = frame.group_by(keys).agg(_gpu_ns.sum())
    found = found.join(energy.of_groups(handle, frame, keys), keys, nulls_equal=True)
    return found.sort("energy_j", "gpu_ns", *keys, descending=True, nulls_last=True)


def module_summary(handle: Handle, fold: bool, steady: bool) -> pl.DataFrame:
    frame = _chosen(handle, steady).rename({"folded" if fold else "module": "path"})
    frame = frame.drop("module", strict=False).drop_nulls("path")
    # The steady state's rows are in the order of the launches.
    paths = frame.sort(~pl.col("steady"), "backward", maintain_order=True)["path"]
    frame = frame.join(modules.ancestors(paths.unique(maintain_order=True)), "path")
    entered = pl.col("entered").str.count_matches(".", literal=True) <= pl.col("depth")
    known = ratio(_time(_dense), _time(_needs_model))
    flops = _flops.filter(_dense).sum()
    found = frame.group_by("module", "parent", "depth", "phase", "order").agg(
        pl.col("launch_count").filter(entered).sum().replace(0, None).alias("count"),
        _gpu_ns.sum(),
        _time(pl.col("path") == pl.col("module")).alias("self_ns"),
        _time(~pl.col("backward")).alias("forward_ns"),
        _time(pl.col("backward")).alias("backward_ns"),
        ratio(pl.sum("seen_ns"), _gpu_ns.sum()).alias("seen_share"),
        ratio(_time(_flops.is_not_null()), _gpu_ns.sum()).alias("modelled_share"),
        pl.when(known >= _ENOUGH).then(flops).alias("flops"),
        known_total(_bytes).alias("bytes"),
        ratio(flops * 1e9, _gpu_ns.sum() * known).alias("flops_per_s"),
    )
    keys = ["module", "phase"]
    found = found.join(energy.of_groups(handle, frame, keys), keys, nulls_equal=True)
    return found.sort("phase", "order").drop("order")


def step_summary(handle: Handle) -> pl.DataFrame:
    steps = handle.timed("step_summary").with_columns(
        token_energy_j=ratio(pl.col("energy_j"), pl.col("tokens"))
    )
    if handle.timed("operator_launches", False).is_empty():
        return steps.with_columns(pl.lit(None, pl.Float64).alias(name) for name in _STEP_COLUMNS)
    # Where shapes change, only the `complete` steps have them.
    complete = pl.col("complete")
    done = complete & _dense
    needed = done & ~pl.col("recomputed") & (pl.col("category") != "optimizer")
    enough = ratio(_time(done), _time(complete & _needs_model)) >= _ENOUGH

    def busy_at_peak(chosen: pl.Expr) -> pl.Expr:
        """The time that all steps would take at the peak, going by the complete ones."""
        least_ns = (_flops / pl.col("peak_flops_per_s") * 1e9).filter(chosen)
        known = ratio(_time(done & pl.col("peak_flops_per_s").is_not_null()), _time(done)) > 0.99
        return pl.when(enough, known).then(least_ns.sum() * ratio(_gpu_ns.sum(), _time(complete)))

    keys, step_count = ["rank", "device", "phase"], pl.col("step_count").filter(complete).sum()
    found = (
        launches(handle)
        .filter("steady")
        .group_by(keys)
        .agg(
            flops=pl.when(enough).then(ratio(_flops.filter(needed).sum(), step_count)),
            mfu=busy_at_peak(needed),
            hfu=busy_at_peak(done),
            modelled_share=ratio(_time(_flops.is_not_null()), _gpu_ns.sum()),
        )
    )
    steps = steps.join(found, keys, "left", nulls_equal=True, maintain_order="left")
    wall_ns = pl.col("count") * pl.col("mean_ns")
    return steps.with_columns(ratio(pl.col(name), wall_ns).alias(name) for name in ("mfu", "hfu"))
