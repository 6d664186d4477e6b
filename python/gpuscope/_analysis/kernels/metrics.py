"""The quantities that analyses need, under whichever names `counters` has them."""

import re

import polars as pl

PRECISIONS = {"fp64": "d", "fp32": "f", "fp16": "h"}
_SECTOR_BYTES = 32


def _host_sectors(*parts: str) -> list[str]:
    return [
        f"{unit}__t_sectors{source}_aperture_sysmem{part}.sum"
        for unit in ("lts", "syslts")
        for part in parts
        for source in ("_srcunit_tex", "")
    ]


def _operations() -> dict[str, list[str]]:
    names = {}
    for precision, letter in PRECISIONS.items():
        for operation in ("add", "mul", "fma"):
            tail = f"__sass_thread_inst_executed_op_{letter}{operation}_pred_on.sum"
            shown = f"Predicated-On {letter.upper()}{operation.upper()}"
            names[f"{precision}_{operation}"] = [f"smsp{tail}", f"sm{tail}"]
            names[f"{precision}_{operation}_per_cycle"] = [
                f"smsp{tail}.per_cycle_elapsed",
                f"{shown} Thread Instructions Executed Per Cycle",
            ]
        shown = f"Predicated-On {letter.upper()}FMA Operations Per Cycle"
        names[f"{precision}_fma_flops_per_cycle"] = [shown]
    # Blackwell has instructions that work on two values in single precision.
    for name in ("add", "mul", "fma"):
        names[f"pair_{name}"] = [f"smsp__sass_thread_inst_executed_op_f{name}2_pred_on.sum"]
    return names


# The names on Nsight Compute's raw page, then those on its details page. The first present wins.
_NAMES = {
    "duration_ns": ["gpu__time_duration.sum", "gpu__time_duration.avg", "Duration"],
    "blocks": ["launch__grid_size", "Grid Size"],
    "threads": ["launch__block_size", "Block Size"],
    **{f"{part}_{x}": [f"launch__{part}_dim_{x}"] for part in ("grid", "block") for x in "xyz"},
    "registers": ["launch__registers_per_thread", "Registers Per Thread"],
    "static_bytes": ["launch__shared_mem_per_block_static", "Static Shared Memory Per Block"],
    "dynamic_bytes": ["launch__shared_mem_per_block_dynamic", "Dynamic Shared Memory Per Block"],
    "sm_count": ["launch__sm_count", "# SMs"],
    "limit_warps": ["launch__occupancy_limit_warps", "Block Limit Warps"],
    "limit_registers": ["launch__occupancy_limit_registers", "Block Limit Registers"],
    "limit_blocks": ["launch__occupancy_limit_blocks", "Block Limit SM"],
    "limit_shared_memory": ["launch__occupancy_limit_shared_mem", "Block Limit Shared Mem"],
    "limit_barriers": ["launch__occupancy_limit_barriers", "Block Limit Barriers"],
    "theoretical_pct": ["sm__maximum_warps_per_active_cycle_pct", "Theoretical Occupancy"],
    "achieved_pct": ["sm__warps_active.avg.pct_of_peak_sustained_active", "Achieved Occupancy"],
    "sm_hz": [
        "smsp__cycles_elapsed.avg.per_second",
        "sm__cycles_elapsed.avg.per_second",
        "gpc__cycles_elapsed.avg.per_second",
        "SM Frequency",
    ],
    "sm_pct": ["sm__throughput.avg.pct_of_peak_sustained_elapsed", "Compute (SM) Throughput"],
    "tensor_pct": [
        "sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_elapsed",
        "sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_active",
        "sm__pipe_tensor_cycles_active_realtime.avg.pct_of_peak_sustained_elapsed",
    ],
    "dram_read_bytes": ["dram__bytes_read.sum", "dram__bytes_op_read.sum"],
    "dram_write_bytes": ["dram__bytes_write.sum", "dram__bytes_op_write.sum"],
    "dram_bytes": ["dram__bytes.sum"],
    "dram_bytes_per_s": ["dram__bytes.sum.per_second", "Memory Throughput", "DRAM Bandwidth"],
    "dram_pct": [
        "dram__throughput.avg.pct_of_peak_sustained_elapsed",
        "gpu__dram_throughput.avg.pct_of_peak_sustained_elapsed",
        "DRAM Throughput",
    ],
    "dram_peak_bytes_per_cycle": [
        "dram__bytes.sum.peak_sustained",
        "Theoretical DRAM Bytes Accessible",
    ],
    "dram_hz": ["dram__cycles_elapsed.avg.per_second", "DRAM Frequency"],
    "memory_khz": ["device__attribute_memory_clock_rate"],
    "bus_bits": ["device__attribute_global_memory_bus_width"],
    "l2_read_sectors": ["lts__t_sectors_srcunit_tex_op_read.sum"],
    "l2_read_bytes": ["lts__t_bytes_equiv_l1sectormiss_pipe_lsu_mem_global_op_ld.sum"],
    "host_sectors": _host_sectors("", "_lookup_miss"),
    "host_read_sectors": _host_sectors("_op_read", "_op_read_lookup_miss"),
    "host_write_sectors": _host_sectors("_op_write", "_op_write_lookup_miss"),
    **_operations(),
}
_TENSOR_FLOPS = r"^sm__ops_path_tensor_src_(fp|bf|tf)\d\w*\.sum$"
_KEYS = ["rank", "device", "launch", "name"]


