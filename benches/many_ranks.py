"""Finds a planted straggler in simulated tensor x pipeline x data jobs, whose clocks are skewed.

    python benches/many_ranks.py SCRATCH_FOLDER

Each rank has a file of its own. The straggler's kernels take 10% longer, and every kernel's time
varies by 1%.
"""

import argparse
import json
import sys
from pathlib import Path

import common

import gpuscope

sys.path.append(str(Path(__file__).parents[1] / "tests/ranks"))
from parallel_job import Job

TENSOR, STAGES, SKEW_NS = 8, 4, 50_000_000


def write(folder: Path, job: Job) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    tables = {
        name: table.partition_by("rank", as_dict=True) for name, table in job.tables().items()
    }
    for rank in range(job.count):
        own = {name: by_rank[rank,] for name, by_rank in tables.items()}
        gpuscope.from_frames(**own).save(folder / f"rank{rank}.bin")


def measure(scratch: Path, count: int, steps: int, repeats: int) -> common.Run:
    planted = count * 5 // 7

    def slow(step: int, rank: int) -> float:
        return 1.1 if rank == planted else 1

    job = Job(TENSOR, STAGES, count // TENSOR // STAGES, steps, slow=slow, skew_ns=SKEW_NS)
    write(folder := scratch / f"ranks-{count}", job)
    command = common.gpuscope("ranks", folder, "--format", "json")
    (run,) = common.compare(
        {f"{count:,} ranks, {len(job.kernels):,} kernels": command}, repeats
    ).values()
    found = json.loads(run.stdout)
    right = sum(row["late_rank"] == planted for row in found["stragglers"])
    error_ns = max(abs(row["clock_offset_ns"] - job.skews[row["rank"]]) for row in found["ranks"])
    print(f"  named in {right} of {steps} steps, and every clock is found to within {error_ns} ns")
    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    common.require_release_build()
    small, large = (measure(args.scratch, count, args.steps, args.repeats) for count in (256, 1024))
    print(f"4 times the ranks take {large.seconds / small.seconds:.1f} times as long")


if __name__ == "__main__":
    main()
