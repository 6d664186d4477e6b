"""One side of a comparison, and the time of its kernels and copies."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import polars as pl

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
        self.has_work = not gpu_time.is_empty()
        self._work_batches = self._batches("batches")

    def forget_loop(self) -> None:
        """Call it before `work` is first used."""
        if self.loop:
            self.loop = None
            self._work_batches = self._batches("batches")

    def launches(self) -> pl.DataFrame:
        """Each kernel's launches in all, and in an iteration."""
        sizes, count = self.loop.sizes() if self.loop else [], pl.col("count")
        part = self.loop.gpus / self.gpus / sum(sizes) if self.loop else 0
        steady = count.filter(pl.col("batch").is_between(1, len(sizes)))
        by_name = self._work_batches.filter("is_kernel").group_by("name", maintain_order=True)
        return by_name.agg(total=count.sum() * (1 / self.gpus), each=steady.sum() * part)

    @cached_property
    def ranges(self) -> pl.DataFrame:
        return self.trace.range_summary()

    @cached_property
    def energy(self) -> pl.DataFrame:
        # Asking a trace that has no sensors would add a warning about them.
        if self.trace._handle.has("sensors"):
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

    def _batches(self, analysis: str) -> pl.DataFrame:
        edges_ns = self.loop.edges_ns(self._all_gpus) if self.loop else {}
        return self.trace._handle.frame(analysis, edges_ns)

    def _measures(self, batches: pl.DataFrame, other_kind: str) -> dict[Key, Measure]:
        by_name = batches.group_by("is_kernel", "name", maintain_order=True)
        found, sizes = {}, self.loop.sizes() if self.loop else []
        for is_kernel, name, own, *columns in by_name.agg("batch", "count", "total_ns").iter_rows():
            length = len(sizes) + 2 if sizes else max(own) + 1
            counts, times_ns = [0] * length, [0.0] * length
            for batch, count, total_ns in zip(own, *columns, strict=True):
                counts[batch] += count
                times_ns[batch] += total_ns
            kind = "kernel" if is_kernel else other_kind
            found[kind, name, "gpu_ns"] = self._measure(counts, times_ns, sizes)
        return found

    def launched(self, name: pl.Expr) -> dict[Key, Measure]:
        """The GPU time of the work that each range launched, where `name` merges ranges."""
        return self._measures(self._batches("range_batches").with_columns(name), "range")

    @cached_property
    def work(self) -> dict[Key, Measure]:
        """Each kernel and kind of copy. They have an `iteration` only if there is a loop."""
        measures = self._measures(self._work_batches, "copy")
        for key in measures.keys() & _HOST_COPIES:
            measures[key] = self._with_host_noise(measures[key])
        return measures

    def _with_host_noise(self, one: Measure) -> Measure:
        def widened(estimate: Estimate) -> Estimate:
            return replace(estimate, floor=estimate.floor + self.noise.host * estimate.value)

        return replace(
            one, run=widened(one.run), iteration=one.iteration and widened(one.iteration)
        )

    def _measure(self, counts: list[int], times_ns: list[float], sizes: list[int]) -> Measure:
        if not self.loop:
            return Measure(self._estimate(counts, times_ns, counts).times(1 / self.gpus))
        whole = self._estimate(counts, times_ns).times(1 / self.gpus)
        # The batches before and after the steady ones hold the rest of the run.
        each = self._estimate(counts[1:-1], times_ns[1:-1], sizes).without_stalls(counts[1:-1])
        each = each.times(self.loop.gpus / self.gpus / sum(sizes))
        return Measure(whole, each, bool(each.count))

    def _estimate(
        self, counts: Sequence[int], times_ns: Sequence[float], sizes: Sequence[int] = ()
    ) -> Estimate:
        count, total_ns = sum(counts), sum(times_ns)
        # The launches may be too few to show their own spread.
        error = Noise.single_sample * total_ns / (count or 1)
        floor = self.noise.gpu_floor(total_ns, count)
        return Estimate(total_ns, floor, error, count, sizes, times_ns if sizes else ())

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

    def kernel_names(self) -> list[str]:
        if self.has_work:
            return (
                self._work_batches.filter("is_kernel")["name"].unique(maintain_order=True).to_list()
            )
        return [name for _, name, _ in self.profiled()]

    def profiled(self) -> dict[Key, Measure]:
        """Each kernel's launches, which are all that a file of counters tells of time."""
        if self.has_work:
            return {key: one for key, one in self.work.items() if key[0] == "kernel"}
        durations = self.trace.counters.filter(metric=_DURATION).drop_nulls("value")
        launches = durations.group_by("name").agg("value").sort("name").collect()
        return {
            ("kernel", name, "gpu_ns"): Measure(
                self._estimate([len(times_ns)], times_ns, [1] * len(times_ns))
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
            return Estimate(found.value, floor, error, one.count, found.sizes, found.parts)

        return Measure(convert(time.run), time.iteration and convert(time.iteration), time.looped)
