"""What the steps that a default recording describes cost, from a trace of a steady training loop.

    echo 2000 | gpuscope record -o loop.bin -- python benches/workloads/train.py launch_bound
    python benches/window_cost.py loop.bin

Each described step is compared with the median of the 20 nearest others. The first step cannot be,
so its operators are given the cost of the rest. `option_cost.py` measures the other steps.
"""

import statistics
import sys

import polars as pl
from overhead import STUDENT

import gpuscope

MINUTE_NS = 60e9


def main(path: str) -> None:
    ranges = gpuscope.load(path).ranges.sort("start_ns").collect()
    marks = ranges.filter(pl.col("name").cast(str).str.starts_with("Optimizer.step#"))["end_ns"]
    starts = ranges.filter(pl.col("start_ns") < marks[0] + MINUTE_NS, kind="operator")["start_ns"]
    counts = dict(marks.search_sorted(starts).value_counts().rows())
    lengths = marks.diff().to_list()
    others = [step for step in range(1, len(marks)) if step not in counts]

    def added_ns(step: int) -> float:
        nearest = sorted(others, key=lambda other: abs(other - step))[:20]
        return float(lengths[step] - statistics.median(lengths[other] for other in nearest))

    each = [added_ns(step) / counts[step] for step in counts if 0 < step < len(marks)]
    mean = statistics.mean(each)
    margin = STUDENT[min(len(each), len(STUDENT)) - 1] * statistics.stdev(each) / len(each) ** 0.5
    best, low, high = (len(starts) * ns / MINUTE_NS for ns in (mean, mean - margin, mean + margin))
    print(
        f"{len(counts)} of {len(marks)} steps in {(marks[-1] - marks[0]) / 1e9:.0f} s are described"
    )
    print(f"{len(starts):,} operators at {mean / 1e3:.2f} us each")
    print(f"{best:+.2%} of a minute ({low:+.2%} to {high:+.2%})")


if __name__ == "__main__":
    main(sys.argv[1])
