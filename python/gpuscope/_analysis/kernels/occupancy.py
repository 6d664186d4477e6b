"""How many blocks of a launch shape an SM can hold at once, and what sets that number."""

import math
from collections.abc import Iterable
from typing import Any

import polars as pl

from gpuscope._analysis.kernels.gpus import WARP_THREADS, Gpu, Gpus
from gpuscope._common.expressions import known_total

_QUARTERS = 4
"""An SM has this many schedulers, each with its own part of the registers."""
_REGISTER_UNIT = 256
_MOST_THREADS = 1024
_AMPERE = 8
_TURING = (7, 5)
_CARVEOUTS_KIB = (0, 8, 16, 32, 64, 100, 132, 164, 196)
"""How much of its cache an SM can make shared memory, apart from its most."""
# Of limits that tie, the first is named.
_LIMITERS = ("warps", "registers", "blocks", "shared_memory", "barriers")

_SHAPE = [f"{part}_{axis}" for part in ("grid", "block") for axis in "xyz"]
_SHAPE += ["registers", "shared_memory_bytes", "carveout_pct"]
_SCHEMA = pl.Schema(
    {
        "name": pl.String(),
        **dict.fromkeys([*_SHAPE, "count", "total_ns", "blocks", "threads"], pl.Int64()),
        "blocks_per_sm": pl.Int64(),
        "occupancy_pct": pl.Float64(),
        "limiter": pl.String(),
        "waves": pl.Float64(),
        "achieved_occupancy_pct": pl.Float64(),
        "sm_count": pl.Int64(),
        "gpu": pl.String(),
    }
)


