"""A simulated GPU whose kernels have known powers, and sensors that behave as an H200's do."""

from dataclasses import dataclass, field

import numpy as np
import polars as pl

import gpuscope

EPOCH_NS = 1_700_000_000 * 10**9
GAP_S = 1.5e-6
IDLE_W = 120.0


@dataclass
class Work:
    """Runs of kernels: times in seconds, and each run's power above idle."""

    start: np.ndarray
    end: np.ndarray
    name: np.ndarray
    watts: np.ndarray

    def __add__(self, other):
        return Work(
            *map(np.concatenate, zip(vars(self).values(), vars(other).values(), strict=True))
        )

    def joules_until(self, times):
        """The board's energy from time 0, idle power included."""
        edges = np.concatenate([self.start, self.end])
        order = np.argsort(edges, kind="stable")
        level = np.cumsum(np.concatenate([self.watts, -self.watts])[order])
        joules = np.concatenate([[0], np.cumsum(level[:-1] * np.diff(edges[order]))])
        return np.interp(times, edges[order], joules) + IDLE_W * times

    def truth(self):
        """Each name's energy. Kernels that overlap share the idle power."""
        edges = np.concatenate([self.start, self.end])
        order = np.argsort(edges, kind="stable")
        running = np.cumsum(np.repeat([1, -1], len(self.start))[order])[:-1]
        tally = np.concatenate([[0], np.cumsum(np.diff(edges[order]) / np.maximum(running, 1))])
        share = np.interp(self.end, edges[order], tally) - np.interp(
            self.start, edges[order], tally
        )
        joules = np.bincount(self.name, IDLE_W * share + self.watts * (self.end - self.start))
        return {f"k{name}": value for name, value in enumerate(joules) if value}

    def frame(self, **columns):
        names = pl.Series([f"k{name}" for name in range(self.name.max() + 1)]).gather(self.name)
        times = {"start_ns": nanoseconds(self.start), "end_ns": nanoseconds(self.end)}
        return pl.DataFrame({**times, "name": names}).with_columns(**columns)


def nanoseconds(seconds):
    return EPOCH_NS + np.round(np.asarray(seconds) * 1e9).astype(np.int64)


@dataclass
class Job:
    """Makes work from a set of kernels with random powers and durations."""

    seed: int
    names: int = 6
    rng: np.random.Generator = field(init=False)

    def __post_init__(self):
        self.rng = np.random.default_rng(self.seed)
        self.watts = self.rng.uniform(0, 620, self.names)
        self.seconds = np.exp(self.rng.uniform(np.log(40e-6), np.log(250e-6), self.names))

    def run(self, order, pauses=0.0, start=1.0):
        """The kernels one after another. A run that takes longer draws less power."""
        stretch = 1 + 0.01 * self.rng.standard_normal(len(order))
        seconds = self.seconds[order] * stretch
        end = start + np.cumsum(seconds + GAP_S + pauses)
        return Work(end - seconds, end, order, self.watts[order] / stretch)

    def varied(self, seconds=16.0, start=1.0):
        """Bursts, each with its own mix."""
        bursts, pauses, elapsed = [], [], 0.0
        while elapsed < seconds:
            odds = (self.rng.gamma(0.6, size=self.names) + 1e-6) / self.seconds
            odds /= odds.sum()
            count = int(self.rng.uniform(0.03, 0.3) / (odds @ self.seconds))
            bursts.append(self.rng.choice(self.names, count, p=odds))
            pauses.append(np.zeros(count))
            pauses[-1][0] = self.rng.uniform(0.01, 0.15) * (self.rng.random() < 0.2)
            elapsed += self.seconds[bursts[-1]].sum() + pauses[-1][0]
        return self.run(np.concatenate(bursts), np.concatenate(pauses), start)

    def loop(self, seconds):
        return np.tile(np.arange(self.names), int(seconds / self.seconds.sum()))

    def fixed(self, seconds=6.0, start=1.0):
        return self.run(self.loop(seconds), start=start)

    def paced(self, seconds=10.0, start=1.0):
        """The fixed loop as `record --separate-energy` launches it."""
        order = self.loop(seconds / 2.3)
        slowdown = 1.2 * (4 / 1.2) ** self.rng.random(len(order) // 700 + 1).repeat(700)
        waits = self.rng.exponential(self.seconds.mean() * slowdown[: len(order)] / 0.4)
        launched = np.cumsum(waits * (self.rng.random(len(order)) < 0.4) + 8e-6)
        busy = np.concatenate([[0], np.cumsum(self.seconds[order])[:-1]])
        return self.run(order, np.diff(np.maximum.accumulate(launched - busy), prepend=0), start)

    def samples(self, work, lag=0.013, delay=0.003):
        """Readings every 20 ms of a converter that looks for a sixth of each cycle."""
        end = work.end.max() + 1
        ticks = np.arange(0, end, 1 / self.rng.uniform(1190, 1260))
        cycle = ticks[1]
        ticks = ticks + 0.5e-3 * np.sin(ticks / 5 + self.rng.uniform(0, 6))

        def mean(width):
            return (work.joules_until(ticks) - work.joules_until(ticks - width)) / width

        looks = 0.85 * mean(cycle / 6) + 0.15 * mean(cycle)
        looks = IDLE_W + (looks - IDLE_W) * (1 + 0.01 * np.sin(ticks / 2))
        memory = np.exp(-np.arange(int(12 * lag / cycle)) * cycle / lag)
        lagged = IDLE_W + np.convolve(looks - IDLE_W, memory / memory.sum())[: len(ticks)]
        times = np.arange(0.02, end - 0.02, 0.02)
        times += self.rng.uniform(0, 0.008, len(times)) * (self.rng.random(len(times)) < 0.2)
        read = times - delay + 0.0005 * self.rng.standard_normal(len(times))
        watts = lagged[np.searchsorted(ticks, read) - 1]
        noise = self.rng.standard_normal(len(times)) * (0.3 + 0.015 * (watts - IDLE_W))
        return readings("power_sample_w", times, watts + noise)

    def averages(self, work, sensor, window, interval=0.1):
        """Readings of the mean over a window, seen up to 20 ms late."""
        times = np.arange(interval, work.end.max() + 1 + window, interval)
        watts = (work.joules_until(times) - work.joules_until(times - window)) / window
        watts *= 1 + 0.004 * self.rng.standard_normal(len(times))
        return readings(sensor, times + self.rng.uniform(0, 0.02, len(times)), watts)

    def counter(self, work):
        times = np.arange(0, work.end.max() + 1, 0.1)
        late = self.rng.uniform(0, 0.005, len(times))
        return readings("energy_j", times + late, 5e6 + work.joules_until(times))

    def trace(self, work):
        sensors = pl.concat([self.samples(work), self.counter(work)])
        return gpuscope.from_frames(kernels=work.frame(), sensors=sensors)


def readings(sensor, times, values):
    values = np.asarray(values, dtype=float)
    return pl.DataFrame({"time_ns": nanoseconds(times), "sensor": sensor, "value": values})


def against_truth(trace, truth):
    """`kernel_energy()`, with each estimate's `error` and whether its interval `covers`."""
    true_j = pl.col("name").replace_strict(truth)
    return trace.kernel_energy().with_columns(
        true_j=true_j,
        error=(pl.col("energy_j") / true_j - 1).abs(),
        covers=true_j.is_between("energy_low_j", "energy_high_j"),
        margin=(pl.col("energy_high_j") - pl.col("energy_low_j")) / 2 / pl.col("energy_j"),
    )
