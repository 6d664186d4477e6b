"""Places each profiled kernel under the roofs of its GPU."""

from dataclasses import dataclass

import polars as pl

from gpuscope._analysis.kernels.gpus import Gpus
from gpuscope._analysis.kernels.metrics import PRECISIONS, known_sum
from gpuscope._common.expressions import ratio
from gpuscope.errors import UsageError

_TRAFFIC = ("dram_bytes", "dram_read_bytes", "l2_read_bytes", "host_bytes")
_FAR_SHARE = 0.4
_PIPES = (*PRECISIONS, "tensor")
_GPU = pl.Schema(
    {
        "rank": pl.Int64(),
        "device": pl.Int64(),
        "gpu": pl.String(),
        **dict.fromkeys(["clock_mhz", "sheet_bytes_per_s"], pl.Float64()),
        **{f"{precision}_peak_per_cycle": pl.Float64() for precision in PRECISIONS},
    }
)


@dataclass(frozen=True)
class MeasuredRoofs:
    path: str
    gpu: str | None
    bytes_per_s: float | None
    flops_per_s: dict[str, float | None]


def _flops(precision: str, suffix: str) -> pl.Expr:
    add, mul, fma = (pl.col(f"{precision}_{name}{suffix}") for name in ("add", "mul", "fma"))
    # An instruction in half precision works on a pair of values.
    width = 2 if precision == "fp16" else 1
    fused = fma * 2 * width
    if suffix:
        fused = pl.coalesce(fused, f"{precision}_fma_flops_per_cycle")
    elif precision == "fp32":
        fused = known_sum(fused, 2 * known_sum("pair_add", "pair_mul", 2 * pl.col("pair_fma")))
    return known_sum(add * width, mul * width, fused)


def _with_gpus(launches: pl.DataFrame, gpus: Gpus) -> pl.DataFrame:
    rows = []
    for rank, device in launches.select("rank", "device").unique().iter_rows():
        gpu = gpus.at(rank, device)
        peaks = map(gpu.flops_per_cycle, PRECISIONS)
        numbers = (
            value and float(value) for value in (gpu.clock_mhz, gpu.bandwidth_bytes_per_s, *peaks)
        )
        rows.append((rank, device, gpu.name, *numbers))
    facts = pl.DataFrame(rows, _GPU, orient="row")
    return launches.join(facts, ["rank", "device"], "left", nulls_equal=True, maintain_order="left")


def _with_rates(launches: pl.DataFrame) -> pl.DataFrame:
    """Each amount and its rate from whichever was measured, and the data sheet's roofs."""
    seconds, hertz = pl.col("duration_ns") / 1e9, pl.col("sm_hz")
    used = pl.col("dram_pct") / 100
    moved = pl.coalesce(pl.col("dram_read_bytes") + pl.col("dram_write_bytes"), "dram_bytes")
    rate = pl.coalesce(ratio(moved, seconds), "dram_bytes_per_s")
    roof = pl.coalesce(
        "sheet_bytes_per_s",
        pl.col("memory_khz") * 2000 * pl.col("bus_bits") / 8,
        pl.col("dram_peak_bytes_per_cycle") * pl.col("dram_hz"),
        ratio(rate, used),
    )
    rate = pl.coalesce(rate, used * roof)
    columns = {
        "dram_bytes": pl.coalesce(moved, rate * seconds),
        "dram_bytes_per_s": rate,
        "roof_bytes_per_s": roof,
    }
    for precision in PRECISIONS:
        flops = _flops(precision, "")
        per_s = pl.coalesce(ratio(flops, seconds), _flops(precision, "_per_cycle") * hertz)
        clock = pl.coalesce(pl.col("clock_mhz") * 1e6, hertz)
        columns[f"{precision}_flops"] = pl.coalesce(flops, per_s * seconds)
        columns[f"{precision}_per_s"] = per_s
        columns[f"{precision}_roof"] = pl.col(f"{precision}_peak_per_cycle") * clock
    # The tensor cores' peak depends on the types, and follows from how busy they were.
    columns["tensor_per_s"] = ratio(pl.col("tensor_flops"), seconds)
    columns["tensor_roof"] = ratio(columns["tensor_per_s"], pl.col("tensor_pct") / 100)
    return launches.with_columns(**columns)


def _by_kernel(launches: pl.DataFrame) -> pl.DataFrame:
    def over_time(name: str) -> pl.Expr:
        weight = pl.col("duration_ns").fill_null(1).filter(pl.col(name).is_not_null())
        return ratio((pl.col(name).drop_nulls() * weight).sum(), weight.sum()).alias(name)

    rates = ["dram_bytes_per_s", "dram_pct", "sm_pct", "tensor_pct", "achieved_pct"]
    rates += [f"{precision}_per_s" for precision in _PIPES]
    means = [*_TRAFFIC, "duration_ns", "roof_bytes_per_s"]
    means += [f"{precision}_{part}" for precision in _PIPES for part in ("flops", "roof")]
    groups = launches.group_by("name", "gpu", maintain_order=True)
    return groups.agg(pl.mean(*means), *map(over_time, rates), count=pl.len().cast(pl.Int64))


