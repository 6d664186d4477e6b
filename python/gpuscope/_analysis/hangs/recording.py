"""What each rank of a recording had left unfinished, and for how long it had stood still."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import polars as pl

from gpuscope import _core

if TYPE_CHECKING:
    from gpuscope._trace import Trace

QUIET_NS = 5 * 10**9
"""A recording shows a hang once a rank has stood still for this long."""
# Ranks stop, and their files are written, at slightly different times.
_APART_NS = 2 * 10**9
# The host is taken to be no further ahead of its GPU than this.
_AHEAD_NS = 60 * 10**9
_LAUNCH = ["rank", "correlation", "node"]


@dataclass
class Standstill:
    start_ns: int
    end_ns: int
    kernels: list[dict[str, Any]]
    """Its oldest unfinished launch, which has several kernels if it is a graph's."""

    @property
    def length_ns(self) -> int:
        return self.end_ns - self.start_ns

    @property
    def communicates(self) -> bool:
        return any(_core.category(kernel["name"]) == "communication" for kernel in self.kernels)


class Recording:
    def __init__(self, trace: "Trace") -> None:
        self.trace = trace
        self.ends = {r: span[1] for r in trace.ranks if (span := trace.select(rank=r).span_ns)}
        self.stands: dict[int, Standstill] = {}
        self.pending = trace.collective_calls.head(0).collect()
        """The calls whose kernels had not ended, on the ranks that stand still."""

        noted = trace.unfinished_kernels.collect()
        called = dict(
            trace.collective_calls.group_by("rank").agg(pl.max("time_ns")).collect().rows()
        )
        # Another profiler has those ranks' kernels.
        aside = {*trace.known_diagnostics().filter(code="stepped-aside")["rank"]}
        latest = dict(noted.group_by("rank").agg(pl.max("time_ns")).rows()) | called
        quiet = {
            r: ns for r, ns in latest.items() if self.ends[r] - ns >= _APART_NS and r not in aside
        }
        if quiet:
            self._look(trace.select(start_ns=min(quiet.values()) - _AHEAD_NS, rank=quiet), called)

    def _look(self, recent: "Trace", called: dict[int, int]) -> None:
        end_ns, is_nccl = pl.col("end_ns"), pl.col("name").str.starts_with("nccl")
        noted = recent.unfinished_kernels.collect().unique(
            _LAUNCH, keep="first", maintain_order=True
        )
        ended = recent.kernels.join(noted.lazy(), _LAUNCH, "semi", nulls_equal=True)
        ended = pl.concat([ended, recent.kernels.filter(is_nccl)]).select(
            *_LAUNCH, "name", "start_ns", "end_ns"
        )
        kernels = ended.collect(engine="streaming").unique()
        # A timeout aborts the kernel that hung. The job is then read as it stood just before.
        is_last = end_ns > pl.col("rank").replace_strict(called, default=None)
        aborted = kernels.filter(is_nccl, is_last, end_ns - pl.col("start_ns") >= QUIET_NS)
        until = self.ends | dict(aborted.group_by("rank").agg(end_ns.min() - _APART_NS // 4).rows())
        has_ended = end_ns <= pl.col("rank").replace_strict(until)

        unfinished = noted.join(kernels.filter(has_ended), _LAUNCH, "anti", nulls_equal=True)
        launches = pl.concat([kernels, unfinished], how="diagonal").lazy()
        times = recent.api_calls.select("rank", "correlation", launch_ns="start_ns")
        found = times.join(launches, ["rank", "correlation"]).collect(engine="streaming")
        worked = recent.kernels.filter(has_ended).group_by("rank").agg(end_ns.max())
        oldest = pl.col("correlation") == pl.min("correlation").over("rank")
        firsts = unfinished.filter(oldest).rows_by_key("rank", named=True)
        begun = found.join(unfinished.filter(oldest), ["rank", "correlation"], "semi")
        starts = dict.fromkeys(recent.ranks, 0)
        for rank, ns in [
            *worked.collect(engine="streaming").rows(),
            *begun["rank", "launch_ns"].rows(),
            *called.items(),
        ]:
            if rank in starts:
                starts[rank] = max(starts[rank], ns)
        for rank, start_ns in starts.items():
            if start_ns and until[rank] - start_ns >= QUIET_NS - _APART_NS:
                self.stands[rank] = Standstill(start_ns, until[rank], firsts.get(rank, []))

        done = (
            found.filter(is_nccl)
            .group_by("rank", "launch_ns")
            .agg(done=has_ended.fill_null(False).all())
        )
        calls = (
            recent.collective_calls.filter(pl.col("rank").is_in([*self.stands]))
            .sort("time_ns")
            .collect()
        )
        calls = calls.join_asof(
            done.sort("launch_ns"), left_on="time_ns", right_on="launch_ns", by="rank",
            strategy="forward", check_sortedness=False,
        )  # fmt: skip
        self.pending = calls.filter(pl.col("done").ne_missing(True))

    def gone_for_ns(self, rank: int, others: list[int]) -> int:
        """How long before they stopped waiting a rank's file ends, or 0 if it goes on."""
        until_ns = min(self.stands[r].end_ns if r in self.stands else self.ends[r] for r in others)
        early_ns = until_ns - self.ends.get(rank, until_ns)
        return early_ns if early_ns >= QUIET_NS - _APART_NS else 0

    def communicators(self) -> pl.DataFrame:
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
