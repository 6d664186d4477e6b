"""Scores `kernel_energy()` against operations that were also run alone.

    python benches/energy_accuracy.py ../shared/data/recorded/energy-1 ...

A recording is a trace with ranges named after its phases, and `truth.json` with each operation's
kernels and joules per call. Each phase is analysed alone, with the idle time before it.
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
        scores.append(
            Score(
                operation,
                error=joules / true_j - 1,
                error_by_time=mean_w * total_ns / 1e9 / true_j - 1,
                margin=(high - low) / 2 / joules,
                covered=low <= true_j <= high,
                resolved=bool(rows["resolved"].all()),
            )
        )
    return scores


def score_folder(folder: Path, name: str) -> list[Score]:
    operations = json.loads((folder / "truth.json").read_text())["operations"]
    return score(gpuscope.load(folder), name, operations)


def show(title: str, scores: list[Score]) -> None:
    print(f"\n{title:<14} {'error':>8} {'by time':>8} {'interval':>9}  covered  resolved")
    for s in scores:
        print(
            f"{s.operation:<14} {s.error:>+8.1%} {s.error_by_time:>+8.1%} {s.margin:>9.1%}"
            f"  {s.covered!s:<8} {s.resolved}"
        )
    print(
        f"{'mean':<14} {mean(abs(s.error) for s in scores):>8.1%}"
        f" {mean(abs(s.error_by_time) for s in scores):>8.1%}"
        f" {median(s.margin for s in scores):>9.1%}"
        f"  {sum(s.covered for s in scores)} of {len(scores)}   (the interval is a median)"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recordings", nargs="+", type=Path)
    folders = parser.parse_args().recordings
    for name in ("varied", "fixed"):
        show(name, [found for folder in folders for found in score_folder(folder, name)])


if __name__ == "__main__":
    main()
