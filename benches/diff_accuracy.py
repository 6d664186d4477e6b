"""Scores `gpuscope.diff` on every pair of the runs that tests/gpu/record_repeats.py recorded."""

import argparse
from collections import defaultdict
from itertools import combinations
from pathlib import Path

import polars as pl

import gpuscope

PLANTED = "smooth|erfinv"


def score(runs: list[tuple[bool, gpuscope.Trace]]) -> str:
    """`runs` are those of one job, each with whether its kernel was slowed."""
    alike, unlike = [], []
    for (was_slow, before), (is_slow, after) in combinations(runs, 2):
        (alike if was_slow == is_slow else unlike).append(gpuscope.diff(before, after))
    unchanged = sum(set(found["verdict"]) == {"unchanged"} for found in alike)
    planted = pl.col("name").str.contains(PLANTED) & (pl.col("verdict") == "worse")
    top = sum(found.head(1).filter(planted, metric="gpu_ns").height for found in unlike)
    rows = pl.concat(alike)
    kernels = rows.filter(kind="kernel", metric="gpu_ns", per="iteration")
    drift = kernels.select(pl.col("change_share").abs().max()).item()
    nearest = rows.select((pl.col("change").abs() / pl.col("noise")).max()).item()
    return (
        f"{unchanged} of {len(alike)} unchanged, {top} of {len(unlike)} on top; "
        f"kernels drift by up to {drift:.1%}, and the nearest row is at {nearest:.0%} of its noise"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    jobs = defaultdict(list)
    for path in sorted(parser.parse_args().folder.glob("repeat_*.bin")):
        job, kind, _ = path.stem.removeprefix("repeat_").rsplit("_", 2)
        jobs[job].append((kind == "slow", gpuscope.load(path)))
    for job, runs in jobs.items():
        print(f"{job}: {score(runs)}", flush=True)


if __name__ == "__main__":
    main()
