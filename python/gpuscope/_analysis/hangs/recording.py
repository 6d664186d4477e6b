"""What each rank of a recording had left unfinished, and for how long it had stood still."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import polars as pl

from gpuscope import _core
from gpuscope._analysis.hangs import faults
from gpuscope._analysis.hangs.dumps import Dumps

if TYPE_CHECKING:
    from gpuscope._trace import Trace

QUIET_NS = 5 * 10**9
"""A recording shows a hang once a rank has stood still for this long."""
# Ranks stop, and their files are written, at slightly different times. So others count from this.
_STILL_NS = 3 * 10**9
# Kernels that a timeout aborts end within this time of each other.
_ABORT_NS = 5 * 10**8
# The host is taken to be no further ahead of its GPU than this.
_AHEAD_NS = 60 * 10**9
_LAUNCH = ["rank", "correlation", "node"]
_END_NS, _IS_NCCL = pl.col("end_ns"), pl.col("name").str.starts_with("nccl")


@dataclass
class Standstill:
    start_ns: int
    end_ns: int
    is_busy: bool
    """Whether its GPU had work that did not end."""
    names: list[str]
    """Those of its oldest unfinished launch, if they were recorded. A graph has several."""
    hides_calls: bool
    """Whether it communicates with no recorded call, as in a graph."""

    @property
    def length_ns(self) -> int:
        return self.end_ns - self.start_ns


def communicates(names: list[str]) -> bool:
    return any(_core.category(name) == "communication" for name in names)


def _latest(rows: pl.LazyFrame, column: str) -> dict[int, int]:
    return dict(rows.group_by("rank").agg(pl.max(column)).collect(engine="streaming").rows())


def _unbroken(asked: pl.DataFrame, calls: pl.LazyFrame) -> pl.DataFrame:
    """Between windows, only the latest calls are all kept. These are those that no rank lacks."""
    sequence = pl.col("sequence").drop_nulls().sort()
    first = sequence.filter(sequence.diff().ne_missing(1)).last().alias("first")
    firsts = calls.group_by("rank", "communicator").agg(first).group_by("communicator")
    found = asked.join(firsts.agg(pl.max("first")).collect(), "communicator")
    return found.filter(pl.col("sequence") >= pl.col("first")).drop("first")


class Recording:
    def __init__(self, trace: "Trace") -> None:
        self.trace = trace
        self.ends = {r: span[1] for r in trace.ranks if (span := trace.select(rank=r).span_ns)}
        self.stands: dict[int, Standstill] = {}
        self.pending = trace.collective_calls.head(0).collect()
        """The calls whose kernels are not known to have ended, on the ranks that stand still."""

        self._called = _latest(trace.collective_calls, "time_ns")
        self._continuous = {
            *trace.metadata.filter(key="mode", value="continuous").collect()["rank"]
        }
        # Coverage stops at unfinished work, while the samples of the host go on.
        self._withheld = {
            rank: end_ns
            for rank, end_ns in _latest(trace.coverage, "end_ns").items()
            if self.ends.get(rank, 0) > end_ns + _STILL_NS
            and rank not in self._continuous
            and trace._handle.select(end_ns + _STILL_NS, None, rank).has("host_samples")
        }
        latest = self._withheld | _latest(trace.unfinished_kernels, "time_ns")
        latest = {rank: ns for rank, ns in latest.items() if rank not in self._called}
        latest |= {r: ns for r, ns in self._called.items() if self.ends[r] - ns >= _STILL_NS}
        # These lack kernels for other reasons.
        lacking = pl.col("code").is_in(["stepped-aside", "cupti-unstable"])
        if ranks := latest.keys() - {*trace.known_diagnostics().filter(lacking)["rank"]}:
            self._look(trace.select(start_ns=min(latest.values()) - _AHEAD_NS, rank=ranks))

    def _look(self, recent: "Trace") -> None:
        noted = recent.unfinished_kernels.collect()
        listed = recent.kernels.join(noted.lazy(), _LAUNCH, "semi", nulls_equal=True)
        both = pl.concat([listed, recent.kernels.filter(_IS_NCCL)])
        kernels = both.select(*_LAUNCH, "name", "start_ns", "end_ns").collect(engine="streaming")
        # A timeout aborts the kernel that hung. The job is then read as it stood just before.
        is_last = pl.col("rank").replace_strict(self._called, default=None) < _END_NS
        aborted = kernels.filter(_IS_NCCL, is_last, _END_NS - pl.col("start_ns") >= QUIET_NS)
        aborted_ns = _latest(aborted.lazy(), "end_ns")
        until = self.ends | {rank: ns - _ABORT_NS for rank, ns in aborted_ns.items()}
        has_ended = pl.col("rank").replace_strict(until) >= _END_NS

        unfinished = noted.join(kernels.filter(has_ended), _LAUNCH, "anti", nulls_equal=True)
        oldest = unfinished.filter(pl.col("correlation") == pl.min("correlation").over("rank"))
        names = dict(oldest.group_by("rank").agg(pl.col("name").unique(maintain_order=True)).rows())
        calls = recent.api_calls.select("rank", "correlation", launch_ns="start_ns")
        launches = calls.join(pl.concat([kernels, unfinished], how="diagonal").lazy(), _LAUNCH[:2])
        launched = launches.collect(engine="streaming")
        worked = recent.kernels.filter(has_ended)
        has_call = _IS_NCCL & pl.col("node").is_null() & pl.col("rank").is_in([*self._called])
        others = worked.filter(~has_call).group_by("rank").agg(pl.col("name").unique())
        hidden = {r for r, own in others.collect(engine="streaming").rows() if communicates(own)}
        began = _latest(launched.join(oldest, _LAUNCH[:2], "semi").lazy(), "launch_ns")
        stepped = _latest(recent.progress.filter(pl.col("count") > 0), "start_ns")
        signs = _latest(worked, "end_ns"), stepped, began, self._called, self._withheld
        for rank in recent.ranks:
            start_ns = max(times.get(rank, 0) for times in signs)
            is_busy = rank in self._withheld or rank in names or rank in aborted_ns
            if start_ns and until[rank] - start_ns >= _STILL_NS:
                facts = is_busy, names.get(rank, []), rank in hidden
                self.stands[rank] = Standstill(start_ns, until[rank], *facts)

        done = has_ended.fill_null(False).all().alias("done")
        ends = launched.filter(_IS_NCCL).group_by("rank", time_ns="launch_ns").agg(done)
        asked = recent.collective_calls.filter(pl.col("rank").is_in([*self.stands])).collect()
        asked = _unbroken(asked, self.trace.collective_calls) if self._continuous else asked
        self.pending = (
            asked.sort("time_ns")
            .join_asof(
                ends.sort("time_ns"),
                on="time_ns",
                by="rank",
                strategy="forward",
                check_sortedness=False,
            )
            .filter(pl.col("done").ne_missing(True))
        )

    def gone_for_ns(self, rank: int, others: list[int]) -> int:
        """How long before they stopped waiting a rank's file ends, or 0 if it goes on."""
        until_ns = min(self.stands[r].end_ns if r in self.stands else self.ends[r] for r in others)
        early_ns = until_ns - self.ends.get(rank, until_ns)
        return early_ns if early_ns >= _STILL_NS else 0

    def dumps(self) -> Dumps:
        """The job as its Flight Recorder would show it.

        The records of kernels that ended may be withheld along with one that has not. So a call
        whose kernel has no record counts as finished if nothing could have kept it waiting.
        """
        job = {*self.trace.ranks}, self._communicators(), self.trace.collective_calls
        free = faults.unhindered(Dumps(*job, self.pending))
        is_free = [key in free for key in self.pending.select("communicator", "sequence").rows()]
        is_kept = ~pl.col("is_free") | pl.col("done").is_not_null()
        # A GPU that is busy may still be in its last.
        is_busy = pl.col("rank").is_in([r for r, stand in self.stands.items() if stand.is_busy])
        is_last = is_busy & ~is_kept.any().over("rank") & pl.col("rank").is_last_distinct()
        marked = self.pending.with_columns(is_free=pl.Series(is_free, dtype=pl.Boolean))
        return Dumps(*job, marked.filter(is_kept | is_last))

    def _communicators(self) -> pl.DataFrame:
        """With their members: the ranks that know each, and those with no file where some lack."""
        stated = self.trace.communicators.drop_nulls("communicator").collect()
        absent, members = absent_ranks(self.trace), {}
        for (name,), rows in stated.partition_by("communicator", as_dict=True).items():
            own = rows.group_by("rank").agg(pl.max("position")).sort("position", "rank")
            ranks, size = own["rank"].to_list(), rows.select(pl.max("size")).item()
            if size is None:
                ranks = sorted(ranks + absent)
            elif size == len(ranks) + len(absent):
                free = sorted({*range(size)} - {*own["position"]})
                for position, rank in zip(free, absent, strict=False):
                    ranks.insert(position, rank)
            elif size > len(ranks):
                ranks += absent
            members[name] = ",".join(map(str, ranks))
        return stated.with_columns(
            members=pl.col("communicator").replace_strict(members, return_dtype=pl.String)
        )


def absent_ranks(trace: "Trace") -> list[int]:
    """The ranks with no file, unless they are most of the job."""
    stated = trace.metadata.filter(key="world_size")
    sizes = [stated.select(size=pl.col("value").cast(pl.Int64, strict=False))]
    # A process with several GPUs is several members of a communicator.
    if trace.devices.select(pl.col("rank").is_unique().all()).collect().item():
        sizes.append(trace.communicators.select("size"))
    size = max(pl.concat(sizes).max().collect().item() or 0, trace.ranks[-1] + 1)
    return sorted({*range(size)} - {*trace.ranks}) if size <= 2 * len(trace.ranks) else []
