"""Memory that was held but not needed. `docs/waste.md` defines every figure."""

from collections.abc import Mapping

import polars as pl

from gpuscope import _waste_words as words
from gpuscope._arguments import integer
from gpuscope._cache import cached
from gpuscope._core import waste as core
from gpuscope._tables import Tables
from gpuscope.errors import UsageError

_STRETCH_BYTES = 32 << 20
"""The search settles the records of this much of a run at a time."""


def _checked(thresholds: Mapping[str, float] | None) -> dict[str, float]:
    try:
        return {str(rule): float(value) for rule, value in dict(thresholds or {}).items()}
    except (TypeError, ValueError, OverflowError):
        wanted = "map rules to numbers, as in {'temporary-idleness': 5}"
        raise UsageError(f"thresholds must {wanted}, which {thresholds!r} does not") from None


class WasteAnalyses(Tables):
    """Analyses of `accesses`, which `gpuscope record --accesses` fills.

    An object is an allocation of the driver's or a block of a pool, but not a pool's segment.
    `thresholds` changes those of some rules, as in `{"temporary-idleness": 5}`.
    """

    def memory_waste(
        self,
        thresholds: Mapping[str, float] | None = None,
        *,
        by_object: bool = False,
        layer: str | None = None,
    ) -> pl.DataFrame:
        """A row for each rule and call site that wastes memory, the largest saving first.

        `saving_bytes` is what fixing that row alone takes off the peak. `evidence` and `advice`
        put it in words, and `notable` marks the few rows that `findings` reports. `by_object` gives
        a row for each rule and object instead. Without accesses, only `memory-leak` is found.
        """
        return self._waste(bool(by_object), layer, **_checked(thresholds))

    def memory_needed(
        self, thresholds: Mapping[str, float] | None = None, *, layer: str | None = None
    ) -> pl.DataFrame:
        """A row for each rank, device and layer: the peak, and how low it could be.

        `trimmed_peak_bytes` is the peak if each object lived only from its first use to its last,
        and `mended_peak_bytes` with every finding fixed. `kernel_bytes` is the most that any one
        kernel touched, below which no fix can go.
        """
        return self._needed(layer, **_checked(thresholds))

    @cached
    def memory_heatmap(
        self,
        address: int,
        time_ns: int,
        *,
        buckets: int = 64,
        steps: int = 64,
        layer: str | None = None,
    ) -> pl.DataFrame:
        """The accesses of the object that holds `address` at `time_ns`, over its whole life.

        There is a row for each of up to `steps` runs of operations, and each of `buckets` parts
        of the object. `touches` is how often a byte there was read or written, on average. It is
        null where the recording knows only that the object was used.
        """
        if isinstance(address, int) and 2**63 <= address < 2**64:
            address -= 2**64
        place = integer("address", address), integer("time_ns", time_ns, floats=True)
        shape = integer("buckets", buckets), integer("steps", steps)
        return self._frame(core.heatmap(self._handle, *place, *shape, layer))

    @cached
    def _waste(self, by_object: bool, layer: str | None, /, **thresholds: float) -> pl.DataFrame:
        search = [*thresholds.items()], layer, _STRETCH_BYTES
        frame = self._frame(core.findings(self._handle, *search, by_object))
        return frame.with_columns(
            notable=pl.lit(False) if by_object else words.is_notable(),
            evidence=pl.Series(map(words.evidence, frame.iter_rows(named=True)), dtype=pl.String),
            advice=pl.Series(map(words.advice, frame.iter_rows(named=True)), dtype=pl.String),
        )

    @cached
    def _needed(self, layer: str | None, /, **thresholds: float) -> pl.DataFrame:
        return self._frame(core.needed(self._handle, [*thresholds.items()], layer, _STRETCH_BYTES))