def known_sum(*terms: pl.Expr | str) -> pl.Expr:
    """The sum of the terms that are known, or null if none is."""
    every = [*terms, pl.lit(None, pl.Float64)]
    return pl.when(pl.coalesce(every).is_not_null()).then(pl.sum_horizontal(every))


def launches(counters: pl.LazyFrame) -> pl.DataFrame:
    """A row for each profiled launch, and a Float64 column for each quantity."""
    metric, value = pl.col("metric"), pl.col("value")
    # The details page has this name for both a percentage and a rate.
    ambiguous = (metric == "Memory Throughput") & pl.col("unit").ne_missing("byte/s")
    wanted = metric.is_in([name for names in _NAMES.values() for name in names])
    wanted |= metric.str.contains(_TENSOR_FLOPS)
    rows = counters.filter(wanted, ~ambiguous, value.is_between(0, 2.0**62))
    # Next to nothing is nothing, so that no quotient is infinite.
    wide = rows.select(*_KEYS, "metric", pl.when(value >= 1e-6).then(value).otherwise(0)).collect()
    wide = wide.pivot("metric", index=_KEYS, values="value", aggregate_function="first")

    def first(names: list[str]) -> pl.Expr:
        return pl.coalesce(*(name for name in names if name in wide), pl.lit(None, pl.Float64))

    # A count of tensor operations includes those whose names go on from its own.
    stems = [name.removesuffix(".sum") for name in wide.columns if re.match(_TENSOR_FLOPS, name)]
    totals = (stem for stem in stems if not stem.startswith(tuple(f"{s}_" for s in stems)))
    frame = wide.select(
        *_KEYS,
        tensor_flops=known_sum(*(f"{stem}.sum" for stem in totals)),
        **{key: first(names) for key, names in _NAMES.items()},
    )
    return frame.with_columns(
        duration_ns=pl.when(pl.col("duration_ns") > 0).then("duration_ns"),
        shared_memory_bytes=pl.col("static_bytes") + pl.col("dynamic_bytes"),
        host_bytes=pl.coalesce("host_sectors", known_sum("host_read_sectors", "host_write_sectors"))
        * _SECTOR_BYTES,
        l2_read_bytes=pl.coalesce(pl.col("l2_read_sectors") * _SECTOR_BYTES, "l2_read_bytes"),
    )
