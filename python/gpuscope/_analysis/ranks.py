"""How the ranks of one job differ, and which of them holds the others up."""

from contextlib import suppress
from typing import TYPE_CHECKING, Any

import polars as pl

from gpuscope._common.expressions import CALL_SITE
from gpuscope._common.sites import short_site
from gpuscope._common.units import counted, duration
from gpuscope._engine.handle import Handle
from gpuscope.errors import MissingDataError

if TYPE_CHECKING:
    from gpuscope._trace import Trace

_TIMES = ("busy_ns", "idle_ns", "compute_ns", "comm_ns", "overlap_ns")
# An outlier is this many robust standard deviations from the median rank, and this share of it.
_OUTLIER_DEVIATIONS = 5
_OUTLIER_SHARE = 0.05
_MAD_TO_DEVIATION = 1.4826
# Lateness is a problem if it comes this often beside its worst, and takes this share of the time.
_FEWEST_REPEATS = 2
_LATE_SHARE = 0.04
# Less than this share of a step is jitter.
_JITTER_SHARE = 0.01
# A clock or an amount of work differs from a peer's if it does by this share.
_DIFFERENT = 0.03
# A line is named if it explains this share of the lateness.
_LINE_SHARE = 1 / 3
_NAMED = 3
# A chain of waits ends where they are this many times shorter than the lateness that began it.
_FADED = 4

_COLLECTIVES = pl.Schema(
    {"communicator": pl.String(), "sequence": pl.Int64(), "kind": pl.String()}
    | dict.fromkeys(["size_bytes", "start_ns", "end_ns", "wait_ns", "transfer_ns"], pl.Int64())
    | {"exposed_ns": pl.Int64(), "name": pl.String(), "device": pl.Int64(), "rank": pl.Int64()}
)
_VERDICT = pl.Schema(
    dict.fromkeys(["rank", "device", "late_ns", "late_high_ns", "start_ns", "end_ns"], pl.Int64())
    | dict.fromkeys(["cause", "message"], pl.String())
)


def rank_summary(trace: "Trace") -> pl.DataFrame:
    times = trace.gpu_time().group_by("rank").agg(pl.max("span_ns"), pl.sum(*_TIMES))
    memory = pl.DataFrame(schema={"rank": pl.Int64, "peak_allocated_bytes": pl.Int64})
    with suppress(MissingDataError):
        memory = trace.memory_summary().group_by("rank").agg(pl.max("peak_allocated_bytes"))
    joules = pl.when(pl.col("total_j").is_not_null().all()).then(pl.sum("total_j"))
    energy = trace.energy_summary().group_by("rank").agg(energy_j=joules)

    frame = pl.DataFrame({"rank": trace.ranks}, schema={"rank": pl.Int64})
    for more in (times, trace._handle.frame("rank_waits"), memory, energy):
        frame = frame.join(more, on="rank", how="left", maintain_order="left")
    figures = {"compute": "compute_ns", "memory": "peak_allocated_bytes", "energy": "energy_j"}
    flags = [pl.when(_stands_out(column)).then(pl.lit(name)) for name, column in figures.items()]
    outlier = pl.concat_str(flags, separator=", ", ignore_nulls=True).replace("", None)
    return frame.with_columns(outlier=outlier)


def _stands_out(column: str) -> pl.Expr:
    value = pl.col(column)
    distance = (value - value.median()).abs()
    usual = distance.median() * _MAD_TO_DEVIATION * _OUTLIER_DEVIATIONS
    return (distance > usual) & (distance > value.median() * _OUTLIER_SHARE)


def _as_list(column: str) -> pl.Expr:
    return pl.col(column).str.split(",").cast(pl.List(pl.Int64))


def collectives(handle: Handle) -> pl.LazyFrame:
    return handle.lazy(_COLLECTIVES, lambda _: handle.core.collectives())


def communicator_summary(handle: Handle, by_size: bool) -> pl.DataFrame:
    return handle.timed("communicator_summary", by_size).with_columns(_as_list("ranks"))


def pipeline_summary(handle: Handle) -> pl.DataFrame:
    means = pl.mean("span_ns", "compute_ns", "bubble_ns").cast(pl.Int64)
    stages = (
        handle.timed("pipeline_stages").group_by("stage").agg(pl.col("rank").alias("ranks"), means)
    )
    share = pl.col("bubble_ns") / pl.col("span_ns")
    return stages.with_columns(bubble_share=share.fill_nan(None)).sort("stage")


