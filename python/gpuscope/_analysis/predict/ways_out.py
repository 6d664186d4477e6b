"""What would make a job fit, judging by the blocks that are live when it fails, or at its peak."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

import polars as pl

from gpuscope._analysis.predict.checkpointing import block_numbers
from gpuscope._analysis.predict.recording import Stack, stacks
from gpuscope._common.units import size

if TYPE_CHECKING:
    from gpuscope._trace import Trace

Fix = tuple[str, float, float, float, str]
"""Its name, the likely, least and most bytes that it frees, and the advice."""

_CHUNKS = 8
_WORTH_SHARE = 0.01
_LOSS = r"\((cross_entropy|log_softmax|nll_loss|kl_div|binary_cross_entropy\w*)\)$"
_SHARDED = ("/fsdp/", "/deepspeed/runtime/zero/")
_BYTES = pl.col("size_bytes")
_SCHEMA = pl.Schema(
    {"fix": pl.String()}
    | dict.fromkeys(["saving_bytes", "saving_low_bytes", "saving_high_bytes"], pl.Int64())
    | {"advice": pl.String()}
)


def _total(blocks: pl.DataFrame) -> int:
    return int(blocks["size_bytes"].sum())


def _checkpointing(live: pl.DataFrame) -> Iterator[Fix]:
    """Each block keeps its output, and one at a time has all its tensors again."""
    output = _BYTES.filter(_BYTES.sum() <= 100 * _BYTES).last()
    blocks = live.drop_nulls("block").group_by("block").agg(freed=_BYTES.sum() - output)
    if blocks.height > 1:
        most = int(blocks["freed"].sum())
        least = most - blocks.select(pl.max("freed")).item()
        advice = (
            f"Call each of the {blocks.height} repeated blocks through torch.utils.checkpoint, or "
            "use gradient_checkpointing_enable() in transformers. It costs one more forward pass."
        )
        yield "checkpointing", (least + most) / 2, 0.9 * least, most, advice


def _chunked_loss(live: pl.DataFrame) -> Iterator[Fix]:
    """The logits are there several times over, in 16 bits and in 32."""
    last_block_ns = live.drop_nulls("block")["start_ns"].max()
    late = live.filter(pl.col("start_ns") > (last_block_ns or 0), "passing")
    if logits := late.filter(pl.col("origin").str.contains(_LOSS))["size_bytes"].max():
        ratio = (_BYTES / logits).log(2)
        copies = late.filter(ratio.abs() < 1.1, (ratio - ratio.round()).abs() < 0.05)
        held = _total(copies)
        advice = (
            f"The logits and their copies take {size(held)}. Compute the last layer and the loss "
            f"in {_CHUNKS} chunks of rows, each under torch.utils.checkpoint, or fuse the two."
        )
        yield "chunked loss", held * (1 - 1 / _CHUNKS), held / 2, held, advice


def _others(live: pl.DataFrame, frames: Mapping[int, Stack], gpus: int) -> Iterator[Fix]:
    state = live.filter(pl.col("kind").is_in(["parameters", "gradients", "optimizer_state"]))
    if not any(part in at.file for stack in frames.values() for at in stack for part in _SHARDED):
        held = _total(state)
        advice = (
            f"Weights, gradients and optimizer state take {size(held)}. Shard them over {gpus} "
            "GPUs, with FSDP or ZeRO. More GPUs free more."
        )
        yield "sharding", held * (1 - 1 / gpus), 0.8 * held * (1 - 1 / gpus), held, advice
    in_optimizer = pl.col("origin").str.contains(r"torch[/\\]optim").fill_null(False)
    held = _total(live.filter("passing", in_optimizer))
    advice = "Pass fused=True to the optimizer, whose step then makes no temporary tensors."
    yield "fused optimizer", held, held / 2, held, advice
    batch = live.filter("passing", ~in_optimizer)
    # Autocast's copies of the weights do not shrink.
    weights = state.filter(kind="parameters")["requested_bytes"] // 2
    most = _total(batch) / 2
    least = _total(batch.filter(~pl.col("requested_bytes").is_in(weights.implode()))) / 2
    advice = (
        "Halve the batch, and accumulate gradients. `gpuscope fit` finds the largest that fits."
    )
    yield "half the batch", (least + most) / 2, least, most, advice


def memory_fixes(trace: "Trace", capacity_bytes: int | None) -> pl.DataFrame:
    gpus = max(len(trace._handle.whole().core.ranks()), 2)
    fatal = trace.explain_oom(capacity_bytes).filter("fatal").sort("time_ns")
    peaks = trace.memory_summary().sort("peak_allocated_bytes", descending=True)
    at = (fatal if fatal.height else peaks).row(0, named=True)
    trace = trace.select(rank=at["rank"], device=at["device"])
    live = trace.memory_at(at.get("time_ns")).sort("start_ns", maintain_order=True)
    if fatal.height:
        events = trace.select(start_ns=at["time_ns"], end_ns=at["time_ns"] + 1).memory_events
        request = events.filter(action="oom").select("stack").tail(1).collect()
        origin = next((it[-1].call_site for it in stacks(trace, request["stack"]).values()), None)
        kind = "optimizer_state" if "(_init_group)" in (origin or "") else "temporaries"
        row = {"start_ns": at["time_ns"], "origin": origin, "kind": kind}
        row |= dict.fromkeys(["size_bytes", "requested_bytes"], at["request_bytes"])
        live = pl.concat([live, pl.DataFrame([row])], how="diagonal_relaxed")
    frames = stacks(trace, live["stack"])
    saved = live.select(pl.when(kind="activations").then("stack")).to_series()
    numbers = pl.Series(block_numbers(saved.drop_nulls().to_list(), frames), dtype=pl.Int64)
    live = live.with_columns(
        block=pl.Series([None] * live.height, dtype=pl.Int64).scatter(
            saved.is_not_null().arg_true(), numbers
        ),
        passing=pl.col("kind").is_in(["activations", "temporaries"]).fill_null(False),
    )
    found = [*_checkpointing(live), *_chunked_loss(live), *_others(live, frames, gpus)]
    worth = [
        fix for fix in found if fix[1] > _WORTH_SHARE * _total(live) and at["layer"] == "pytorch"
    ]
    rows = [
        (name, *(min(round(it), 2**63 - 1) for it in sizes), advice)
        for name, *sizes, advice in worth
    ]
    limit = capacity_bytes or at.get("capacity_bytes")
    held = (
        at["allocated_bytes"] + at["request_bytes"]
        if fatal.height
        else at["peak_requested_bytes"] or at["peak_allocated_bytes"]
    )
    needed = pl.lit(limit and min(max(held - limit, 0), 2**63 - 1), pl.Int64)
    frame = pl.DataFrame(rows, _SCHEMA, orient="row").with_columns(
        needed_bytes=needed,
        enough=pl.col("saving_low_bytes") >= needed,
        rank=pl.lit(at["rank"], pl.Int64),
        device=pl.lit(at["device"], pl.Int64),
    )
    return frame.sort("saving_bytes", descending=True)
