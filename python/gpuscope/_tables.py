"""The tables of a trace, as LazyFrames."""

import polars as pl

from gpuscope._base import TraceBase
from gpuscope._lazy import lazy_frame
from gpuscope._schema import SCHEMAS
from gpuscope.errors import UsageError


class Tables(TraceBase):
    """A query reads only the columns that it uses, and only the chunks in its span of time."""

    @property
    def kernels(self) -> pl.LazyFrame:
        """A row for each run of a kernel."""
        return self.table("kernels")

    @property
    def copies(self) -> pl.LazyFrame:
        """A row for each copy or memset."""
        return self.table("copies")

    @property
    def api_calls(self) -> pl.LazyFrame:
        """A row for each call to the CUDA runtime or driver."""
        return self.table("api_calls")

    @property
    def ranges(self) -> pl.LazyFrame:
        """A row for each NVTX range or framework operator."""
        return self.table("ranges")

    @property
    def memory_events(self) -> pl.LazyFrame:
        """A row for each allocation, free or failure, in the driver or in a pool."""
        return self.table("memory_events")

    @property
    def sensors(self) -> pl.LazyFrame:
        """A row for each reading of a sensor."""
        return self.table("sensors")

    @property
    def counters(self) -> pl.LazyFrame:
        """A row for each launch and hardware metric, in base units."""
        return self.table("counters")

    @property
    def operations(self) -> pl.LazyFrame:
        """A row for each launch, copy, memset or wait, in the order that the host issued them."""
        return self.table("operations")

    @property
    def accesses(self) -> pl.LazyFrame:
        """A row for each span of memory that an operation touched."""
        return self.table("accesses")

    @property
    def stacks(self) -> pl.LazyFrame:
        """A row for each frame of each call stack."""
        return self.table("stacks")

    @property
    def devices(self) -> pl.LazyFrame:
        """A row for each GPU of each rank."""
        return self.table("devices")

    @property
    def metadata(self) -> pl.LazyFrame:
        """Facts about each process, as keys and values."""
        return self.table("metadata")

    @property
    def diagnostics(self) -> pl.LazyFrame:
        """Everything lost, skipped, repaired or assumed. Collecting it checks the whole trace."""
        return self.table("diagnostics")

    def table(self, name: str) -> pl.LazyFrame:
        """The table of this name."""
        if name not in SCHEMAS:
            raise UsageError(f"no table is named {name!r}: choose from {', '.join(SCHEMAS)}")
        if name == "diagnostics":
            return lazy_frame(SCHEMAS[name], lambda _: [self._diagnostics()])
        return self._lazy(
            SCHEMAS[name],
            lambda asked: self._handle.table(name, asked.columns, asked.start_ns, asked.end_ns),
        )

    def row_counts(self) -> dict[str, int]:
        """How many rows each table has, `diagnostics` apart."""
        counts = {name: self._handle.count(name) for name in SCHEMAS if name != "diagnostics"}
        self._warn_of_damage()
        return counts

    def known_diagnostics(self) -> pl.DataFrame:
        """The `diagnostics` that loading and analysis have met so far. It makes no new pass."""
        return pl.DataFrame(self._handle.diagnostics(complete=False))

    def _diagnostics(self) -> pl.DataFrame:
        # Whoever asks for this table needs no warning of what it says.
        return pl.DataFrame(self._handle.diagnostics(complete=True))
