"""Reads measured clock sweeps, and drives the clock search and the curve model with them."""

import csv
import json
import random
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from gpuscope.tuning import Curve, Run, search

NOISE = 0.01
LIMIT = 0.05

Sweep = dict[int, tuple[float, float]]
"""Seconds and joules at each clock or power limit."""


def titan_x(path: Path) -> list[list[Run]]:
    """Each program's runs, at all SM and memory clocks."""
    programs: list[list[Run]] = []
    for row in csv.reader(path.read_text().splitlines()):
        if len(row) == 1:
            programs.append([])
        elif row:
            memory, sm, seconds, watts, _ = map(float, row)
            programs[-1].append(Run(sm, seconds, seconds * watts, memory))
    return programs


def clock_sweeps(folder: Path) -> dict[str, list[Sweep]]:
    found: dict[str, list[Sweep]] = {}
    for kind in ("real", "micro"):
        found[f"Titan X, {kind}"] = [
            {int(r.sm_clock_mhz): (r.seconds, r.joules) for r in runs if r.memory_clock_mhz == mhz}
            for runs in titan_x(folder / f"gpuptx_titanx_{kind}.csv")
            for mhz in sorted({run.memory_clock_mhz or 0 for run in runs})
        ]
    cache = json.loads((folder / "kerneltuner_a100_fp32.json").read_text())["cache"].values()
    found["A100"] = [{r["nvml_gr_clock"]: (r["time"], r["time"] * r["nvml_power"]) for r in cache}]
    return found


def power_limit_sweeps(folder: Path) -> dict[str, list[Sweep]]:
    found = {}
    for card in ("a40", "v100"):
        jobs: dict[tuple[str, ...], Sweep] = defaultdict(dict)
        for row in csv.DictReader(
            (folder / f"zeus_powerlimit_{card}.csv").read_text().splitlines()
        ):
            job = tuple(row[key] for key in ("dataset", "network", "batch_size", "optimizer"))
            seconds = float(row["time_per_epoch"])
            jobs[job][int(row["power_limit"])] = (seconds, seconds * float(row["average_power"]))
        found[f"{card.upper()}, power limits"] = list(jobs.values())
    return found


def flat_and_bumpy(seed: int) -> Sweep:
    """120 clocks whose time and energy hardly change, with bumps of 0.5% and 1%."""
    rng = random.Random(seed)
    return {
        clock: (
            (1 + 0.06 * (1 - clock / 1995) ** 2) * rng.gauss(1, 0.005),
            (1 + 0.08 * (clock / 1995 - 0.6) ** 2) * rng.gauss(1, 0.01),
        )
        for clock in range(210, 2010, 15)
    }


@dataclass(frozen=True)
class Outcome:
    probes: int
    excess: float
    """Energy above the best that keeps to the limit. A pick that saves more counts as 0."""
    slowdown: float
    measured_over: bool


def drive(sweep: Sweep, strategy: str, seed: int) -> Outcome:
    rng, top = random.Random(seed), max(sweep)
    taken = []

    def measure(clock: int) -> tuple[float, float]:
        seconds, joules = (value * rng.gauss(1, NOISE) for value in sweep[clock])
        taken.append((clock, seconds))
        return seconds, joules

    chosen = search(sweep, measure, max_slowdown=LIMIT, strategy=strategy)
    best_j = min(j for s, j in sweep.values() if s <= (1 + LIMIT) * sweep[top][0])
    return Outcome(
        probes=len(taken),
        excess=max(sweep[chosen][1] / best_j - 1, 0),
        slowdown=sweep[chosen][0] / sweep[top][0] - 1,
        measured_over=any(c == chosen and s > (1 + LIMIT) * taken[0][1] for c, s in taken),
    )


def prediction_errors(runs: list[Run], known: list[Run]) -> tuple[float, float]:
    """The mean errors of time and of energy at the runs that the fit did not see."""
    curve, unseen = Curve.fit(known), [run for run in runs if run not in known]
    pairs = [(curve.predict(run.sm_clock_mhz, run.memory_clock_mhz), run) for run in unseen]
    return (
        fmean(abs(seconds / run.seconds - 1) for (seconds, _), run in pairs),
        fmean(abs(joules / run.joules - 1) for (_, joules), run in pairs),
    )


def sweep_errors(sweep: Sweep, points: int) -> tuple[float, float]:
    runs = [Run(clock, *sweep[clock]) for clock in sorted(sweep)]
    ends = [runs[-1], runs[0]]
    return prediction_errors(runs, ends if points == 2 else [*ends, runs[2 * len(runs) // 3]])
