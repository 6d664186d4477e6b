"""Scores `kernel_energy()` against operators that were also run alone.

    python benches/energy_accuracy.py FOLDER                # what workloads/energy_mix.py recorded
    python benches/energy_accuracy.py ../shared/data/recorded/energy-*

The second kind is one trace with a range for each phase, and a `truth.json`. Each of its phases is
analysed alone, with the idle time before it.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import polars as pl

import gpuscope

PHASES = ("steady", "graph", "varied", "paced", "fixed")
# The sensor has settled this long after the work.
SETTLED_NS = 100_000_000
ESTIMATE = ("energy_j", "energy_low_j", "energy_high_j")


class Phase(NamedTuple):
    title: str
    trace: gpuscope.Trace
    truths: pl.DataFrame
    """For each `operator` and kernel `name`: the `solo_ns` and `above_idle_j` of its calls."""


def spans(trace: gpuscope.Trace) -> dict[str, tuple[int, int]]:
    ranges = trace.ranges.select("name", "start_ns", "end_ns").collect()
    return {name: (start_ns, end_ns) for name, start_ns, end_ns in ranges.iter_rows()}


def sensor(trace: gpuscope.Trace, name: str, start_ns: int, end_ns: int) -> pl.DataFrame:
    during = pl.col("time_ns").is_between(start_ns, end_ns)
    return trace.sensors.filter(during, sensor=name).sort("time_ns").collect()


def solo_truths(trace: gpuscope.Trace, calls: dict[str, int]) -> pl.DataFrame:
    """The figures of one call, from the raw power samples. The rests give the idle power."""
    parts, every = [], spans(trace)
    for operator, count in calls.items():
        start_ns, end_ns = every[f"solo:{operator}"]
        idle_w = sensor(trace, "power_sample_w", start_ns - SETTLED_NS, start_ns)["value"].median()
        samples = sensor(trace, "power_sample_w", start_ns - SETTLED_NS // 2, end_ns + SETTLED_NS)
        watts = (pl.col("value") + pl.col("value").shift()) / 2 - idle_w
        joules = samples.select((watts * pl.col("time_ns").diff()).sum() / 1e9).item()
        alone = trace.select(start_ns=start_ns, end_ns=end_ns)
        kernels, time_ns = alone.kernel_summary(), pl.col("total_ns")
        # An operator's copies are no kernels, and take their part of its energy by time.
        copies_ns = alone.copies.select((pl.col("end_ns") - pl.col("start_ns")).sum()).collect()
        parts.append(
            kernels.select(
                "name",
                operator=pl.lit(operator),
                solo_ns=time_ns / count,
                above_idle_j=joules / count * time_ns / (time_ns.sum() + copies_ns.item()),
            )
        )
    return pl.concat(parts)


def of_workload(folder: Path) -> Iterator[Phase]:
    """A phase that failed has left no JSON file, and is left out."""
    for solo in sorted(folder.glob("*-solo.json")):
        truths = solo_truths(gpuscope.load(solo.with_suffix(".bin")), json.loads(solo.read_text()))
        for phase in PHASES:
            if (path := solo.with_name(solo.name.replace("solo", phase))).exists():
                calls = json.loads(path.read_text())
                # The whole recording is fitted, as a user's is. Warm-up adds four calls of each.
                count = pl.col("operator").replace_strict(calls, default=0) + 4
                totals = truths.with_columns(pl.col("solo_ns", "above_idle_j") * count)
                yield Phase(path.stem, gpuscope.load(path.with_suffix(".bin")), totals)


def of_ranges(folder: Path) -> Iterator[Phase]:
    """An operator that was throttled when alone has no truth, and is left out."""
    trace, given = gpuscope.load(folder), json.loads((folder / "truth.json").read_text())
    ranges = trace.ranges.sort("start_ns").collect()

    def part(name: str) -> gpuscope.Trace:
        at = ranges["name"].to_list().index(name)
        return trace.select(start_ns=ranges["start_ns"][at - 1], end_ns=ranges["end_ns"][at])

    for phase in (phase for phase in PHASES if phase in ranges["name"]):
        counts, truths = part(phase).kernel_summary().select("name", "count"), []
        for operator, truth in given["operations"].items():
            solo = part(f"solo:{operator}").kernel_summary().select("name", "mean_ns")
            time_ns, count = pl.col("mean_ns"), pl.col("count")
            joules = truth["joules_per_call"] / time_ns.sum() - given["idle_w"] / 1e9
            rows = solo.join(counts, "name").select(
                "name",
                operator=pl.lit(operator),
                solo_ns=time_ns * count,
                above_idle_j=joules * time_ns * count,
            )
            truths += [rows] * (not truth["throttled_alone"])
        yield Phase(f"{folder.name}-{phase}", part(phase), pl.concat(truths))


def score(phase: Phase) -> pl.DataFrame:
    """A row for each operator. Those that share a kernel divide its estimate by their time."""
    kernels, idle_w = phase.trace.kernel_energy(), phase.trace.energy_summary()["idle_power_w"][0]
    mean_w = kernels["energy_j"].sum() / kernels["total_ns"].sum() * 1e9
    part = pl.col("solo_ns") / pl.col("solo_ns").sum().over("name")
    seconds = (part * pl.col("total_ns")).alias("seconds") / 1e9
    rows = phase.truths.join(kernels.drop("above_idle_j"), "name", "left")
    return (
        rows.with_columns(seconds, pl.col(ESTIMATE) * part)
        .group_by("operator", maintain_order=True)
        .agg(
            pl.sum(*ESTIMATE),
            true_j=pl.sum("above_idle_j") + idle_w * pl.sum("seconds"),
            by_time_j=mean_w * pl.sum("seconds"),
            seconds=pl.sum("seconds"),
            slowdown=pl.sum("seconds") * 1e9 / pl.sum("solo_ns"),
            basis=pl.col("basis").sort_by("solo_ns").last(),
        )
        .with_columns(
            error=pl.col("energy_j") / pl.col("true_j") - 1,
            margin=(pl.col("energy_high_j") - pl.col("energy_low_j")) / 2 / pl.col("energy_j"),
            covered=pl.col("true_j").is_between("energy_low_j", "energy_high_j"),
        )
    )


def against_counter(trace: gpuscope.Trace) -> float:
    """How far the kernels' and the idle energy together are from the board's counter."""
    counter = sensor(trace, "energy_j", *(trace.span_ns or (0, 0)))
    (start_ns, start_j), (end_ns, end_j) = counter["time_ns", "value"][[0, -1]].rows()
    during = trace.select(start_ns=start_ns, end_ns=end_ns)
    parts_j = during.kernel_energy()["energy_j"].sum() + during.energy_summary()["idle_j"].sum()
    return float(parts_j / (end_j - start_j) - 1)


def show(phase: Phase, verbose: bool) -> None:
    scores = score(phase)

    def wrong(column: str) -> float:
        return float((scores[column] - scores["true_j"]).abs().sum() / scores["true_j"].sum())

    clock = phase.trace.sensor_summary()["min_sm_clock_mhz"][0]
    print(
        f"{phase.title:<18} {wrong('energy_j'):>6.1%} {wrong('by_time_j'):>8.1%}"
        f" {scores['covered'].sum():>5} of {scores.height:<3} {scores['margin'].median():>7.1%}"
        f" {scores['energy_j'].sum() / scores['true_j'].sum() - 1:>+9.1%}"
        f" {against_counter(phase.trace):>+11.2%} {clock or '-':>10}"
    )
    for row in scores.iter_rows(named=True) if verbose else ():
        print(
            f"    {row['operator']:<15} {row['true_j'] / max(row['seconds'], 1e-9):>5.0f} W"
            f" {row['error']:>+7.1%} ±{row['margin']:<6.1%} {row['basis']!s:<9}"
            f" {row['slowdown']:.2f} times as long as alone{'' if row['covered'] else ', outside'}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("-v", "--verbose", action="store_true", help="list each operator")
    args = parser.parse_args()
    print(f"{'':<18}  wrong  by time truth inside interval  sum/truth sum/counter lowest MHz")
    for folder in args.folders:
        for phase in (of_ranges if (folder / "truth.json").exists() else of_workload)(folder):
            show(phase, args.verbose)


if __name__ == "__main__":
    main()