def _with_roofs(kernels: pl.DataFrame, roofs: MeasuredRoofs | None) -> pl.DataFrame:
    if roofs is None:
        return kernels.with_columns(measured_roofs=False)
    same = pl.col("gpu").is_null() | (pl.col("gpu") == roofs.gpu).fill_null(True)
    if kernels.height and kernels.filter(same).is_empty():
        ran_on = kernels["gpu"][0]
        raise UsageError(f"{roofs.path} has the roofs of {roofs.gpu}, but this ran on {ran_on}")
    measured = {f"{precision}_roof": roof for precision, roof in roofs.flops_per_s.items()}
    measured["roof_bytes_per_s"] = roofs.bytes_per_s
    known = {name: roof for name, roof in measured.items() if roof}
    if not known:
        raise UsageError(f"{roofs.path} has no roofs: its sweeps of bandwidth and FMA did not run")
    chosen = {name: pl.when(same).then(roof).otherwise(name) for name, roof in known.items()}
    return kernels.with_columns(measured_roofs=same, **chosen)


def _with_main_precision(kernels: pl.DataFrame) -> pl.DataFrame:
    """The FLOPs of the precision that would take the longest at its roof, or that has the most."""

    def work(name: str) -> pl.Expr:
        amount = pl.coalesce(f"{name}_per_s", f"{name}_flops")
        return pl.coalesce(ratio(amount, pl.col(f"{name}_roof")), amount).alias(name)

    def of_main(part: str) -> pl.Expr:
        return pl.coalesce(pl.when(precision=name).then(f"{name}_{part}") for name in _PIPES)

    most = pl.col("most")
    kernels = kernels.with_columns(map(work, _PIPES)).with_columns(most=pl.max_horizontal(_PIPES))
    main = (pl.when(pl.col(name) == most, most > 0).then(pl.lit(name)) for name in _PIPES)
    # That it does none in the rarer precisions says little.
    none = pl.when(most == 0, pl.col("fp32").is_not_null()).then(0.0)
    return kernels.with_columns(precision=pl.coalesce(main)).with_columns(
        flops=pl.coalesce(of_main("flops"), none),
        flops_per_s=pl.coalesce(of_main("per_s"), none),
        roof_flops_per_s=of_main("roof"),
    )


def of_launches(launches: pl.DataFrame, gpus: Gpus, roofs: MeasuredRoofs | None) -> pl.DataFrame:
    kernels = _with_roofs(_by_kernel(_with_rates(_with_gpus(launches, gpus))), roofs)
    flops, flops_per_s, rate = map(pl.col, ("flops", "flops_per_s", "dram_bytes_per_s"))
    scalar = pl.when(flops == 0).then(0.0).otherwise(flops_per_s / pl.col("roof_flops_per_s"))
    kernels = _with_main_precision(kernels).with_columns(
        memory=pl.coalesce(ratio(rate, pl.col("roof_bytes_per_s")), pl.col("dram_pct") / 100),
        compute=pl.max_horizontal(scalar.fill_nan(None), pl.col("tensor_pct") / 100),
    )
    memory, compute = pl.col("memory"), pl.col("compute")
    # With no FLOPs, the SMs' throughput is the most that any of their pipes can be near its roof.
    most = pl.coalesce(compute, pl.col("sm_pct") / 100)
    frame = kernels.select(
        "name",
        "count",
        mean_ns="duration_ns",
        **{name: name for name in _TRAFFIC},
        dram_bytes_per_s=rate,
        precision="precision",
        flops=flops,
        flops_per_s=flops_per_s,
        flops_per_byte=pl.coalesce(ratio(flops_per_s, rate), ratio(flops, pl.col("dram_bytes"))),
        roof_bytes_per_s="roof_bytes_per_s",
        roof_flops_per_s="roof_flops_per_s",
        measured_roofs="measured_roofs",
        bandwidth_share=memory,
        compute_share=compute,
        bound=pl.when(memory < _FAR_SHARE, most < _FAR_SHARE)
        .then(pl.lit("neither"))
        .when(memory >= most)
        .then(pl.lit("memory"))
        .when(memory < compute)
        .then(pl.lit("compute")),
        tensor_pct="tensor_pct",
        sm_throughput_pct="sm_pct",
        achieved_occupancy_pct="achieved_pct",
        gpu="gpu",
    )
    frame = frame.with_columns(pl.col(_TRAFFIC).round().cast(pl.Int64, strict=False))
    time = pl.col("count") * pl.col("mean_ns")
    return frame.sort(time, descending=True, nulls_last=True, maintain_order=True)
