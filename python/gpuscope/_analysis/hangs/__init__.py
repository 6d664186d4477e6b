"""Which ranks made a job hang. `docs/ranks.md` lists the cases."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import polars as pl

from gpuscope._analysis.hangs import counts, faults
from gpuscope._analysis.hangs.dumps import Call, Dumps
from gpuscope._common.units import ranks_text
from gpuscope.errors import MissingDataError

if TYPE_CHECKING:
    from gpuscope._trace import Trace

_SCHEMA = pl.Schema(
    {
        "rank": pl.Int64(),
        "cause": pl.String(),
        "communicator": pl.String(),
        "sequence": pl.Int64(),
        "waiting_ranks": pl.List(pl.Int64()),
        "message": pl.String(),
        "stack": pl.String(),
    }
)


def explain_hang(trace: "Trace") -> pl.DataFrame:
    # Who is at fault does not depend on the selection, which only picks among the answers.
    whole = type(trace)(trace._handle.whole())
    unfinished = whole.collective_calls.filter(~pl.col("finished"))
    has_any = unfinished.select("finished").head(1).collect().height
    rows = _from_dumps(whole, unfinished.collect()) if has_any else counts.explain(whole)
    unselected = {*whole.ranks} - {*trace.ranks}
    return pl.DataFrame([row for row in rows if row[0] not in unselected], _SCHEMA, orient="row")


def _from_dumps(trace: "Trace", unfinished: pl.DataFrame) -> Iterator[tuple[object, ...]]:
    dumps = Dumps(trace, unfinished)
    found = faults.find(dumps)
    if not found and 2 * len(dumps.ranks) < len(dumps.world):
        raise MissingDataError(
            f"{trace._handle.label} has the dumps of {len(dumps.ranks)} of {len(dumps.world):,} "
            "ranks, which do not show who is at fault. Load the folder that holds them all."
        )

    def waiting_in(call: Call) -> list[int]:
        there = dumps.versions.get(call.operation) or [call.rank]
        return sorted({r for r in there if r not in found and r in dumps.pending} or {call.rank})

    def weight(fault: faults.Fault) -> tuple[bool, bool, int]:
        call = fault.call
        return call.rank not in found, call == dumps.first(call.rank), len(waiting_in(call))

    for rank, own in sorted(found.items()):
        cause, call, evidence = max((f for f in own if f.cause == own[0].cause), key=weight)
        waiting = waiting_in(call)
        verb = "waits" if len(waiting) == 1 else "wait"
        message = f"Rank {rank} {evidence}. "
        message += f"{ranks_text(waiting).capitalize()} {verb} for it in {call}."
        if more := len(dumps.pending.keys() - {*waiting, *found}):
            message += f" Of the other ranks, {more:,} {'is' if more == 1 else 'are'} held up too."
        frames = _last_stack(trace, rank)
        if line := next((frame for frame in frames if "/torch/" not in frame), None):
            message += f" Its last call came from {line}."
        stack = "\n".join(frames) or None
        yield rank, cause, call.group.name, call.sequence, waiting, message, stack


def _last_stack(trace: "Trace", rank: int) -> list[str]:
    last = trace.collective_calls.filter(rank=rank).sort("time_ns", maintain_order=True).tail(1)
    frames = trace.stacks.filter(rank=rank).join(last.select("stack"), "stack").sort("depth")
    texts = frames.select(pl.format("{}:{} ({})", "file", "line", "function")).drop_nulls()
    return texts.collect().to_series().to_list()
