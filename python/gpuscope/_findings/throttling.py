"""The rule on clocks that were held down."""

from collections.abc import Iterator

import polars as pl

from gpuscope._common.units import duration
from gpuscope._findings.finding import Finding, Saving
from gpuscope._findings.run import WORTH_SHARE, Run, largest, total

RULES = ("throttling",)

_PLACE = ["rank", "device"]
_SENSORS = {"clock": "sm_clock_mhz", "mask": "throttle_reasons", "used": "sm_utilization_pct"}
# Readings are held in memory a window at a time.
_WINDOW_ROWS = 1 << 19
_MOST_WINDOWS = 200
# A longer time with no reading is a hole in the log, unless it is the usual one.
_HOLE_NS = 10**10
_BUSY_SHARE = 0.8
_SAG_SHARE = 0.9
_NOTABLE_SHARE = 0.1

# The bits of NVML's mask.
_IDLE, _SETTING, _POWER, _SLOWDOWN, _SOFT_HEAT, _HARD_HEAT, _BRAKE = 1, 2, 4, 8, 0x20, 0x40, 0x80
_UNRECORDED = "an unrecorded cause"
_FIXES = {
    "the power limit": (
        "This is usual under a heavy load. Check that the limit is the board's default "
        "(nvidia-smi -q -d POWER). `gpuscope tune` finds a clock that needs less energy."
    ),
    "heat": "Check the cooling of this GPU, or move to another node and report this one.",
    "a hardware slowdown": (
        "Check the power supply and the cooling, or move to another node and report this one."
    ),
    _UNRECORDED: (
        "Compare the power with its limit, and look at the temperature. `gpuscope record` keeps "
        "the driver's reasons, as does nvidia-smi's clocks_event_reasons.active."
    ),
}


def _has(bits: int) -> pl.Expr:
    return pl.col("mask") & bits > 0


def _states(readings: pl.DataFrame, times: pl.DataFrame) -> pl.DataFrame:
    """The time that each GPU spent at each clock and mask, between its first work and its last."""
    values = {k: pl.col("value").filter(sensor=name).first() for k, name in _SENSORS.items()}
    states = readings.group_by(*_PLACE, "time_ns").agg(**values).sort("time_ns")
    step = pl.col("time_ns").diff().shift(-1).fill_null(0).cast(pl.Float64)
    states = states.with_columns(
        pl.col(*_SENSORS).forward_fill().over(_PLACE),
        ns=step.clip(upper_bound=(3 * step.median()).clip(_HOLE_NS)).over(_PLACE),
    )
    states = states.join(times, _PLACE, "left", nulls_equal=True)
    states = states.filter(pl.col("time_ns").is_between("start_ns", "end_ns").fill_null(True))
    busy = pl.col("busy_ns") / (pl.col("busy_ns") + pl.col("idle_ns"))
    use = pl.coalesce(pl.col("used") / 100, busy).fill_nan(None)
    return states.group_by(
        *_PLACE,
        clock=pl.when(pl.col("clock") > 0).then(pl.col("clock").round()),
        mask=pl.col("mask").cast(pl.Int64, strict=False),
        loaded=use >= _BUSY_SHARE,
    ).agg(pl.sum("ns"), start_ns=pl.min("time_ns"), end_ns=pl.max("time_ns"))


def _all_states(run: Run) -> Iterator[pl.DataFrame]:
    first_ns, last_ns = run.trace.span_ns or (0, -1)
    count = run.trace.sensors.select(pl.len()).collect().item()
    step_ns = (last_ns - first_ns) // min(count // _WINDOW_ROWS + 1, _MOST_WINDOWS) + 1
    wanted = pl.col("sensor").is_in(_SENSORS.values()), pl.col("value").is_finite()
    for start_ns in range(first_ns, last_ns + 1, step_ns):
        part = run.trace.select(start_ns=start_ns, end_ns=min(start_ns + step_ns, last_ns + 1))
        if (readings := part.sensors.filter(wanted).collect()).height:
            yield _states(readings, run.frame("gpu_time", False))


