"""One side of a comparison, and the time of its kernels and copies."""

import json
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import polars as pl

from gpuscope._common.expressions import has_rows
from gpuscope._diff.estimates import Estimate, Key, Measure, Noise
from gpuscope._diff.gpus import on, working
from gpuscope._diff.loops import Loop
from gpuscope._trace import Trace
from gpuscope.errors import MissingDataError

_FEWEST_FOR_A_LOOP = 3
# Their speed depends on where the host's pages lie, and on what else uses its memory.
_HOST_COPIES = [("copy", kind, "gpu_ns") for kind in ("h2d", "d2h", "h2h")]
_WAITS = ("wall_ns", "idle_ns", "host_ns")
_DURATION = "gpu__time_duration.sum"

Batches = dict[int, tuple[int, float]]
"""The launches and the time in each batch that has any."""


def _batches(trace: Trace, edges_json: str, of_ranges: bool) -> pl.DataFrame:
    """The edges come as text, which the cache can take for a key."""
    edges_ns = {(rank, device): edges for rank, device, edges in json.loads(edges_json)}
    found = trace._handle.frame("range_batches" if of_ranges else "batches", edges_ns)
    return _summed(found, pl.col("name"))


def _summed(batches: pl.DataFrame, name: pl.Expr) -> pl.DataFrame:
    sums = pl.sum("count"), pl.col("total_ns").cast(pl.Float64).sum()
    summed = batches.group_by("is_kernel", name, "batch", maintain_order=True).agg(sums)
    return summed.sort("batch", maintain_order=True)


