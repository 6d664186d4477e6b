"""Where the memory went. `docs/memory.md` defines every figure."""

from collections.abc import Iterator

import polars as pl

from gpuscope._arguments import integer
from gpuscope._cache import cached
from gpuscope._core import memory as core
from gpuscope._lazy import Request, lazy_frame
from gpuscope._tables import Tables


def _schema(columns: str) -> pl.Schema:
    text = ("name", "call_site", "layer")
    return pl.Schema(
        {name: pl.String() if name in text else pl.Int64() for name in columns.split()}
    )


_LIVENESS = _schema(
    "address size_bytes start_ns end_ns requested_bytes call_site stack stream pool"
    " layer device rank"
)
_BY_RANGE = _schema(
    "name start_ns end_ns allocated_bytes requested_bytes free_bytes reserved_bytes change_bytes"
    " peak_allocated_bytes peak_reserved_bytes device_used_bytes device_total_bytes thread"
    " layer device rank"
)


class MemoryAnalyses(Tables):
    """Analyses of `memory_events`.

    They describe each device's main pool, such as `"pytorch"`, or else the `"driver"`. Pass
    `layer` for another. Where they take a `time_ns`, the default is each device's peak.
    """

    @cached
    def memory_summary(self, *, layer: str | None = None) -> pl.DataFrame:
        """A row for each rank and device: peak and final requested, allocated and reserved bytes.

        `peak_driver_bytes` is the most that the process took from the driver, pools included.
        """
        return self._frame(core.summary(self._handle, layer))

    @cached
    def memory_timeline(self, buckets: int = 200, *, layer: str | None = None) -> pl.DataFrame:
        """A row for each rank, device and span of time, with the highest levels in that span."""
        buckets = integer("buckets", buckets, floats=True)
        return self._frame(core.timeline(self._handle, buckets, layer))

    @cached
    def fragmentation(self, buckets: int = 200, *, layer: str | None = None) -> pl.DataFrame:
        """A row for each rank, device and span of time, with the waste at its end, `time_ns`.

        `fragmentation` is the share of the cached free bytes that is not in their longest run.
        """
        buckets = integer("buckets", buckets, floats=True)
        return self._frame(core.fragmentation(self._handle, buckets, layer))

    def liveness(self, *, layer: str | None = None) -> pl.LazyFrame:
        """A row for each allocation of every layer, or of `layer`, in the order that they end.

        `end_ns` is null for a block that is never freed.
        """
        core.liveness(self._handle, [], layer)  # Any error comes now, and not from a query.

        def source(request: Request) -> Iterator[pl.DataFrame]:
            frames: Iterator[pl.DataFrame]
            frames = map(pl.DataFrame, core.liveness(self._handle, request.columns, layer))
            if "call_site" in request.columns:
                names = pl.DataFrame(core.call_sites(self._handle)).to_series()
                frames = (_with_names(frame, names) for frame in frames)
            yield from frames
            self._warn_of_damage()

        return lazy_frame(_LIVENESS, source)

    @cached
    def memory_at(self, time_ns: int | None = None, *, layer: str | None = None) -> pl.DataFrame:
        """A row for each live allocation, largest first, with its call site, range and kind."""
        time_ns = integer("time_ns", time_ns, floats=True)
        return self._frame(core.memory_at(self._handle, time_ns, layer))

    @cached
    def memory_by_call_site(
        self, time_ns: int | None = None, *, layer: str | None = None
    ) -> pl.DataFrame:
        """A row for each rank, device, `call_site` and `origin`: its live `blocks` and their size.

        It is `memory_at` summed, and far lighter where millions of blocks are live.
        """
        time_ns = integer("time_ns", time_ns, floats=True)
        return self._frame(core.by_call_site(self._handle, time_ns, layer))

    @cached
    def memory_ledger(
        self, time_ns: int | None = None, *, layer: str | None = None
    ) -> pl.DataFrame:
        """A row for each rank and device: what makes up the memory that `nvidia-smi` shows.

        Requested, rounding, free, other and remainder bytes add up to `device_used_bytes`.
        """
        time_ns = integer("time_ns", time_ns, floats=True)
        return self._frame(core.ledger(self._handle, time_ns, layer))

    @cached
    def memory_map(self, time_ns: int | None = None, *, layer: str | None = None) -> pl.DataFrame:
        """A row for each block and each gap in a pool's segments, in order of address.

        `pinned_bytes` is a block's share of the free bytes that its segment cannot give back.
        """
        time_ns = integer("time_ns", time_ns, floats=True)
        return self._frame(core.address_map(self._handle, time_ns, layer))

    def memory_by_range(self, *, layer: str | None = None) -> pl.LazyFrame:
        """A row for each range and device: the levels at its end, its change and its peak."""
        core.by_range(self._handle, layer)  # Any error comes now, and not from a query.
        return self._lazy(_BY_RANGE, lambda _: core.by_range(self._handle, layer))

    @cached
    def memory_growth(self, *, layer: str | None = None) -> pl.DataFrame:
        """A row for each call site whose live bytes climb as the run goes on."""
        return self._frame(core.growth(self._handle, layer))

    @cached
    def replay(
        self,
        settings: str | None = "",
        capacity_bytes: int | None = None,
        *,
        layer: str | None = None,
    ) -> pl.DataFrame:
        """A row for each rank and device: how the same requests fare under other settings.

        `settings` is in the syntax of `PYTORCH_ALLOC_CONF`, where `backend` may also be `cub` or
        `cmssw`. `""` is PyTorch's defaults, and `None` the recorded settings. The default
        capacity is the one that the job ran under. `match_share` says how much of the recording
        a replay of its own settings repeats.
        """
        capacity = integer("capacity_bytes", capacity_bytes, floats=True)
        return self._frame(core.replay(self._handle, settings, capacity, layer))

    @cached
    def memory_advice(
        self, capacity_bytes: int | None = None, *, layer: str | None = None
    ) -> pl.DataFrame:
        """The rows of `replay` for each setting that is worth trying, the best first."""
        capacity = integer("capacity_bytes", capacity_bytes, floats=True)
        return self._frame(core.advise(self._handle, capacity, layer))

    @cached
    def explain_oom(
        self, capacity_bytes: int | None = None, *, layer: str | None = None
    ) -> pl.DataFrame:
        """A row for each failed allocation: its cause, the numbers behind it, and advice.

        `settings` is null unless a replay under them serves the request. `capacity_bytes` is the
        process's cap or the device's size, for a trace that lacks it, as snapshots do.
        """
        capacity = integer("capacity_bytes", capacity_bytes, floats=True)
        return self._frame(core.explain_oom(self._handle, capacity, layer))

    @cached
    def _range_memory(self) -> pl.DataFrame:
        """The memory columns of `range_summary`, by name."""
        return self._frame(core.by_range_name(self._handle))


def _with_names(frame: pl.DataFrame, names: pl.Series) -> pl.DataFrame:
    """The core numbers call sites, since a string for each row would cost more than the walk."""
    return frame.replace_column(
        frame.get_column_index("call_site"), names.gather(frame["call_site"])
    )
