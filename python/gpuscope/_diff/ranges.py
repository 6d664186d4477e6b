"""The time, energy and memory of each range name."""

import math
from dataclasses import replace
from typing import Any

import polars as pl

from gpuscope._common.expressions import known_total
from gpuscope._diff.estimates import Estimate, Key, Measure, Noise
from gpuscope._diff.memory import memory_measure
from gpuscope._diff.run import Run
from gpuscope._trace import Trace

_SUMMED = ("count", "gpu_ns", "energy_j", "energy_low_j", "energy_high_j")
_STEM = pl.col("name").str.replace_all(r"\d+", "N")
# Names that differ only in their numbers count something if they are this many times their runs.
_MANY_NAMES = 50
# A range's launches differ by their kernels, so only this many runs of it show its variance.
_FEWEST_RUNS = 16

Row = dict[str, Any]


def numbered(before: Run, after: Run) -> pl.Series:
    """The stems of names such as `step 17`, whose number counts runs of one range."""
    sides = [
        run.ranges.select("name", stem=_STEM, runs=pl.col("count") / len(run.trace.ranks))
        for run in (before, after)
    ]
    both = pl.concat(sides).filter(pl.col("name") != pl.col("stem"))
    unmatched = pl.col("name").is_unique().any() | bool(before.iterations)
    stems = both.group_by("stem").agg(
        pl.max("runs"), unmatched=unmatched, names=pl.n_unique("name")
    )
    runs, names = pl.col("runs"), pl.col("names")
    once = (runs <= 1) & (names > 1) & pl.col("unmatched")
    return stems.filter(once | (names >= _MANY_NAMES * runs.clip(1)))["stem"]


def _name(stems: pl.Series) -> pl.Expr:
    return pl.when(_STEM.is_in(stems.implode())).then(_STEM).otherwise("name").alias("name")


def _merged(frame: pl.DataFrame, stems: pl.Series) -> dict[str, Row]:
    count, total = pl.col("count"), pl.col("total_ns").cast(pl.Float64)
    squares = pl.col("stddev_ns").fill_null(0) ** 2 * (count - 1) + total**2 / count
    sums = (name for name in _SUMMED if name in frame.columns)
    merged = frame.group_by(_name(stems), maintain_order=True).agg(
        *(known_total(pl.col(each)) for each in sums),
        pl.col("^peak_bytes$").max(),
        total.sum(),
        squares=squares.sum(),
    )
    return {row["name"]: row for row in merged.iter_rows(named=True)}


def _host_time(row: Row, floor: float) -> Estimate:
    """Of one run of a range."""
    mean, samples = row["total_ns"] / row["count"], row["count"]
    variance = max(row["squares"] - samples * mean**2, 0) / max(samples - 1, 1)
    error = (Noise.standard_errors * math.sqrt(variance) + floor * mean) / math.sqrt(samples)
    return Estimate(mean, floor * mean + Noise.call_ns, error, 1)


def _gpu_time(run: Run, launched: Measure, host: Measure) -> Measure:
    whole = replace(launched.run, count=None)
    if launched.iteration:
        return Measure(whole, replace(launched.iteration, count=None), launched.looped)
    if (host.run.count or 0) < _FEWEST_RUNS:
        whole = replace(whole, sizes=(), parts=())
    return run.with_iteration(whole, looped=host.looped)


def ranges(run: Run, stems: pl.Series) -> dict[Key, Measure]:
    found: dict[Key, Measure] = {}
    ranks = run.gpu_time["rank"].n_unique() or len(run.trace.ranks)
    launched = run.launched(_name(stems)) if run.ranges["gpu_ns"].sum() else {}
    steady: dict[str, Row] = {}
    if run.loop and run.ranges.height:
        span = run.loop.steady.select(pl.min("start_ns"), pl.max("end_ns")).row(0, named=True)
        # A range's first run may take seconds on the host.
        steady = _merged(run.trace.select(**span)._handle.frame("range_times"), stems)
    for name, row in _merged(run.ranges, stems).items():
        whole = _host_time(row, run.noise.start_up).times(row["count"] / ranks)
        host = run.with_iteration(whole, looped=name in steady or run.in_most_iterations(whole))
        if name in steady and host.iteration:
            each = _host_time(steady[name], run.noise.host).times(host.iteration.count or 0)
            host = replace(host, iteration=each)
        found["range", name, "host_ns"] = host
        if row["gpu_ns"] and (key := ("range", name, "gpu_ns")) in launched:
            time = found[key] = _gpu_time(run, launched[key], host)
            if (joules := row["energy_j"]) is not None:
                found["range", name, "energy_j"] = run.as_energy(time, joules / row["gpu_ns"], row)
        if row["peak_bytes"] is not None:
            found["range", name, "peak_bytes"] = memory_measure(row["peak_bytes"])
    return found


def _kinds(trace: Trace) -> pl.DataFrame:
    kinds = trace.ranges.select("name", pl.col("kind").fill_null("annotation")).unique()
    return kinds.collect(engine="streaming")


def unrecorded(run: Run, other: Run, stems: pl.Series) -> set[str]:
    """The names in `run` whose absence from `other` says nothing.

    It may have recorded none of their kind, and a Python frame's name changes with its line.
    """
    own = _kinds(run.trace)
    if run.sources == other.sources:
        own = own.join(_kinds(other.trace).filter(pl.col("kind") != "python"), "kind", "anti")
    return set(own.select(_name(stems)).to_series())
