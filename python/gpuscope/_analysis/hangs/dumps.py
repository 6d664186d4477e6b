"""Flight Recorder dumps, or the end of a recording: which rank stands at which call."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import polars as pl


@dataclass(frozen=True, eq=False)
class Group:
    name: str
    description: str | None
    members: tuple[int, ...]


class Call(NamedTuple):
    rank: int
    group: Group
    sequence: int | None
    peer: int | None
    kind: str
    size_bytes: int | None
    started: bool | None

    @property
    def operation(self) -> tuple[Group, int | tuple[int, int | None]]:
        """The same on every member of a collective."""
        return self.group, (self.rank, self.peer) if self.sequence is None else self.sequence

    @property
    def others(self) -> Iterable[int]:
        transfer = () if self.peer is None else (self.peer,)
        return transfer if self.sequence is None else self.group.members

    def __str__(self) -> str:
        what = f"{self.kind} {self.sequence}"
        if self.sequence is None:
            what = f"a {self.kind}"
        about = f" ({self.group.description})" * bool(self.group.description)
        return f"{what} of group {self.group.name}{about}"


class Dumps:
    """How far each rank had come in each of its groups."""

    def __init__(
        self, ranks: set[int], stated: pl.DataFrame, calls: pl.LazyFrame, unfinished: pl.DataFrame
    ) -> None:
        self.ranks = ranks
        self._groups = _groups(stated, self.ranks)
        self.world = self.ranks.union(*(group.members for group in set(self._groups.values())))
        self._ids = {row[:2]: row[2] for row in stated["rank", "communicator", "local_id"].rows()}
        self._status = {r[:2]: r[2] for r in stated["rank", "local_id", "last_finished"].rows()}
        last = calls.group_by("rank", "communicator").agg(pl.max("sequence")).drop_nulls()
        self._issued = {row[:2]: row[2] for row in last.collect().rows()}

        self.pending: dict[int, list[Call]] = defaultdict(list)
        for call in self._calls(unfinished):
            self.pending[call.rank].append(call)
        self.pending = dict(self.pending)
        self._held = {(c.rank, c.operation) for calls in self.pending.values() for c in calls}
        self.fronts: dict[object, list[Call]] = defaultdict(list)
        """For each operation, the ranks that have it first in its group."""
        for own in self.pending.values():
            firsts = {(call.group, call.peer): call for call in reversed(own)}
            for call in reversed(firsts.values()):
                self.fronts[call.operation].append(call)
        keys = ["communicator", "sequence"]
        self.versions: dict[object, dict[int, Call]] = defaultdict(dict)
        """For each unfinished collective, what each rank called."""
        for call in self._calls(calls.join(unfinished.lazy(), keys, "semi").collect()):
            self.versions[call.operation].setdefault(call.rank, call)

    def _calls(self, rows: pl.DataFrame) -> Iterator[Call]:
        for row in rows.sort("time_ns", maintain_order=True).iter_rows(named=True):
            if group := self._groups.get((row["rank"], row["communicator"])):
                peer, at = row["peer_rank"], row["peer_position"]
                peer = group.members[at] if at in range(len(group.members)) else peer
                facts = row["kind"], row["size_bytes"], row["started"]
                yield Call(row["rank"], group, row["sequence"], peer, *facts)

    def issued(self, rank: int, group: Group) -> int:
        last: int = self._issued.get((rank, group.name), -1)
        return last

    def finished(self, rank: int, call: Call, later: int = 0) -> bool:
        """Whether a rank has finished another's collective, or the one so many after it."""
        if call.sequence is None or (rank, (call.group, call.sequence + later)) in self._held:
            return False
        # A dump with no entry of a group does not say which status is that group's. Members tend
        # to number their groups alike, and none can have finished more than another has issued.
        name = call.group.name
        local_id = self._ids.get((rank, name))
        local_id = self._ids.get((call.rank, name)) if local_id is None else local_id
        last = self._status.get((rank, local_id)) or -1
        last = last if last <= self.issued(call.rank, call.group) else -1
        return call.sequence + later <= max(last, self.issued(rank, call.group))

    def lacks(self, rank: int, call: Call) -> bool:
        """Whether a rank has not issued its part of another's call."""
        if call.sequence is None:
            return (rank, (call.group, (rank, call.rank))) not in self._held
        return (rank, call.operation) not in self._held and not self.finished(rank, call)

    def first(self, rank: int) -> Call | None:
        return next(iter(self.pending.get(rank, ())), None)

    def blockers(self, call: Call) -> list[int]:
        """The ranks that have not come to a call yet."""
        if call.sequence is None:
            return [rank for rank in call.others if self.lacks(rank, call)]
        firsts = {rank: self.first(rank) for rank in call.others if not self.finished(rank, call)}
        return [rank for rank, own in firsts.items() if not own or own.operation != call.operation]


def _groups(stated: pl.DataFrame, loaded: set[int]) -> dict[tuple[int, str], Group]:
    """Each rank's groups, by their names. Some dumps list no members for the default group."""
    named = stated.drop_nulls("communicator").group_by("communicator", "members")
    groups: dict[tuple[int, str], Group] = {}
    for name, members, description, ranks in named.agg(pl.max("description"), "rank").rows():
        listed = [int(rank) for rank in (members or "").split(",") if rank.isdecimal()]
        known = range(max(loaded) + 1) if name == "0" else sorted(set(ranks))
        group = Group(name, description, tuple(listed or known))
        groups |= {(rank, name): group for rank in ranks}
    return groups
