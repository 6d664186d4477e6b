"""What holds a predicted peak, and what checkpointing would cost in time."""

import re

import polars as pl

from gpuscope._analysis.operators import modules
from gpuscope._analysis.predict.memory import Job, Prediction
from gpuscope._analysis.predict.recording import Recording, Stack
from gpuscope._common.sites import short_site

_IN_PYTORCH = re.compile(r"(^|[/\\])torch[/\\](?!.*-packages)")


def _line(stack: Stack) -> str | None:
    """The innermost line that is the model's own, and not one of PyTorch's layers."""
    own = (frame for frame in stack[::-1] if not _IN_PYTORCH.search(frame.file))
    return next((short_site(frame.call_site) for frame in own), None)


def _modules(recording: Recording) -> dict[int, str]:
    """The module of each stack, by the steps whose modules were recorded. Numbered layers fold."""
    made = recording.allocations.filter(phase="forward").select("stack", "time_ns")
    calls = recording.trace.ranges.filter(
        pl.col("start_ns") <= made["time_ns"].max(), kind="module"
    )
    inside = made.join_where(
        calls.select("name", "start_ns", "end_ns").collect(),
        pl.col("start_ns") <= pl.col("time_ns"),
        pl.col("end_ns") >= pl.col("time_ns"),
    )
    innermost = inside.sort(pl.col("name").str.len_bytes(), "time_ns").unique("stack", keep="last")
    names = modules.readable(inside["name"].unique())
    return {stack: modules.folded(names[name]) for stack, name in innermost["stack", "name"].rows()}


def at_peak(prediction: Prediction, size: int) -> pl.DataFrame:
    """A row for each kind of tensor at the peak of a size, and for activations each layer.

    `growth_bytes` is what one more unit of size adds to it.
    """
    large, rows = prediction.job.large, prediction.allocations
    peak = rows.row(prediction.peaks(size, cap=prediction.room_bytes).at, named=True)
    live = rows.filter(pl.col("start") <= peak["start"], pl.col("end") > peak["start"])
    known = large.trace.memory_at(peak["time_ns"])
    known = known.select("address", "kind", time_ns="start_ns")
    layers = {stack: _line(frames) for stack, frames in large.stacks.items()} | _modules(large)
    layer = pl.col("stack").replace_strict(layers, default=None, return_dtype=pl.String)
    kind = pl.col("kind").fill_null(
        pl.when(phase="optimizersetup")
        .then(pl.lit("optimizer_state"))
        .when(pl.col("life") < 2)
        .then(pl.lit("temporaries"))
        .otherwise(pl.lit("other"))
    )
    groups = live.join(known, ["address", "time_ns"], "left", maintain_order="left").group_by(
        kind=kind, layer=pl.when(kind == "activations").then(layer), maintain_order=True
    )
    now, then = prediction.bytes_at(size), prediction.bytes_at(size + 1)
    frame = groups.agg(size_bytes=now.sum(), growth_bytes=(then - now).sum())
    return frame.sort("size_bytes", descending=True, maintain_order=True)


def recomputed_share(job: Job) -> float | None:
    """The GPU time of the repeated blocks' forward pass, over that of both passes of the model."""
    rows, trace = job.in_blocks, job.large.trace
    step = rows.filter(pl.col("step") == pl.col("step").filter("saved").max())
    step = step.filter(pl.col("backward") | (pl.col("phase") == "forward"))
    calls = trace.api_calls.filter(pl.col("start_ns").is_between(*step["time_ns"].gather([0, -1])))
    work = trace.kernels.select("correlation", gpu_ns=pl.col("end_ns") - pl.col("start_ns"))
    launches = calls.unique("correlation").join(work, "correlation").sort("start_ns").collect()
    launches = launches.join_asof(step.select("block", start_ns="time_ns"), on="start_ns")
    all_ns = float(launches["gpu_ns"].sum())
    return float(launches.drop_nulls("block")["gpu_ns"].sum()) / all_ns if all_ns else None