def _round_up(number: int, unit: int) -> int:
    return -(-number // unit) * unit


def _carved_out(gpu: Gpu, most_bytes: int, asked_pct: int | None, block_bytes: int) -> int:
    """The least shared memory that an SM can have, of what was asked for and of one block."""
    if asked_pct is None or asked_pct < 0:
        return most_bytes
    least_kib = 32 if (gpu.major, gpu.minor) == _TURING else 0
    needed = max(most_bytes * asked_pct // 100, block_bytes, least_kib << 10)
    return min([kib << 10 for kib in _CARVEOUTS_KIB if kib << 10 >= needed] + [most_bytes])


def limits(
    gpu: Gpu,
    threads: int | None,
    registers: int | None,
    shared_bytes: int | None,
    carveout_pct: int | None = None,
) -> dict[str, float | None]:
    """The blocks that each of an SM's resources has room for."""
    found: dict[str, float | None] = dict.fromkeys(_LIMITERS)
    found |= {"blocks": gpu.blocks, "barriers": math.inf}
    if not (gpu.major and threads and threads > 0):
        return found
    warps = -(-threads // WARP_THREADS)
    if gpu.warps:
        found["warps"] = gpu.warps // warps if threads <= _MOST_THREADS else 0
    if gpu.registers and registers is not None and registers >= 0:
        of_warp = _round_up(registers * WARP_THREADS, _REGISTER_UNIT)
        held = gpu.registers // _QUARTERS // of_warp * _QUARTERS if of_warp else None
        found["registers"] = math.inf if held is None else held // warps
    if gpu.shared_bytes and shared_bytes is not None and shared_bytes >= 0:
        # From Ampere on, the driver keeps some of each block's shared memory for itself.
        reserved, unit = (1024, 128) if gpu.major >= _AMPERE else (0, 256)
        taken = _round_up(shared_bytes + reserved, unit)
        room = _carved_out(gpu, gpu.shared_bytes, carveout_pct, taken)
        found["shared_memory"] = room // taken if taken else math.inf
    return found


def _described(shape: dict[str, Any], gpu: Gpu) -> dict[str, Any]:
    row = dict(shape)
    row |= {"gpu": gpu.name, "sm_count": shape.get("sm_count") or gpu.sm_count}
    for total, part in (("blocks", "grid"), ("threads", "block")):
        x, y, z = (shape[f"{part}_{axis}"] for axis in "xyz")
        size = shape.get(total) or (x or 0) * (y or 1) * (z or 1)
        row[total] = size if 0 < size < 2**63 else None
    needs = shape["registers"], shape["shared_memory_bytes"], shape["carveout_pct"]
    room = limits(gpu, row["threads"], *needs)
    # A profiler's own limits allow for what a shape does not show, such as a small carve-out.
    room |= {key: limit for key in room if (limit := shape.get(f"limit_{key}"))}
    known = {key: limit for key, limit in room.items() if limit is not None}
    limiter = min(known, key=known.__getitem__)
    # A kernel that ran had room for a block, so with none the figures are not to be trusted.
    if len(known) < len(room) or not known[limiter]:
        return row
    blocks = int(known[limiter])
    row |= {"blocks_per_sm": blocks, "limiter": limiter}
    row["occupancy_pct"] = shape.get("theoretical_pct")
    if row["threads"] and gpu.warps:
        row["occupancy_pct"] = 100 * blocks * -(-row["threads"] // WARP_THREADS) / gpu.warps
    if row["blocks"] and row["sm_count"]:
        row["waves"] = row["blocks"] / (row["sm_count"] * blocks)
    return row


def _profiled(launches: pl.DataFrame, gpus: Gpus) -> list[dict[str, Any]]:
    sizes = [*_SHAPE, "blocks", "threads", "sm_count", *(f"limit_{key}" for key in _LIMITERS)]
    launches = launches.with_columns(carveout_pct=None).with_columns(pl.col(sizes).cast(pl.Int64))
    shapes = launches.group_by("rank", "device", "name", *sizes, maintain_order=True).agg(
        pl.first("theoretical_pct"),
        count=pl.len(),
        total_ns=known_total(pl.col("duration_ns")).cast(pl.Int64, strict=False),
        achieved_occupancy_pct=pl.mean("achieved_pct"),
    )
    rows = shapes.iter_rows(named=True)
    return [_described(row, gpus.at(row["rank"], row["device"])) for row in rows]


def of_shapes(
    timed: Iterable[tuple[Gpu, pl.DataFrame]], launches: pl.DataFrame, gpus: Gpus
) -> pl.DataFrame:
    """`timed` has the timeline's launch shapes on each GPU, and `launches` those with counters."""
    rows = (_described(row, gpu) for gpu, shapes in timed for row in shapes.iter_rows(named=True))
    frame, profiled = _pooled(rows), _pooled(_profiled(launches, gpus))
    achieved, size = "achieved_occupancy_pct", ["name", "blocks", "threads"]
    frame = frame.update(profiled.group_by(size).agg(pl.mean(achieved)), on=size)
    # Counters with no shape can still be placed, if the kernel has only one.
    alone = frame.filter(pl.len().over("name") == 1)
    shapeless = profiled.filter(pl.col("blocks").is_null()).join(alone, "name", "semi")
    frame = frame.update(shapeless.group_by("name").agg(pl.mean(achieved)), on="name")
    frame = pl.concat([frame, profiled.join(frame, "name", "anti")])
    return frame.sort("total_ns", descending=True, nulls_last=True, maintain_order=True)


def _pooled(rows: Iterable[dict[str, Any]]) -> pl.DataFrame:
    """One row for a shape that ran on several GPUs of one model."""
    frame = pl.DataFrame([[row.get(key) for key in _SCHEMA] for row in rows], _SCHEMA, orient="row")
    sums = [pl.sum("count"), known_total(pl.col("total_ns")), pl.mean("achieved_occupancy_pct")]
    keys = [key for key in _SCHEMA if key not in ("count", "total_ns", "achieved_occupancy_pct")]
    return frame.group_by(keys, maintain_order=True).agg(sums).select(_SCHEMA.names())
