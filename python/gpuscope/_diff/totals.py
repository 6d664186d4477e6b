"""The time and the energy of a whole run."""

from dataclasses import replace

import polars as pl

from gpuscope._diff.estimates import TOTAL, Estimate, Key, Measure, Noise
from gpuscope._diff.loops import Loop
from gpuscope._diff.run import Run


def _whole(run: Run, by_sensors: bool) -> dict[str, Estimate]:
    found = {}
    energy = run.energy
    if not run.gpu_time.is_empty():
        for metric, column in (("wall_ns", "span_ns"), ("gpu_ns", "busy_ns"), ("idle_ns",) * 2):
            found[metric] = Estimate(sum(run.gpu_time[column]) / run.gpus)
    elif by_sensors and energy.height:
        found["wall_ns"] = Estimate(
            energy.select(pl.col("end_ns") - pl.col("start_ns")).mean().item()
        )
    if energy.height:
        found["energy_j"] = Estimate(sum(energy["total_j"]) / energy.height)
    return found


def _steady(loop: Loop) -> dict[str, Estimate]:
    found = {}
    frame = loop.steady.with_columns(
        wall_ns="duration_ns", idle_ns=pl.col("duration_ns") - pl.col("gpu_ns")
    )
    for metric in ("wall_ns", "gpu_ns", "idle_ns", "energy_j"):
        if (known := frame.drop_nulls(metric)).height:
            sums = known.group_by("batch").agg(pl.len(), pl.col(metric).cast(pl.Float64).sum())
            _, sizes, parts = map(pl.Series.to_list, sums.sort("batch"))
            total = sum(parts)
            error = Noise.single_sample * total / known.height
            jitter = Noise.pause_ns * (metric in ("wall_ns", "idle_ns"))
            found[metric] = Estimate(total, 0, error, None, sizes, parts, jitter).times(
                1 / known.height
            )
    return found


def _with_floors(
    run: Run, estimates: dict[str, Estimate], launches: float, waiting: float, idle_j: float
) -> dict[str, Estimate]:
    """Busy time is as steady as the kernels. Idle time is as unsteady as the host."""
    wall, idle, joules = (
        estimates[metric].value if metric in estimates else 0.0
        for metric in ("wall_ns", "idle_ns", "energy_j")
    )
    of_work = run.noise.gpu_floor(wall - idle, launches)
    floors = {
        "wall_ns": of_work + waiting * idle,
        "gpu_ns": of_work,
        "idle_ns": of_work + waiting * idle,
        "energy_j": (of_work / wall if wall else run.noise.gpu) * joules + run.noise.power * joules,
    }
    floors["energy_j"] += waiting * idle_j
    return {metric: replace(one, floor=floors[metric]) for metric, one in estimates.items()}


def totals(run: Run, *, by_sensors: bool) -> dict[Key, Measure]:
    """`by_sensors` lets the span of the power readings stand for that of the work."""
    launches = sum(one.run.count or 0 for one in run.work.values())
    energy = run.energy
    idle_j = float(energy["idle_j"].sum()) / energy.height if energy.height else 0.0
    whole = _with_floors(run, _whole(run, by_sensors), launches, run.noise.start_up, idle_j)
    if not (run.loop and run.iterations):
        return {
            ("run", TOTAL, key): run.with_iteration(one, looped=True) for key, one in whole.items()
        }

    each = _steady(run.loop)
    idle_j = 0.0
    if {"idle_ns", "energy_j"} <= each.keys() and each["wall_ns"].value:
        idle_j = each["energy_j"].value * each["idle_ns"].value / each["wall_ns"].value
    each = _with_floors(run, each, launches / run.iterations, run.noise.host, idle_j)
    return {
        ("run", TOTAL, metric): Measure(one, each[metric], looped=True)
        for metric, one in whole.items()
        if metric in each
    }
