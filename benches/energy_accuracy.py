"""Scores `kernel_energy()` against operations that were also run alone.

    python benches/energy_accuracy.py ../shared/data/recorded/energy-1 ...

A recording is a trace with ranges named after its phases, as `workloads/energy_mix.py` makes.
The truth comes from its `solo:` ranges, or from a `truth.json` in its folder. Each phase is
analysed alone, with the idle time before it.
"""

import argparse
import json
from dataclasses import dataclass
from pathlib import Path
from statistics import mean, median
from typing import Any

import polars as pl

import gpuscope


@dataclass(frozen=True)
class Score:
    """One operation in one phase. Errors and margins are parts of the truth."""

    operation: str
    error: float
    error_of_power: float
    """The error once the truth is scaled to the time that a call took in this phase."""
    error_by_time: float
    margin: float
    covered: bool
    resolved: bool


def phase(trace: gpuscope.Trace, name: str) -> gpuscope.Trace:
    """The range of this name, and the one before it."""
    ranges = trace.ranges.sort("start_ns").collect()
    index = ranges["name"].to_list().index(name)
    return trace.select(start_ns=ranges["start_ns"][index - 1], end_ns=ranges["end_ns"][index])


def score(trace: gpuscope.Trace, name: str, operations: dict[str, Any]) -> list[Score]:
    """An operation that was throttled when alone has no truth, and is left out."""
    part = phase(trace, name)
    names = part.kernels.select("name", "raw_name").unique().collect()
    energy = part.kernel_energy().join(names, on="name")
    start, end = (
        part.ranges.filter(pl.col("name") == name).select("start_ns", "end_ns").collect().row(0)
    )
    mean_w = trace.select(start_ns=start, end_ns=end).sensor_summary()["mean_power_w"][0]
    scores = []
    for operation, truth in operations.items():
        if truth["throttled_alone"]:
            continue
        rows = energy.filter(pl.col("raw_name").is_in(truth["kernels"]))
        true_j = truth["joules_per_call"] * rows["count"].min()
        joules, low, high, total_ns = (
            rows.select("energy_j", "energy_low_j", "energy_high_j", "total_ns").sum().row(0)
        )
        solo = phase(trace, f"solo:{operation}").kernel_summary().join(rows, on="name", how="semi")
        solo_ns = solo["mean_ns"].sum() * rows["count"].min()
        scores.append(
            Score(
                operation,
                error=joules / true_j - 1,
                error_of_power=joules / true_j * solo_ns / total_ns - 1,
                error_by_time=mean_w * total_ns / 1e9 / true_j - 1,
                margin=(high - low) / 2 / joules,
                covered=low <= true_j <= high,
                resolved=bool(rows["resolved"].all()),
            )
        )
    return scores


def solo_truths(trace: gpuscope.Trace) -> dict[str, Any]:
    """Each operation's kernels, and the joules that the board's counter gives one call of it."""
    solos = trace.ranges.filter(pl.col("name").str.starts_with("solo:")).collect()
    sensors = trace.sensors.sort("time_ns").collect()
    top_mhz = sensors.filter(sensor="sm_clock_mhz")["value"].max()
    truths = {}
    for name, start, end in solos.select("name", "start_ns", "end_ns").iter_rows():
        solo = trace.select(start_ns=start, end_ns=end)
        settled = pl.col("time_ns").is_between(start + 100_000_000, end)
        counter = sensors.filter(settled, sensor="energy_j").select("time_ns", "value")
        (first_ns, first_j), (last_ns, last_j) = counter.row(0), counter.row(-1)
        counts = solo.kernels.group_by("raw_name").len().collect()
        joules = (last_j - first_j) * (end - start) / (last_ns - first_ns)
        truths[name.removeprefix("solo:")] = {
            "kernels": counts["raw_name"].to_list(),
            "joules_per_call": joules / counts["len"].min(),
            "throttled_alone": solo.sensor_summary()["mean_sm_clock_mhz"][0] < 0.995 * top_mhz,
        }
    return truths


def score_recordings(paths: list[Path], name: str) -> list[Score]:
    scores = []
    for path in paths:
        trace, truth = gpuscope.load(path), path / "truth.json"
        if name in trace.ranges.collect()["name"]:
            given = truth.exists() and json.loads(truth.read_text())["operations"]
            scores += score(trace, name, given or solo_truths(trace))
    return scores


def show(title: str, scores: list[Score]) -> None:
    print(f"\n{title:<14}    error of power  by time  interval  covered  resolved")
    for s in scores:
        print(
            f"{s.operation:<14} {s.error:>+8.1%} {s.error_of_power:>+8.1%}"
            f" {s.error_by_time:>+8.1%} {s.margin:>9.1%}"
            f"  {s.covered!s:<8} {s.resolved}"
        )
    print(
        f"{'mean':<14} {mean(abs(s.error) for s in scores):>8.1%}"
        f" {mean(abs(s.error_of_power) for s in scores):>8.1%}"
        f" {mean(abs(s.error_by_time) for s in scores):>8.1%}"
        f" {median(s.margin for s in scores):>9.1%}"
        f"  {sum(s.covered for s in scores)} of {len(scores)}   (the interval is a median)"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recordings", nargs="+", type=Path)
    paths = parser.parse_args().recordings
    for name in ("varied", "fixed", "paced"):
        if scores := score_recordings(paths, name):
            show(name, scores)


if __name__ == "__main__":
    main()
