"""One side of a comparison, and the time of its kernels and copies."""

import json
import math
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import polars as pl

from gpuscope._diff.figures import Figure, Key, Measure, Noise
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
    return batches.group_by("is_kernel", name, "batch").agg(sums).sort("is_kernel", "name", "batch")


class Run:
    """Its figures are those of the average GPU."""

    def __init__(
        self, trace: Trace, gpu_time: pl.DataFrame, loop: Loop | None, noise: Noise
    ) -> None:
        self.trace, self.loop, self.noise = trace, loop, noise
        self._places, self.gpu_time = gpu_time, working(gpu_time)
        self.iterations: float | None = None
        """How many iterations its work amounts to, once that is settled."""
        self.work = self._work()
        """Each kernel and kind of copy. They have an `iteration` only if there is a loop."""

    def forget_loop(self) -> None:
        if self.loop:
            self.loop = None
            self.work = self._work()

    @property
    def gpus(self) -> int:
        return max(self.gpu_time.height, 1)

    @cached_property
    def ranges(self) -> pl.DataFrame:
        return self.trace.range_summary()

    @cached_property
    def energy(self) -> pl.DataFrame:
        # Asking a trace that has no sensors would add a warning about them.
        if self.trace.sensors.head(1).collect().height:
            with suppress(MissingDataError):
                return on(self.trace.energy_summary(), self.gpu_time).drop_nulls("total_j")
        return pl.DataFrame()

    @cached_property
    def _codes(self) -> set[str]:
        return set(self.trace.known_diagnostics()["code"])

    def distorts(self, kind: str, metric: str) -> bool:
        """Whether the way it was recorded makes such a figure unlike the job's own."""
        if "timings-distorted" in self._codes:
            return not metric.endswith("bytes")
        paused = metric in _WAITS or (kind, metric) == ("run", "energy_j")
        return paused and "counters-paused" in self._codes

    @cached_property
    def sources(self) -> set[str]:
        return set(self.trace.metadata.filter(key="source").collect()["value"])

    def _measures(self, batches: pl.DataFrame, other_kind: str) -> dict[Key, Measure]:
        found: dict[Key, Batches] = {}
        for is_kernel, name, batch, count, total_ns in batches.rows():
            key = ("kernel" if is_kernel else other_kind, name, "gpu_ns")
            found.setdefault(key, {})[batch] = (count, total_ns)
        sizes = self.loop.sizes() if self.loop else []
        return {key: self._measure(own, sizes) for key, own in found.items()}

    def _batches(self, *, of_ranges: bool) -> pl.DataFrame:
        edges = self.loop.edges_ns(self._places) if self.loop else []
        return _batches(self.trace, json.dumps(edges), of_ranges)

    def launched(self, name: pl.Expr) -> dict[Key, Measure]:
        """The GPU time of the work that each range launched, where `name` merges ranges."""
        return self._measures(_summed(self._batches(of_ranges=True), name), "range")

    def _work(self) -> dict[Key, Measure]:
        measures = self._measures(self._batches(of_ranges=False), "copy")
        for key in measures.keys() & _HOST_COPIES:
            measures[key] = self._as_unsteady_as_the_host(measures[key])
        return measures

    def _as_unsteady_as_the_host(self, one: Measure) -> Measure:
        def widened(figure: Figure) -> Figure:
            return replace(figure, floor=figure.floor + self.noise.host * figure.value)

        return replace(
            one, run=widened(one.run), iteration=one.iteration and widened(one.iteration)
        )

    def _measure(self, batches: Batches, sizes: list[int]) -> Measure:
        whole = self._figure(list(batches.values())).times(1 / self.gpus)
        if not self.loop:
            return Measure(whole)
        # The batches before and after the steady ones hold the rest of the run.
        steady = [batches.get(number, (0, 0.0)) for number in range(1, len(sizes) + 1)]
        parts = [(size, total_ns) for size, (_, total_ns) in zip(sizes, steady, strict=True)]
        each = replace(self._figure(steady), batches=parts).without_stalls([n for n, _ in steady])
        each = each.times(self.loop.gpus / self.gpus / sum(sizes))
        return Measure(replace(whole, batches=()), each, bool(each.count))

    def _figure(self, batches: list[tuple[int, float]]) -> Figure:
        count, total_ns = map(sum, zip(*batches, strict=True))
        error = self.noise.of_few(total_ns, count)
        return Figure(total_ns, self.noise.of_gpu(total_ns, count), error, count, batches)

    def spread(self, whole: Figure, *, looped: bool) -> Measure:
        """A figure of the whole run, with its even share for each iteration."""
        each = whole.times(1 / self.iterations) if self.iterations else None
        return Measure(whole, each, looped and each is not None)

    def recurs(self, figure: Figure) -> bool:
        return 2 * (figure.count or 0) >= (self.iterations or math.inf)

    def _without_loop(self, whole: Figure) -> Measure:
        if self.iterations and self.iterations < _FEWEST_FOR_A_LOOP:
            # The launches of a step or two differ by their shapes, which says nothing of chance.
            error = Noise.once * whole.value / math.sqrt(whole.count or 1)
            whole = replace(whole, batches=(), error=error)
        return self.spread(whole, looped=self.recurs(whole))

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
            ("kernel", name, "gpu_ns"): Measure(self._figure([(1, one) for one in times_ns]))
            for name, times_ns in launches.rows()
        }

    def as_energy(self, time: Measure, joules_per_ns: float, estimate: dict[str, Any]) -> Measure:
        """The energy of some GPU time, with the doubt of the `estimate` that gave its power."""
        low, joules, high = (estimate[f"energy{part}_j"] for part in ("_low", "", "_high"))
        doubt = (high - low) / 2 / joules if joules and None not in (low, high) else 1.0

        def convert(figure: Figure) -> Figure:
            found = figure.times(joules_per_ns)
            floor = found.floor + self.noise.power * found.value
            error = math.hypot(found.error, doubt * found.value)
            return replace(found, floor=floor, error=error, count=figure.count)

        return Measure(convert(time.run), time.iteration and convert(time.iteration), time.looped)
