"""The ways in which a rank can be at fault.

A rank that waits in one group is absent from its others, so absence alone is no fault. A rank is
at fault if others wait for it and nothing excuses it.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from gpuscope._analysis.hangs.dumps import Call, Dumps
from gpuscope._common.units import ranks_text

# No member can finish one of these before all have begun it.
_SYNCHRONISING = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "barrier")
_SAME_SIZE = ("all_reduce", "all_gather", "reduce_scatter", "broadcast", "reduce")


class Fault(NamedTuple):
    cause: str
    call: Call
    """One that waits for it."""
    evidence: str


def _minority(by_rank: dict[int, object]) -> list[int]:
    """The ranks that differ from most, or all of them if no value is the most common."""
    (usual, most), *others = Counter(by_rank.values()).most_common(2)
    is_tied = bool(others) and others[0][1] == most
    return [rank for rank, value in by_rank.items() if is_tied or value != usual]


def _words(calls: dict[int, Call]) -> dict[int, str]:
    """What each rank called, as far as the members of a collective must agree on it."""
    sized = all(c.kind in _SAME_SIZE and c.size_bytes is not None for c in calls.values())
    return {r: c.kind + f" on {c.size_bytes or 0:,} bytes" * sized for r, c in calls.items()}


def unhindered(dumps: Dumps) -> set[tuple[str, int | None]]:
    """The group and sequence of each pending collective that all members could have finished."""
    queues = {
        r: [c for c in own[::-1] if c.sequence is not None] for r, own in dumps.pending.items()
    }
    firsts = {call.operation: call for calls in queues.values() for call in calls}
    alike = {
        operation
        for operation, first in firsts.items()
        if len(calls := dumps.versions[operation]) == len(first.group.members)
        and len({*_words(calls).values()}) == 1
    }
    done = {op for op in alike if any(dumps.finished(r, firsts[op]) for r in firsts[op].others)}
    arrived, moving = defaultdict[object, set[int]](set), [*queues]
    while moving:
        queue = queues[rank := moving.pop()]
        while queue and queue[-1].operation in done:
            queue.pop()
        if queue and (operation := queue[-1].operation) in alike:
            arrived[operation].add(rank)
            if len(arrived[operation]) == len(queue[-1].group.members):
                done.add(operation)
                moving += arrived[operation]
    return {(firsts[operation].group.name, firsts[operation].sequence) for operation in done}


def _mismatched(dumps: Dumps) -> Iterator[tuple[int, Fault]]:
    for operation in dumps.fronts:
        calls = dumps.versions.get(operation, {})
        words = _words(calls)
        for rank in _minority({**words}) if calls else ():
            usual = Counter(text for text in words.values() if text != words[rank]).most_common(1)
            others = [other for other, text in words.items() if text == usual[0][0]]
            evidence = f"called {words[rank]} where {ranks_text(others)} called {usual[0][0]}"
            yield rank, Fault("mismatch", calls[others[0]], evidence)


def _absent(dumps: Dumps) -> Iterator[tuple[int, Fault]]:
    """Ranks that left no dump, or that wait for nothing and still do not come."""
    # Where most dumps are missing, the lack of one says nothing.
    are_most_here = 2 * len(dumps.ranks) >= len(dumps.world)
    for call, *_ in dumps.fronts.values():
        for rank in call.others:
            if rank not in dumps.ranks:
                if are_most_here:
                    evidence = "left no dump, so its process probably died or is frozen"
                    yield rank, Fault("no_dump", call, evidence)
            elif rank not in dumps.pending and dumps.lacks(rank, call):
                evidence = "finished all its collectives, and its host never called the next"
                yield rank, Fault("missing", call, evidence)


def _dead(dumps: Dumps, *, beyond: int) -> Iterator[tuple[int, Fault]]:
    """Ranks whose recorder stopped seeing their GPU, as it does after a CUDA error.

    Their peers have finished a collective that they have not, and `beyond` more after it.
    """
    for calls in dumps.fronts.values():
        first = calls[0]
        done = [rank for rank in first.others if dumps.finished(rank, first, later=beyond)]
        for call in calls if done and first.kind in _SYNCHRONISING else ():
            # When a GPU dies in a collective, some members may finish it and others not.
            if not beyond and {*dumps.blockers(call)} - {call.rank}:
                continue
            evidence = (
                f"never saw {call} end, though {ranks_text(done)} finished it, so its GPU or its "
                "process has failed"
            )
            for waiting in dumps.fronts.values():
                if call.rank in waiting[0].others:
                    ahead = (c for c in waiting if c.rank in done or dumps.lacks(call.rank, c))
                    for other in islice(ahead, 1):
                        yield call.rank, Fault("dead", other, evidence)


def _stopped(dumps: Dumps) -> Iterator[tuple[int, Fault]]:
    """Ranks that wait too, but whose host stopped before that of peers with the same waits."""

    def waits(rank: int) -> list[object]:
        return [(c.kind, c.sequence, c.group.description) for c in dumps.pending[rank]]

    for operation in dumps.fronts:
        calls = dumps.versions.get(operation, {})
        ahead = [call for rank, call in calls.items() if rank in dumps.pending]
        ahead.sort(key=lambda call: -len(dumps.pending[call.rank]))
        for rank in {*ahead[0].others} & dumps.pending.keys() if ahead else ():
            own, theirs = waits(rank), waits(ahead[0].rank)
            if len(own) < len(theirs) and theirs[: len(own)] == own:
                following = dumps.pending[ahead[0].rank][len(own)]
                peers = dumps.versions.get(following.operation, {})
                is_free = all(call.sequence is None for call in dumps.pending[rank])
                # The first rank often stops to read a value back, so that it can log it.
                is_odd = rank != 0 and 2 * len(peers) > len(following.group.members)
                if rank in following.others and rank not in peers and peers and (is_free or is_odd):
                    evidence = (
                        "stopped calling collectives before peers that wait for the same ones"
                    )
                    yield rank, Fault("missing", following, evidence)


def _unstarted(dumps: Dumps, mismatched: set[int]) -> Iterator[tuple[int, Fault]]:
    """Where every member has come to a collective that does not end, those that got least far."""
    for calls in dumps.fronts.values():
        if calls[0].kind in _SYNCHRONISING and len(calls) == len(calls[0].group.members):
            if any(call.rank in mismatched for call in calls):
                continue
            progress = {c.rank: (bool(c.started), len(dumps.pending[c.rank])) for c in calls}
            ahead = max(calls, key=lambda call: progress[call.rank])
            for rank in () if dumps.blockers(ahead) else progress:
                if progress[rank] == min(progress.values()) < progress[ahead.rank]:
                    evidence = (
                        "called the collective and then stopped, so its GPU has probably failed"
                    )
                    yield rank, Fault("dead", ahead, evidence)


def _in_cycle(dumps: Dumps) -> Iterator[tuple[int, Fault]]:
    """Ranks that wait for each other, since they called collectives in different orders."""
    firsts = {rank: calls[0] for rank, calls in dumps.pending.items()}
    needs = {call.operation: {*dumps.blockers(call)} for call in _distinct(firsts.values())}
    while True:
        operations = {call.operation for call in firsts.values()}
        needed = set[int]().union(*(needs[operation] for operation in operations))
        blocked = {operation for operation in operations if needs[operation] & firsts.keys()}
        kept = {r: call for r, call in firsts.items() if r in needed and call.operation in blocked}
        if kept == firsts:
            break
        firsts = kept
    for rank in _minority({r: call.operation for r, call in firsts.items()}) if firsts else ():
        other = next(call for call in firsts.values() if rank in needs[call.operation])
        evidence = (
            f"waits in {firsts[rank]}, so the ranks call their collectives in different orders"
        )
        yield rank, Fault("mismatch", other, evidence)


def _distinct(calls: Iterable[Call]) -> Iterable[Call]:
    return {call.operation: call for call in calls}.values()


def find(dumps: Dumps) -> dict[int, list[Fault]]:
    """The ranks at fault, each with the surest evidence first."""
    found = [*_mismatched(dumps), *_dead(dumps, beyond=1)]
    failed = {rank for rank, _ in found}
    found += [
        (r, f) for r, f in _absent(dumps) if f.call.rank not in failed or r not in dumps.ranks
    ]
    # The rest counts only in a job that has surely stopped. In one that runs, a rank may be a
    # collective behind its peers, but not in two groups, and not with its host as well.
    behind = [*_dead(dumps, beyond=0)]
    groups = Counter(rank for rank, _ in {(rank, fault.evidence) for rank, fault in behind})
    if found or any(groups[r] > 1 or dumps.lacks(r, fault.call) for r, fault in behind):
        mismatched = {rank for rank, fault in found if fault.cause == "mismatch"}
        found += [*behind, *_stopped(dumps), *_unstarted(dumps, mismatched)]
    faults: dict[int, list[Fault]] = {}
    for rank, fault in found or _in_cycle(dumps):
        faults.setdefault(rank, []).append(fault)
    return faults
