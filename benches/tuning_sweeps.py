"""Drives the clock search and the curve model with measured sweeps.

python benches/tuning_sweeps.py ../shared/data/public/power/sweeps
"""

import argparse
import sys
from pathlib import Path
from statistics import fmean

sys.path.append(str(Path(__file__).parents[1] / "tests/tuning"))
from sweeps import (
    LIMIT,
    clock_sweeps,
    drive,
    flat_and_bumpy,
    power_limit_sweeps,
    prediction_errors,
    sweep_errors,
    titan_x,
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweeps", type=Path)
    folder = parser.parse_args().sweeps
    clocks = clock_sweeps(folder)
    sets = clocks | power_limit_sweeps(folder)
    sets["flat and bumpy"] = [flat_and_bumpy(seed) for seed in range(20)]
    print(f"{'':20} {'strategy':10} probes  excess  over 5%  over 7%  measured over")
    for name, sweeps in sets.items():
        for strategy in ("local", "odpp", "bisection"):
            repeated = sweeps * max(1, 200 // len(sweeps))
            found = [drive(sweep, strategy, seed) for seed, sweep in enumerate(repeated)]
            print(
                f"{name:20} {strategy:10} {max(o.probes for o in found):6}"
                f" {fmean(o.excess for o in found):7.2%}"
                f" {fmean(o.slowdown > LIMIT for o in found):8.1%}"
                f" {fmean(o.slowdown > LIMIT + 0.02 for o in found):8.1%}"
                f" {sum(o.measured_over for o in found):14}"
            )

    def show(name: str, points: int, errors: list[tuple[float, float]]) -> None:
        time, energy = map(fmean, zip(*errors, strict=True))
        print(f"{name:32} {points:6} {time:6.1%} {energy:7.1%}")

    print(f"\n{'mean error of a prediction':32} points   time  energy")
    for name, sweeps in clocks.items():
        for points in (2, 3):
            show(name, points, [sweep_errors(sweep, points) for sweep in sweeps])
    errors = []
    for runs in titan_x(folder / "gpuptx_titanx_real.csv"):
        runs.sort(key=lambda run: (run.memory_clock_mhz, run.sm_clock_mhz))
        half = len(runs) // 2
        errors.append(prediction_errors(runs, [runs[-1], runs[half], runs[half - 1]]))
    show("Titan X, real, both clocks", 3, errors)


if __name__ == "__main__":
    main()
