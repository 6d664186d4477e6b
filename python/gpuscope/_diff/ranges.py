"""The time, energy and memory of each range name."""

import math
from dataclasses import replace
from statistics import median
from typing import Any

import polars as pl

from gpuscope._cache import cached
from gpuscope._diff.figures import Figure, Key, Measure, Noise
from gpuscope._diff.memory import level
from gpuscope._diff.run import Run
from gpuscope._trace import Trace

_SUMMED = ("count", "kernel_count", "gpu_ns", "energy_j", "energy_low_j", "energy_high_j")
_STEM = pl.col("name").str.replace_all(r"\d+", "N")

Row = dict[str, Any]


def numbered(before: Run, after: Run) -> pl.Series:
    """The stems of names such as `step 17`, whose number counts runs of one range."""
    sides = [
        run.ranges.select(
            "name", stem=_STEM, once=pl.col("count") <= len(run.trace.ranks), side=side
        )
        for side, run in enumerate((before, after))
    ]
    both = pl.concat(sides).filter(pl.col("name") != pl.col("stem"))
    unmatched = pl.col("name").is_unique().any() | bool(before.iterations)
    stems = both.group_by("stem").agg(
        pl.all("once"), unmatched=unmatched, names=pl.n_unique("name")
    )
    return stems.filter("once", "unmatched", pl.col("names") > 1)["stem"]


def _name(stems: pl.Series) -> pl.Expr:
    return pl.when(_STEM.is_in(stems.implode())).then(_STEM).otherwise("name").alias("name")


def _merged(frame: pl.DataFrame, stems: pl.Series) -> dict[str, Row]:
    count, total = pl.col("count"), pl.col("total_ns").cast(pl.Float64)
    squares = pl.col("stddev_ns").fill_null(0) ** 2 * (count - 1) + total**2 / count
    sums = (name for name in _SUMMED if name in frame.columns)
    merged = frame.group_by(_name(stems), maintain_order=True).agg(
        *(pl.when(pl.col(each).count() > 0).then(pl.sum(each)).alias(each) for each in sums),
        pl.col("^peak_bytes$").max(),
        total.sum(),
        squares=squares.sum(),
    )
    return {row["name"]: row for row in merged.iter_rows(named=True)}


@cached
def _times(trace: Trace) -> pl.DataFrame:
    return trace._frame(trace._handle.range_summary())


def _host_time(row: Row, floor: float) -> Figure:
    """Of one run of a range."""
    mean, samples = row["total_ns"] / row["count"], row["count"]
    variance = max(row["squares"] - samples * mean**2, 0) / max(samples - 1, 1)
    error = (Noise.standard_errors * math.sqrt(variance) + floor * mean) / math.sqrt(samples)
    return Figure(mean, floor * mean + Noise.call_ns, error, 1)


def _gpu_time(run: Run, row: Row, doubt: float = 0) -> Figure:
    gpu_ns, launches = row["gpu_ns"], max(row["kernel_count"] or 0, row["count"])
    error = run.noise.of_few(gpu_ns, launches) + doubt * gpu_ns
    return Figure(gpu_ns, run.noise.of_gpu(gpu_ns, launches), error).times(1 / run.gpus)


def _steady_gpu_times(run: Run, end_ns: int, stems: pl.Series) -> dict[str, Figure]:
    """Work runs after the range that launched it, so only a span from the start holds both."""
    pairs = [(one.head, one.iteration) for one in run.work.values() if one.looped]
    known = [(head, each) for head, each in pairs if head and each and each.value]
    if not known:
        return {}
    iterations = median((head.count or 0) / (each.count or 1) for head, each in known)
    steady_ns = iterations * sum(each.value for _, each in known)
    # Warm-up is in the span, and may not be alike in the two runs.
    doubt = abs(sum(head.value for head, _ in known) / steady_ns - 1)
    rows = _merged(_times(run.trace.select(end_ns=end_ns)), stems)
    return {
        name: _gpu_time(run, row, doubt).times(1 / iterations)
        for name, row in rows.items()
        if row["gpu_ns"]
    }


def ranges(run: Run, stems: pl.Series) -> dict[Key, Measure]:
    found: dict[Key, Measure] = {}
    ranks = run.gpu_time["rank"].n_unique() or len(run.trace.ranks)
    steady: dict[str, Row] = {}
    steady_gpu: dict[str, Figure] = {}
    if run.loop and run.ranges.height:
        span = run.loop.steady.select(pl.min("start_ns"), pl.max("end_ns")).row(0, named=True)
        # A range's first run may take seconds on the host.
        steady = _merged(_times(run.trace.select(**span)), stems)
        steady_gpu = _steady_gpu_times(run, span["end_ns"], stems)
    for name, row in _merged(run.ranges, stems).items():
        whole = _host_time(row, run.noise.start_up).times(row["count"] / ranks)
        host = run.spread(whole, looped=name in steady or run.recurs(whole))
        if name in steady and host.iteration:
            each = _host_time(steady[name], run.noise.host).times(host.iteration.count or 0)
            host = replace(host, iteration=each)
        found["range", name, "host_ns"] = host
        if row["gpu_ns"]:
            time = run.spread(_gpu_time(run, row), looped=host.looped)
            time = replace(time, iteration=steady_gpu.get(name, time.iteration))
            found["range", name, "gpu_ns"] = time
            if (joules := row["energy_j"]) is not None:
                found["range", name, "energy_j"] = run.as_energy(time, joules / row["gpu_ns"], row)
        if row["peak_bytes"] is not None:
            found["range", name, "peak_bytes"] = level(row["peak_bytes"])
    return found


@cached
def _kinds(trace: Trace) -> pl.DataFrame:
    kinds = trace.ranges.select("name", pl.col("kind").fill_null("annotation")).unique()
    return kinds.collect(engine="streaming")


def unrecorded(run: Run, other: Run, stems: pl.Series) -> set[str]:
    """The names in `run` that `other` could not have had, as it recorded none of their kind."""
    own = _kinds(run.trace)
    if run.sources == other.sources:
        own = own.join(_kinds(other.trace), on="kind", how="anti")
    return set(own.select(_name(stems)).to_series())