class Run:
    """Its estimates are those of the average GPU."""

    def __init__(
        self, trace: Trace, gpu_time: pl.DataFrame, loop: Loop | None, noise: Noise
    ) -> None:
        self.trace, self.loop, self.noise = trace, loop, noise
        self._all_gpus, self.gpu_time = gpu_time, working(gpu_time)
        self.gpus = max(self.gpu_time.height, 1)
        self.iterations: float | None = None
        """How many iterations its work amounts to, once the runs are aligned."""
        self.work = self._work()
        """Each kernel and kind of copy. They have an `iteration` only if there is a loop."""

    def forget_loop(self) -> None:
        if self.loop:
            self.loop = None
            self.work = self._work()

    @cached_property
    def ranges(self) -> pl.DataFrame:
        return self.trace.range_summary()

    @cached_property
    def energy(self) -> pl.DataFrame:
        # Asking a trace that has no sensors would add a warning about them.
        if has_rows(self.trace.sensors):
            with suppress(MissingDataError):
                return on(self.trace.energy_summary(), self.gpu_time).drop_nulls("total_j")
        return pl.DataFrame()

    @cached_property
    def _codes(self) -> set[str]:
        return set(self.trace.known_diagnostics()["code"])

    def distorts(self, kind: str, metric: str) -> bool:
        """Whether the way it was recorded makes such an estimate unlike the job's own."""
        if "timings-distorted" in self._codes:
            return not metric.endswith("bytes")
        paused = metric in _WAITS or (kind, metric) == ("run", "energy_j")
        return paused and "counters-paused" in self._codes

    @cached_property
    def sources(self) -> set[str]:
        return set(self.trace.metadata.filter(key="source").collect()["value"])

    def _measures(self, batches: pl.DataFrame, other_kind: str) -> dict[Key, Measure]:
        found: dict[Key, Batches] = {}
        for is_kernel, name, batch, count, total_ns in zip(
            *map(pl.Series.to_list, batches), strict=True
        ):
            key = ("kernel" if is_kernel else other_kind, name, "gpu_ns")
            found.setdefault(key, {})[batch] = (count, total_ns)
        sizes = self.loop.sizes() if self.loop else []
        return {key: self._measure(own, sizes) for key, own in found.items()}

    def _batches(self, *, of_ranges: bool) -> pl.DataFrame:
        edges = self.loop.edges_ns(self._all_gpus) if self.loop else []
        return _batches(self.trace, json.dumps(edges), of_ranges)

    def launched(self, name: pl.Expr) -> dict[Key, Measure]:
        """The GPU time of the work that each range launched, where `name` merges ranges."""
        return self._measures(_summed(self._batches(of_ranges=True), name), "range")

    def _work(self) -> dict[Key, Measure]:
        measures = self._measures(self._batches(of_ranges=False), "copy")
        for key in measures.keys() & _HOST_COPIES:
            measures[key] = self._with_host_noise(measures[key])
        return measures

    def _with_host_noise(self, one: Measure) -> Measure:
        def widened(estimate: Estimate) -> Estimate:
            return replace(estimate, floor=estimate.floor + self.noise.host * estimate.value)

        return replace(
            one, run=widened(one.run), iteration=one.iteration and widened(one.iteration)
        )

    def _measure(self, batches: Batches, sizes: list[int]) -> Measure:
        counts, times_ns = zip(*batches.values(), strict=True)
        if not self.loop:
            whole = self._estimate(counts, times_ns, list(batches.values()))
            return Measure(whole.times(1 / self.gpus))
        whole = self._estimate(counts, times_ns).times(1 / self.gpus)
        # The batches before and after the steady ones hold the rest of the run.
        counts, times_ns = zip(
            *[batches.get(n + 1, (0, 0.0)) for n in range(len(sizes))], strict=True
        )
        each = self._estimate(counts, times_ns, list(zip(sizes, times_ns, strict=True)))
        each = each.without_stalls(counts).times(self.loop.gpus / self.gpus / sum(sizes))
        return Measure(whole, each, bool(each.count))

    def _estimate(
        self,
        counts: Sequence[int],
        times_ns: Sequence[float],
        batches: Sequence[tuple[int, float]] = (),
    ) -> Estimate:
        count, total_ns = sum(counts), sum(times_ns)
        error = self.noise.small_sample_error(total_ns, count)
        return Estimate(total_ns, self.noise.gpu_floor(total_ns, count), error, count, batches)

    def with_iteration(self, whole: Estimate, *, looped: bool) -> Measure:
        """An estimate of the whole run, with its even share for each iteration."""
        each = whole.times(1 / self.iterations) if self.iterations else None
        return Measure(whole, each, looped and each is not None)

    def in_most_iterations(self, estimate: Estimate) -> bool:
        return 2 * (estimate.count or 0) >= (self.iterations or math.inf)

    def _without_loop(self, whole: Estimate) -> Measure:
        if self.iterations and self.iterations < _FEWEST_FOR_A_LOOP:
            # The launches of a step or two differ by their shapes, which is not noise.
            error = Noise.single_sample * whole.value / math.sqrt(whole.count or 1)
            whole = Estimate(whole.value, whole.floor, error, whole.count)
        return self.with_iteration(whole, looped=self.in_most_iterations(whole))

    def kernels_and_copies(self) -> dict[Key, Measure]:
        """Their time, and the kernels' energy."""
        found = {
            key: one if one.iteration else self._without_loop(one.run)
            for key, one in self.work.items()
        }
        if self.work and self.energy.height:
            for row in self.trace.kernel_energy().drop_nulls("mean_power_w").iter_rows(named=True):
                if time := found.get(("kernel", row["name"], "gpu_ns")):
                    joules_per_ns = row["mean_power_w"] / 1e9
                    found["kernel", row["name"], "energy_j"] = self.as_energy(
                        time, joules_per_ns, row
                    )
        return found

    @property
    def profiled(self) -> dict[Key, Measure]:
        """Each kernel's launches, which are all that a file of counters tells of time."""
        if self.work:
            return {key: one for key, one in self.work.items() if key[0] == "kernel"}
        durations = self.trace.counters.filter(metric=_DURATION).drop_nulls("value")
        launches = durations.group_by("name").agg("value").sort("name").collect()
        return {
            ("kernel", name, "gpu_ns"): Measure(
                self._estimate([len(times_ns)], times_ns, [(1, one) for one in times_ns])
            )
            for name, times_ns in launches.rows()
        }

    def as_energy(self, time: Measure, joules_per_ns: float, estimate: dict[str, Any]) -> Measure:
        """The energy of some GPU time, as uncertain as the `estimate` that gave its power."""
        low, joules, high = (estimate[f"energy{part}_j"] for part in ("_low", "", "_high"))
        relative_error = (high - low) / 2 / joules if joules and None not in (low, high) else 1.0

        def convert(one: Estimate) -> Estimate:
            found = one.times(joules_per_ns)
            floor = found.floor + self.noise.power * found.value
            error = math.hypot(found.error, relative_error * found.value)
            return Estimate(found.value, floor, error, one.count, found.batches)

        return Measure(convert(time.run), time.iteration and convert(time.iteration), time.looped)
