"""Launch delays against a join in polars, and what `gpuscope check` costs beside the report.

python benches/findings.py SCRATCH_FOLDER
"""

import argparse
import json
import sys
from pathlib import Path

import common
import generated

PRINT = """
print(delays.sort("name").select("name", "count", "min_ns", "max_ns").write_json())
"""
# The one pass also finds the causes of idle time, which the peer does not.
OURS = """
import sys, gpuscope
delays = gpuscope.load(sys.argv[1]).launch_delays()
"""
PEER = """
import sys, polars as pl
kernels = pl.scan_parquet(f"{sys.argv[1]}/kernels.parquet")
calls = pl.scan_parquet(f"{sys.argv[1]}/api_calls.parquet")
pairs = kernels.join(calls.select("correlation", returned_ns="end_ns"), "correlation")
delay = (pl.col("start_ns") - pl.col("returned_ns")).clip(0)
delays = pairs.group_by("name").agg(count=pl.len(), min_ns=delay.min(), max_ns=delay.max())
delays = delays.collect(engine="streaming")
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    common.require_release_build()
    trace = generated.trace(args.scratch, args.steps)
    print(f"{trace.answers[0]['kernel_count']:,} kernels, {trace.answers[0]['events']:,} events")
    commands = {
        "launch_delays()": common.python(OURS + PRINT, trace.path),
        "polars joins Parquet": common.python(PEER + PRINT, trace.parquet()),
        "check": common.gpuscope("check", trace.path),
        "report": common.gpuscope("report", trace.path),
    }
    ours, peer, check, report = common.compare(commands, args.repeats).values()
    if json.loads(peer.stdout) != json.loads(ours.stdout):
        sys.exit("the delays differ")
    print(f"gpuscope is {peer.seconds / ours.seconds:.1f} times as fast", end=", ")
    print(f"and check takes {check.seconds / report.seconds:.1f} times as long as the report")


if __name__ == "__main__":
    main()
