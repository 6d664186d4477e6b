"""Each rule on operators, against really making its fix.

python benches/workloads/advice.py FOLDER   # on a GPU
python benches/advice_accuracy.py FOLDER
"""

import argparse
import json
import sys
from pathlib import Path

import gpuscope
from gpuscope._findings.operators import RULES

TOLERANCE = 0.25
# For each faulty job, its rule and its mended job.
FAULTS = {
    "gpt-unaligned": ("unaligned-matmul", "gpt"),
    "encoder-unaligned": ("unaligned-matmul", "encoder"),
    "decoder-attention": ("unfused-attention", "decoder"),
    "encoder-attention": ("unfused-attention", "encoder"),
    "encoder-gelu": ("unfused-elementwise", "encoder-gelu-compiled"),
    "decoder-norm": ("unfused-elementwise", "decoder-norm-compiled"),
    "wide-foreach": ("unfused-optimizer", "wide"),
    "wide-loop": ("unfused-optimizer", "wide"),
    "encoder-fp32": ("fp32-matmul", "encoder-tf32"),
    "resnet-nchw": ("layout-conversions", "resnet"),
    "vgg-nchw": ("layout-conversions", "vgg"),
}


def savings_ms(path: Path) -> dict[str, float]:
    """What each rule that fires expects to take off a step."""
    saved: dict[str, float] = {}
    for row in gpuscope.load(path).findings().iter_rows(named=True):
        if row["rule"] in RULES:
            step_ms = (row["step_ns"] - row["fixed_step_ns"]) / 1e6
            saved[row["rule"]] = saved.get(row["rule"], 0) + step_ms
    return saved


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    seconds = json.loads((folder / "steps.json").read_text())
    found = {job: savings_ms(folder / f"{job}.bin") for job in seconds}
    print("| Rule | Job | Step, ms | Estimated saving | Real saving | Error |")
    print("|---|---|--:|--:|--:|--:|")
    misses = []
    for job, (rule, mended) in FAULTS.items():
        if {job, mended} <= seconds.keys():
            real_ms, estimate_ms = 1e3 * (seconds[job] - seconds[mended]), found[job].pop(rule, 0)
            error = estimate_ms / real_ms - 1
            figures = f"{1e3 * seconds[job]:.1f} | {estimate_ms:.2f} | {real_ms:.2f} | {error:+.0%}"
            print(f"| `{rule}` | {job} | {figures} |")
            misses += [f"{rule} is off on {job}"] * (abs(error) > TOLERANCE)
    misses += [f"{rule} fires on {job}" for job, rules in found.items() for rule in rules]
    if misses:
        sys.exit("\n".join(misses))


if __name__ == "__main__":
    main()
