"""Which ranks made a job hang. `docs/reference/ranks.md` lists the cases."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import polars as pl

from gpuscope._analysis.hangs import counts, faults
from gpuscope._analysis.hangs.dumps import Call, Dumps
from gpuscope._analysis.hangs.recording import (
    QUIET_NS,
    Recording,
    Standstill,
    absent_ranks,
    communicates,
)
from gpuscope._common.expressions import CALL_SITE, has_rows
from gpuscope._common.sites import short_site
from gpuscope._common.units import duration, ranks_text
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
# A kernel is not stuck until it has run this many times longer than its like before.
_LONGER = 3


class _Verdict(NamedTuple):
    rank: int
    cause: str
    evidence: str
    waiting: list[int]
    call: Call | None = None
    """The one in which they wait."""
    held_up: int = 0


def explain_hang(trace: "Trace") -> pl.DataFrame:
    return trace._handle.cached("hang", lambda: _explain(trace)).clone()


def _explain(trace: "Trace") -> pl.DataFrame:
    # Who is at fault does not depend on the selection, which only picks among the answers.
    whole = type(trace)(trace._handle.whole())
    unfinished = whole.collective_calls.filter(~pl.col("finished"))
    rows = (
        _from_dumps(whole, unfinished.collect()) if has_rows(unfinished) else _from_recording(whole)
    )
    unselected = {*whole.ranks} - {*trace.ranks}
    return pl.DataFrame([row for row in rows if row[0] not in unselected], _SCHEMA, orient="row")


def _verdicts(dumps: Dumps) -> Iterator[_Verdict]:
    found = faults.find(dumps)

    def waiting_in(call: Call) -> list[int]:
        there = dumps.versions.get(call.operation) or [call.rank]
        return sorted({r for r in there if r not in found and r in dumps.pending} or {call.rank})

    def weight(fault: faults.Fault) -> tuple[bool, bool, int]:
        call = fault.call
        return call.rank not in found, call == dumps.first(call.rank), len(waiting_in(call))

    for rank, own in sorted(found.items()):
        cause, call, evidence = max((f for f in own if f.cause == own[0].cause), key=weight)
        waiting = waiting_in(call)
        held_up = len(dumps.pending.keys() - {*waiting, *found})
        yield _Verdict(rank, cause, evidence, waiting, call, held_up)


def _row(
    verdict: _Verdict, place: str, stack: str | None, waited_ns: int = 0
) -> tuple[object, ...]:
    rank, cause, evidence, waiting, call, more = verdict
    message = f"Rank {rank} {evidence}.{place}"
    if waiting:
        verb = f"waited {duration(waited_ns)}" if waited_ns else "wait" + "s" * (len(waiting) == 1)
        message += f" {ranks_text(waiting).capitalize()} {verb} for it{f' in {call}' * bool(call)}."
    if more:
        message += f" Of the other ranks, {more:,} {'is' if more == 1 else 'are'} held up too."
    where = (call.group.name, call.sequence) if call else (None, None)
    return rank, cause, *where, waiting, message, stack


def _from_dumps(trace: "Trace", unfinished: pl.DataFrame) -> Iterator[tuple[object, ...]]:
    ranks = {*trace.metadata.filter(value="flight_recorder").collect()["rank"], *unfinished["rank"]}
    calls = trace.collective_calls.filter(pl.col("finished").is_not_null())
    dumps = Dumps(ranks, trace.communicators.collect(), calls, unfinished)
    verdicts = [*_verdicts(dumps)]
    if not verdicts and 2 * len(dumps.ranks) < len(dumps.world):
        raise MissingDataError(
            f"{trace._handle.label} has the dumps of {len(dumps.ranks)} of {len(dumps.world):,} "
            "ranks, which do not show who is at fault. Load the folder that holds them all."
        )
    for verdict in verdicts:
        yield _row(verdict, *_call_place(trace, verdict))


def _from_recording(trace: "Trace") -> Iterator[tuple[object, ...]]:
    numbered = trace.collective_calls.drop_nulls(["sequence", "thread"])
    last = numbered.group_by("communicator", "rank").agg(pl.max("sequence"))
    levels = last.group_by("communicator").agg(pl.n_unique("sequence")).collect(engine="streaming")
    is_cut = "unfinished" in trace.known_diagnostics()["code"]
    may_hang = is_cut or (levels["sequence"] > 1).any() or trace._handle.has("unfinished_kernels")
    rows = [*_from_standstill(Recording(trace))] if may_hang else []
    yield from rows if rows or levels.height else counts.explain(trace)


def _from_standstill(job: Recording) -> Iterator[tuple[object, ...]]:
    if all(stand.length_ns < QUIET_NS for stand in job.stands.values()):
        return
    trace, dumps = job.trace, job.dumps()
    waiting = [
        rank
        for rank, stand in job.stands.items()
        if (
            communicates(stand.names)
            if stand.names
            else stand.is_busy and (rank in dumps.pending or stand.hides_calls)
        )
    ]
    found = {verdict.rank: verdict for verdict in _verdicts(dumps)}
    for rank in job.stands.keys() - {*waiting}:
        if evidence := _stuck_kernel(trace.select(rank=rank), job.stands[rank]):
            verdict = found.get(rank) or _Verdict(rank, "", "", waiting)
            found[rank] = verdict._replace(cause="kernel", evidence=evidence)
    sized = {*trace.communicators.drop_nulls("size").collect()["communicator"]}
    calls = (call for own in dumps.pending.values() for call in own)
    if (
        not found
        and waiting
        and not any(call.others and call.group.name in sized for call in calls)
    ):
        found = {verdict.rank: verdict for verdict in _not_waiting(job, waiting)}

    for rank, verdict in sorted(found.items()):
        stands = [job.stands[other] for other in verdict.waiting if other in job.stands]
        if verdict.cause in ("missing", "dead") and (ns := job.gone_for_ns(rank, verdict.waiting)):
            evidence = (
                f"has exited, was killed or is frozen: its recording stops {duration(ns)} before "
                "that of its peers"
            )
            verdict = verdict._replace(cause="dead", evidence=evidence)
        elif verdict.cause == "no_dump":
            verdict = verdict._replace(evidence="left no file, so its process probably died")
        place = None
        if verdict.cause != "mismatch" and rank in job.ends:
            end_ns = min([job.ends[rank], *(stand.end_ns for stand in stands)])
            place = _host_place(trace.select(rank=rank), end_ns, verdict.cause == "dead")
        waited_ns = max((stand.length_ns for stand in stands), default=0)
        yield _row(verdict, *(place or _call_place(trace, verdict)), waited_ns)


def _stuck_kernel(trace: "Trace", stand: Standstill) -> str | None:
    if not stand.is_busy or stand.length_ns < QUIET_NS:
        return None
    names, times = stand.names, ["start_ns", "end_ns"]
    earlier = [trace.kernels.filter(pl.col("name").is_in(names))]
    if not names:
        earlier = [trace.kernels, trace.host_samples.filter(state="gpu_wait")]
    longest = pl.concat(rows.select(times) for rows in earlier).select(
        (pl.col("end_ns") - pl.col("start_ns")).max()
    )
    if stand.length_ns < _LONGER * (longest.collect(engine="streaming").item() or 0):
        return None
    what = "Work that it launched"
    if names:
        what = f"The kernel {names[0]}" + ", or another in its graph," * (len(names) > 1)
    return f"is stuck on its GPU. {what} had not ended after {duration(stand.length_ns)}"


def _not_waiting(job: Recording, waiting: list[int]) -> Iterator[_Verdict]:
    """Where the group is not known, as in a graph: the few ranks that have nothing queued."""
    absent = absent_ranks(job.trace)
    idle = [
        rank
        for rank in sorted(job.ends.keys() - {*waiting})
        if job.gone_for_ns(rank, waiting) or (rank in job.stands and not job.stands[rank].is_busy)
    ]
    if len(absent or idle) <= len(waiting):
        for rank in absent or idle:
            yield _Verdict(
                rank, "no_dump" if absent else "missing", "gave its GPU no more work", waiting
            )


def _host_place(trace: "Trace", end_ns: int, is_dead: bool) -> tuple[str, str] | None:
    """The line on which a rank spent most of its last moments."""
    from_ns = end_ns - (QUIET_NS // 50 if is_dead else QUIET_NS // 2)
    places = trace._handle.select(from_ns, end_ns).frame("host_places")
    if places.is_empty():
        return None
    # Autograd's thread has a stack only while it runs Python, and then the others wait for it.
    caller = trace.collective_calls.top_k(1, by="time_ns").collect()["thread"]
    order = (
        pl.col("thread").is_in(caller.implode()),
        pl.sum("sampled_ns").over("thread", "site"),
        "sampled_ns",
    )
    top = places.with_columns(site=CALL_SITE).sort(order, descending=True).row(0, named=True)
    # Native code is inside some unnamed part of a library, which says nothing.
    inside = f", in {short_site(top['inside'])}" if ".py:" in (top["inside"] or "") else ""
    return f" Its host was {'last seen ' * is_dead}at {short_site(top['site'])}{inside}.", top[
        "stack"
    ]


def _call_place(trace: "Trace", verdict: _Verdict) -> tuple[str, str | None]:
    """Where a rank made the call that differs from the others', or else its last."""
    calls, call = trace.collective_calls.filter(rank=verdict.rank), verdict.call
    is_odd = pl.lit(False)
    if call and verdict.cause == "mismatch":
        is_odd = (pl.col("communicator") == call.group.name) & pl.col("sequence").eq_missing(
            call.sequence
        )
    last = (
        calls.with_columns(is_odd=is_odd.fill_null(False))
        .sort("is_odd", "time_ns", maintain_order=True)
        .tail(1)
        .collect()
    )
    stacks = trace.stacks.filter(rank=verdict.rank).join(last.lazy().select("stack"), "stack")
    frames = stacks.sort("depth").select(CALL_SITE).drop_nulls().collect().to_series().to_list()
    line = next((frame for frame in frames if "/torch/" not in frame), None)
    which = "That" if last["is_odd"].any() else "Its last"
    return f" {which} call came from {short_site(line)}." if line else "", "\n".join(frames) or None