def wait_chain(trace: "Trace", rank: int | None) -> pl.DataFrame:
    places = (
        explain_waits(trace).drop_nulls("rank")["rank", "device"].rows() if rank is None else []
    )
    root = next(iter(places), (-1 if rank is None else rank, None))
    late_ns = trace._handle.frame("rank_waits").filter(rank=root[0])["late_ns"].sum()
    links = trace._handle.timed("wait_chain", *root, int(late_ns) // _FADED + 1)
    return links.with_columns(_as_list("waiting_ranks"))


def explain_waits(trace: "Trace") -> pl.DataFrame:
    row = (
        None
        if trace._handle.distortion()
        else trace._handle.cached("waits", lambda: _verdict(trace))
    )
    return pl.DataFrame([row] if row else [], _VERDICT)


def _verdict(trace: "Trace") -> dict[str, Any] | None:
    steps, noun = trace._handle.frame("stragglers", False).filter(~pl.col("warmup")), "step"
    waits = trace._handle.frame("rank_waits")
    # Counted collective by collective, one delay may show in each of a rank's groups.
    most_ns = min(int(steps["late_ns"].sum()), waits["wait_ns"].top_k(1).item())
    if steps.height <= _FEWEST_REPEATS + 1:
        steps, noun = (
            trace._handle.frame("stragglers", True).filter(~pl.col("warmup")),
            "collective",
        )
    # The worst may be a single event, such as a slow start or a checkpoint.
    notable = pl.col("late_ns") > _JITTER_SHARE * (pl.col("end_ns") - pl.col("start_ns"))
    repeated = steps.filter(notable).sort("late_ns", "step", descending=True).slice(1)
    if repeated.height < _FEWEST_REPEATS:
        return None
    blamed = repeated.group_by("late_rank", "late_device").agg(pl.len(), pl.sum("late_ns"))
    blamed = blamed.sort("late_ns", "late_rank", "late_device", descending=[True, False, False])
    rank, device, count, its_ns = blamed.row(0)
    late_ns = int(repeated["late_ns"].sum())
    gpus = trace._handle.frame("gpu_time", False).filter(pl.col("comm_ns") > 0).height
    is_one = its_ns >= late_ns * max(1.5 / max(gpus, 2), 0.5)
    cost_ns = min(its_ns if is_one else late_ns, most_ns)
    is_rare = is_one and count < _FEWEST_REPEATS
    if is_rare or cost_ns < _LATE_SHARE * int((steps["end_ns"] - steps["start_ns"]).sum()):
        return None

    is_it = (pl.col("late_rank") == rank) & pl.col("late_device").eq_missing(device)
    own, worst = steps.filter(is_it, notable), repeated.filter(is_it).row(0, named=True)
    offset_ns = waits.filter(rank=rank)["clock_offset_ns"].item() or 0
    row = {name: worst[name] + offset_ns for name in ("start_ns", "end_ns")}
    row |= {"late_ns": cost_ns, "late_high_ns": max(cost_ns, min(own["late_ns"].sum(), most_ns))}
    if not is_one:
        first = ", ".join(map(str, blamed["late_rank"].unique(maintain_order=True).head(_NAMED)))
        message = f"The ranks wait for each other in turn, and longest for these: {first}. "
        message += f"That holds up each GPU by as much as {duration(cost_ns)}."
        return row | {"cause": "turns", "message": message}
    cause, why = _cause(trace, repeated.filter(is_it), waits)
    who = f"GPU {device} of rank {rank}" if gpus > waits.height else f"Rank {rank}"
    message = (
        f"{who} is the straggler in {own.height:,} of {counted(steps.height, noun)}, typically by "
        f"{duration(own.select(pl.median('late_ns')).item())}, and the others wait for it. {why}"
    )
    return row | {"rank": rank, "device": device, "cause": cause, "message": message}


def _cause(trace: "Trace", late: pl.DataFrame, waits: pl.DataFrame) -> tuple[str, str]:
    """Why one GPU was late in these steps, from how it differs from a peer."""
    rank, device, peer, peer_device = late[
        "late_rank", "late_device", "peer_rank", "peer_device"
    ].row(0)
    own, other = trace.select(rank=rank, device=device), trace.select(rank=peer, device=peer_device)
    name = f"rank {peer}" if peer != rank else f"GPU {peer_device}"
    if late["late_compute_ns"].sum() <= late["late_ns"].sum() / 2:
        line = _late_line(trace, late)
        return (
            "host",
            f"Its GPU idles for longer than that of {name}, so the delay is on its host{line}.",
        )
    longer = f"Its kernels take longer than those of {name}"
    own_mhz, other_mhz = map(_clock_mhz, (own, other))
    if own_mhz and other_mhz and own_mhz < other_mhz * (1 - _DIFFERENT):
        return (
            "clock",
            f"{longer}, and its clock is at {own_mhz:,.0f} MHz against {other_mhz:,.0f}.",
        )
    counts = dict(waits["rank", "collective_count"].rows())
    # Recordings differ in length, and a stage's transfers in number, so both views must agree.
    ratio = _blocks(own) / (_blocks(other) or float("inf"))
    ratio = min(ratio, ratio * counts[peer] / counts[rank])
    if ratio > 1 + _DIFFERENT:
        return "work", f"{longer}, since it has more work: it launches {ratio - 1:.0%} more blocks."
    return "kernels", f"{longer}, though it launches no more work."


def _late_line(trace: "Trace", late: pl.DataFrame) -> str:
    """The line at which a straggler's GPU idled for longer than its peer's, if one explains it."""
    try:
        stalls = trace.host_stalls().with_columns(site=CALL_SITE).drop_nulls("site")
    except MissingDataError:
        return ""
    own, peer = (
        pl.col("idle_ns")
        .filter(
            pl.col("rank") == late[f"{who}_rank"][0],
            pl.col("device").eq_missing(late[f"{who}_device"][0]),
        )
        .sum()
        for who in ("late", "peer")
    )
    extra = stalls.group_by("site").agg(ns=own - peer).top_k(1, by="ns")
    sites = extra.filter(pl.col("ns") >= _LINE_SHARE * int(late["late_ns"].sum()))["site"]
    return "".join(f", at {short_site(site)}" for site in sites)


def _clock_mhz(gpu: "Trace") -> float | None:
    readings = gpu.sensors.filter(sensor="sm_clock_mhz")
    start_ns, end_ns = (
        gpu.kernels.select(pl.min("start_ns"), pl.max("end_ns")).collect(engine="streaming").row(0)
    )
    working = readings.filter(pl.col("time_ns").is_between(start_ns, end_ns))
    mhz: float | None = working.select(pl.median("value")).collect().item()
    return mhz


def _blocks(gpu: "Trace") -> float:
    x, y, z = (pl.col(f"grid_{axis}").fill_null(1).cast(pl.Float64) for axis in "xyz")
    return float(gpu.kernels.select((x * y * z).sum()).collect(engine="streaming").item())