def _with_causes(states: pl.DataFrame) -> pl.DataFrame:
    clock = pl.col("clock")
    fastest = clock.max().over(_PLACE)
    # With no mask, only a busy GPU that had been faster shows anything.
    reached_ns = pl.col("start_ns").filter(clock >= clock.max() * _SAG_SHARE).min().over(_PLACE)
    sags = clock < fastest * _SAG_SHARE, pl.col("end_ns") > reached_ns, pl.col("loaded")
    # Of several reasons, it takes the gravest. Heat also sets the bit of all hardware slowdowns.
    why = (
        pl.when(_has(_IDLE))
        .then(None)
        .when(_has(_SOFT_HEAT | _HARD_HEAT))
        .then(pl.lit("heat"))
        .when(_has(_SLOWDOWN | _BRAKE))
        .then(pl.lit("a hardware slowdown"))
        .when(_has(_POWER))
        .then(pl.lit("the power limit"))
        .when(pl.col("mask").is_null(), *sags)
        .then(pl.lit(_UNRECORDED))
    )
    # A clock that the user set is all that the GPU would have run at.
    rated = pl.when(~_has(_SETTING).any().over(_PLACE), pl.col("mask").is_not_null()).then("rated")
    return states.with_columns(
        why=why, full=pl.max_horizontal(rated, fastest), whole_ns=pl.sum("ns").over(_PLACE)
    )


def find(run: Run) -> Iterator[Finding]:
    if not (run.timed and run.trace._handle.has("sensors") and (parts := list(_all_states(run)))):
        return
    rated = run.trace.devices.group_by(_PLACE).agg(rated=pl.max("max_sm_clock_mhz")).collect()
    states = pl.concat(parts).join(rated, _PLACE, "left").sort(*_PLACE, "start_ns")
    states = _with_causes(states)
    held = states.drop_nulls("why").join(
        run.frame("gpu_time", False).select(*_PLACE, "busy_ns"), _PLACE, "left", nulls_equal=True
    )
    # A low clock costs nothing while nothing runs.
    working = (pl.col("busy_ns") / pl.sum("ns").over(_PLACE)).clip(0, 1).fill_null(1).fill_nan(1)
    held = held.with_columns(
        lost_ns=working * pl.col("ns") * (1 - pl.col("clock") / pl.col("full"))
    )
    for why in _FIXES:
        if (rows := held.filter(why=why)).height:
            yield from _finding(why, rows, states.n_unique(_PLACE) > 1)


def _finding(why: str, held: pl.DataFrame, several: bool) -> Iterator[Finding]:
    gpus = held.group_by(_PLACE, maintain_order=True).agg(
        lost=(pl.sum("lost_ns") / pl.first("whole_ns")).fill_nan(0),
        held=(pl.sum("ns") / pl.first("whole_ns")).fill_nan(0),
        blind=pl.col("clock").is_null().all()
        | (pl.first("rated").is_null() & (pl.sum("ns") > _BUSY_SHARE * pl.first("whole_ns"))),
    )
    # One slow GPU can hold up all the others, so each is judged by its own time.
    if (gpu := largest(gpus, "lost"))["lost"] / 2 >= WORTH_SHARE:
        # Kernels that wait for memory lose nothing, and those that compute lose it all.
        saving = Saving.of_time(0, total(held, "lost_ns"))
    elif (blind := gpus.filter("blind", pl.col("held") >= _NOTABLE_SHARE)).height:
        gpu, saving = largest(blind, "held"), None
    else:
        return
    rank, device = gpu["rank"], gpu["device"]
    own = held.filter(pl.col("device").eq_missing(pl.lit(device, pl.Int64)), rank=rank)
    worst = largest(own, "lost_ns" if saving else "ns")
    message = f"The clock was held down by {why} for {duration(total(own, 'ns'))}"
    if saving:
        clock = own.drop_nulls("clock").select(pl.col("clock").dot("ns") / pl.sum("ns")).item()
        message += f", to a mean of {clock:,.0f} of {worst['full']:,.0f} MHz"
    if several:
        message += f", on rank {rank}" + ("" if device is None else f", GPU {device}")
    if gpus.height > 1:
        message += f". That is the worst of {gpus.height:,} such GPUs"
    yield Finding(
        "throttling",
        "energy",
        why,
        f"{message}." + " The trace does not show how fast it could have run." * (not saving),
        _FIXES[why],
        saving,
        rank=rank,
        device=device,
        start_ns=worst["start_ns"],
        end_ns=worst["end_ns"],
        scope="run",
    )
