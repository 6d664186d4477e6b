"""`kernel_summary()` on 50 million kernels, against polars on the same rows in Parquet.

python benches/kernel_summary.py SCRATCH_FOLDER
"""

import argparse
import json
import sys
from pathlib import Path

import common
import generated

PRINT = """
print(summary.sort("name").select("name", "count", "total_ns", "median_ns", "max_ns").write_json())
"""
OURS = """
import sys, gpuscope
summary = gpuscope.load(sys.argv[1]).kernel_summary()
"""
PEER = """
import sys, polars as pl
kernels = pl.scan_parquet(sys.argv[1]).select("name", took=pl.col("end_ns") - pl.col("start_ns"))
took = pl.col("took")
summary = kernels.group_by("name").agg(
    count=pl.len(), total_ns=took.sum(), mean_ns=took.mean(), median_ns=took.median(),
    min_ns=took.min(), max_ns=took.max(), stddev_ns=took.std(),
).collect(engine=sys.argv[2])
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--steps", type=int, default=49_500)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    common.require_release_build()
    trace = generated.trace(args.scratch, args.steps, kernels_only=True)
    parquet = trace.parquet() / "kernels.parquet"
    print(f"{trace.answers[0]['kernel_count']:,} kernels")
    commands = {"gpuscope": common.python(OURS + PRINT, trace.path)}
    for engine in ("streaming", "in-memory"):
        commands[f"polars, {engine}"] = common.python(PEER + PRINT, parquet, engine)
    ours, *peers = common.compare(commands, args.repeats).values()
    if any(json.loads(peer.stdout) != json.loads(ours.stdout) for peer in peers):
        sys.exit("the summaries differ")
    print(f"gpuscope is {min(p.seconds for p in peers) / ours.seconds:.1f} times as fast")


if __name__ == "__main__":
    main()
