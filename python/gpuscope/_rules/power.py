"""Rules on the board's clocks and energy."""

from collections.abc import Iterator

import polars as pl

from gpuscope._common.units import duration, energy, percent, power
from gpuscope._rules.finding import Finding, Saving
from gpuscope._rules.run import Run, largest, total

RULES = ("throttling", "idle-energy")

_BUCKET_NS = 10**9
_MOST_BUCKETS = 2000
_IDLE_SHARE = 0.2
# The bits of NVML's mask that are not the user's own choice, and what to do about each.
_REASONS = {
    "the power limit": (
        0x04,
        "This is usual under a heavy load. Check that the limit is the board's default "
        "(nvidia-smi -q -d POWER). `gpuscope tune` finds a clock that needs less energy.",
    ),
    "heat": (0x60, "Check the cooling of this GPU, or move to another node and report this one."),
    "a hardware slowdown": (
        0x88,
        "Check the power supply and the cooling, or move to another node and report this one.",
    ),
}


def find(run: Run) -> Iterator[Finding]:
    if run.timed and run.trace.sensors.select("time_ns").head(1).collect().height:
        yield from filter(run.is_worthwhile, (*_throttling(run), *_idle_energy(run)))


def _throttling(run: Run) -> Iterator[Finding]:
    start_ns, end_ns = run.trace.span_ns or (0, 0)
    width_ns = max(_BUCKET_NS, (end_ns - start_ns) // _MOST_BUCKETS)
    is_clock = pl.col("sensor") == "sm_clock_mhz"
    value = pl.col("value")
    mask: pl.Expr = pl.when(~is_clock).then(value.cast(pl.Int64, strict=False))
    # A thermal slowdown also sets the bit of all hardware slowdowns.
    mask = pl.when(mask & 0x40 > 0).then(mask & ~0x08).otherwise(mask)
    readings = run.trace.sensors.filter(is_clock | (pl.col("sensor") == "throttle_reasons"))
    buckets = (
        readings.filter(value.is_finite())
        .with_columns(clock=pl.when(is_clock).then(value), mask=mask)
        .group_by("rank", "device", bucket=(pl.col("time_ns") - start_ns) // width_ns)
        .agg(
            *((pl.col("mask") & bits > 0).mean().alias(why) for why, (bits, _) in _REASONS.items()),
            clock=pl.mean("clock"),
            fastest=pl.max("clock"),
            start_ns=pl.min("time_ns"),
            end_ns=pl.max("time_ns"),
        )
        .collect(engine="streaming")
    )
    place = ["rank", "device"]
    rated = run.trace.devices.group_by(place).agg(rated=pl.max("max_sm_clock_mhz")).collect()
    buckets = buckets.join(rated, place, "left").sort(*place, "bucket")
    buckets = buckets.with_columns(
        full=pl.max_horizontal("rated", pl.max("fastest").over(place)),
        length_ns=(pl.max("end_ns") - pl.min("start_ns")).over(place) / pl.len().over(place),
    )
    for why, (_, fix) in _REASONS.items():
        held = buckets.filter(pl.col(why) > 0, pl.col("clock") > 0)
        held = held.with_columns(held_ns=pl.col(why) * pl.col("length_ns"))
        held = held.with_columns(lost_ns=pl.col("held_ns") * (1 - pl.col("clock") / pl.col("full")))
        if not (lost_ns := total(held, "lost_ns")):
            continue
        worst = largest(held, "lost_ns")
        gpus = held.n_unique(place)
        whose = f"rank {worst['rank']}" + (f", GPU {worst['device']}" if worst["device"] else "")
        yield Finding(
            "throttling",
            "energy",
            why,
            f"The clock was held down by {why} for {duration(total(held, 'held_ns') / gpus)}"
            + (f" on each of {gpus:,} GPUs" if gpus > 1 else "")
            + f". At worst it ran at {worst['clock']:,.0f} of {worst['full']:,.0f} MHz"
            + (f", on {whose}." if buckets.n_unique(place) > 1 else "."),
            fix,
            # Kernels that wait for memory lose nothing, and those that compute lose it all.
            Saving.of_time(0, lost_ns),
            rank=worst["rank"],
            device=worst["device"],
            start_ns=worst["start_ns"],
            end_ns=worst["end_ns"],
        )


def _idle_energy(run: Run) -> Iterator[Finding]:
    def idles(part: Run) -> bool:
        return total(part.gpu_time, "idle_ns") > _IDLE_SHARE * total(part.gpu_time, "span_ns")

    if not (idles(run) and idles(run.loop)):
        return
    gaps = run.loop.gpu_time.select("rank", "device", "idle_ns")
    boards = run.energy.join(gaps, ["rank", "device"], nulls_equal=True)
    resting_j = pl.col("idle_ns") * pl.col("idle_power_w") / 1e9
    boards = boards.drop_nulls(["idle_power_w", "idle_j"]).with_columns(
        most_j=pl.col("idle_j") - pl.col("copy_j").fill_null(0)
    )
    boards = boards.with_columns(gaps_j=pl.min_horizontal(resting_j, "most_j"))
    gaps_j, whole_j = total(boards, "gaps_j"), total(run.energy, "total_j")
    if gaps_j <= 0 or whole_j <= 0:
        return
    idle_ns = total(boards, "idle_ns")
    yield Finding(
        "idle-energy",
        "energy",
        "gaps between kernels",
        f"The GPU drew about {power(gaps_j / idle_ns * 1e9)} through {duration(idle_ns)} with "
        f"nothing to run: {energy(gaps_j)}, or {percent(gaps_j / whole_j)} of the run's energy.",
        "Close the gaps: `gpuscope kernels --section idle` gives their causes. Failing that, let "
        "another job share the GPU.",
        Saving("j", gaps_j / 2, 0, gaps_j),
        # It is the effect of what the rules on time name.
        "info",
    )
