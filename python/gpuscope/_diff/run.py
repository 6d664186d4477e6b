"""One side of a comparison, and the time of its kernels and copies."""

import json
import math
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import polars as pl

from gpuscope._cache import cached
from gpuscope._diff.figures import Figure, Key, Measure, Noise
from gpuscope._diff.loops import Loop
from gpuscope._trace import Trace
from gpuscope.errors import MissingDataError

_FEWEST_FOR_A_LOOP = 3
# Their speed depends on where the host's pages lie, and on what else uses its memory.
_HOST_COPIES = [("copy", kind, "gpu_ns") for kind in ("h2d", "d2h", "h2h")]
_WAITS = ("wall_ns", "idle_ns", "host_ns")
_DURATION = "gpu__time_duration.sum"


@cached
def _batches(trace: Trace, edges_json: str) -> pl.DataFrame:
    """The edges come as text, which the cache can take for a key."""
    edges_ns = {(rank, device): edges for rank, device, edges in json.loads(edges_json)}
    frame = trace._frame(trace._handle.batches(edges_ns))
    sums = pl.sum("count"), pl.col("total_ns").cast(pl.Float64).sum()
    return frame.group_by("is_kernel", "name", "batch").agg(sums).sort("is_kernel", "name", "batch")


class Run:
    """Its figures are those of the average GPU."""

    def __init__(
        self, trace: Trace, gpu_time: pl.DataFrame, loop: Loop | None, noise: Noise
    ) -> None:
        self.trace, self.gpu_time, self.loop, self.noise = trace, gpu_time, loop, noise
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
        return self.loop.gpus if self.loop else max(self.gpu_time.height, 1)

    @cached_property
    def ranges(self) -> pl.DataFrame:
        return self.trace.range_summary()

    @cached_property
    def energy(self) -> pl.DataFrame:
        # Asking a trace that has no sensors would add a warning about them.
        if self.trace.sensors.head(1).collect().height:
            with suppress(MissingDataError):
                return self.trace.energy_summary().drop_nulls("total_j")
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

    def _work(self) -> dict[Key, Measure]:
        edges_json = json.dumps(self.loop.edges_ns() if self.loop else [])
        found: dict[Key, dict[int, tuple[int, float]]] = {}
        for is_kernel, name, batch, count, total_ns in _batches(self.trace, edges_json).rows():
            key = ("kernel" if is_kernel else "copy", name, "gpu_ns")
            found.setdefault(key, {})[batch] = (count, total_ns)
        sizes = self.loop.sizes() if self.loop else []
        measures = {key: self._measure(batches, sizes) for key, batches in found.items()}
        for key in measures.keys() & _HOST_COPIES:
            measures[key] = self._as_unsteady_as_the_host(measures[key])
        return measures

    def _as_unsteady_as_the_host(self, one: Measure) -> Measure:
        def widened(figure: Figure) -> Figure:
            return replace(figure, floor=figure.floor + self.noise.host * figure.value)

        return replace(
            one, run=widened(one.run), iteration=one.iteration and widened(one.iteration)
        )

    def _measure(self, batches: dict[int, tuple[int, float]], sizes: list[int]) -> Measure:
        whole = self._figure(list(batches.values())).times(1 / self.gpus)
        if not sizes:
            return Measure(whole)
        # The batches before and after the steady ones hold the rest of the run.
        steady = [batches.get(number, (0, 0.0)) for number in range(1, len(sizes) + 1)]
        parts = [(size, total_ns) for size, (_, total_ns) in zip(sizes, steady, strict=True)]
        each = replace(self._figure(steady), batches=parts).without_stalls().times(1 / sum(sizes))
        head = [batch for number, batch in batches.items() if number <= len(sizes)]
        head_figure = self._figure(head or [(0, 0.0)]).times(1 / self.gpus)
        return Measure(replace(whole, batches=()), each, bool(each.count), head_figure)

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

    @cached_property
    def profiled(self) -> dict[Key, Measure]:
        """The mean launch of each kernel, which is all that a file of counters tells of time."""
        if self.work:
            launches = self.trace.kernel_summary().select("name", "count", "mean_ns")
        else:
            durations = self.trace.counters.filter(metric=_DURATION).drop_nulls("value")
            launches = durations.group_by("name").agg(pl.len(), pl.mean("value")).collect()
        return {
            ("kernel", name, "gpu_ns"): Measure(
                replace(self._figure([(count, count * mean_ns)]).times(1 / count), count=count)
            )
            for name, count, mean_ns in launches.sort("name").rows()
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
