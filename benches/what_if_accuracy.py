"""`what_if`, against really making each change.

python benches/workloads/what_if.py FOLDER   # on a GPU
python benches/workloads/advice.py OTHER
python benches/what_if_accuracy.py FOLDER [OTHER]
"""

import json
import statistics
import sys
from pathlib import Path

from advice_accuracy import FAULTS

import gpuscope

MEDIAN_ERROR, WORST_ERROR = 0.05, 0.1
# A faulty job, the rules whose fixes are made, and the job that has them.
CHANGES = [
    ("small", "launch-bound", "small-graph"),
    ("resnet", "launch-bound", "resnet-graph"),
    ("small-loop", "unfused-optimizer", "small"),
    ("medium-foreach", "unfused-optimizer", "medium"),
    ("medium-syncs", "needless-syncs", "medium"),
    ("medium-loader", "waiting-on-host", "medium-workers"),
    ("ranks-late", "late-rank", "ranks"),
    ("small-loop", "unfused-optimizer launch-bound", "small-graph"),
    ("medium-all", "waiting-on-host needless-syncs unfused-optimizer", "medium-workers"),
    *((job, *fault) for job, fault in FAULTS.items()),
]


def main() -> None:
    if not sys.argv[1:]:
        sys.exit(__doc__)
    print("| Job | Fixes | Step, ms | Predicted | Bounds | Real | Error |")
    print("|---|---|--:|--:|--:|--:|--:|")
    errors = []
    for folder in map(Path, sys.argv[1:]):
        seconds = json.loads((folder / "steps.json").read_text())
        for job, rules, mended in CHANGES:
            if {job, mended} <= seconds.keys():
                row = gpuscope.load(folder / f"{job}.bin").what_if(rules.split()).row(0)
                step, fixed, low, high = (ns / 1e6 for ns in row[:4])
                errors.append(fixed / (real := 1e3 * seconds[mended]) - 1)
                figures = f"{step:.2f} | {fixed:.2f} | {low:.2f} to {high:.2f} | {real:.2f}"
                print(f"| {job} | {rules} | {figures} | {errors[-1]:+.1%} |")
    median, worst = statistics.median(map(abs, errors)), max(map(abs, errors))
    print(f"The median error is {median:.1%}, and the worst {worst:.1%}.")
    sys.exit(median > MEDIAN_ERROR or worst > WORST_ERROR)


if __name__ == "__main__":
    main()
