"""How `gpuscope report` scales: with size, threads, a span of time, the cache and ranks.

    python benches/large_traces.py SCRATCH_FOLDER [size threads decode window cache ranks]

It needs 8 GB there. Linux only, since it counts the bytes that a process reads.
"""

import argparse
import json
import math
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

import common
import generated

import gpuscope

# Over 4 GiB, and a tenth of that.
FULL_STEPS, TENTH_STEPS = 435_000, 43_500

DECODE = """
import sys, gpuscope
from gpuscope._engine.schema import SCHEMAS
handle = gpuscope.load(sys.argv[1])._handle.core
for table, schema in SCHEMAS.items():
    for _ in handle.table(table, schema.names(), None, None):
        pass
"""
READ_PARQUET = """
import sys, pathlib, polars as pl
for file in pathlib.Path(sys.argv[1]).glob("*.parquet"):
    for _ in pl.scan_parquet(file).collect_batches():
        pass
"""
# Prints the bytes that it read, from opening the trace to holding every row of 1% of its time.
WINDOW = """
import sys, gpuscope, polars as pl
from gpuscope._engine.schema import SCHEMAS
read = lambda: int(open("/proc/self/io").readline().split()[1])
load, start, end = gpuscope.load, int(sys.argv[2]), int(sys.argv[3])
before = read()
if sys.argv[4] == "load":
    trace = load(sys.argv[1], start_ns=start, end_ns=end)
    frames = [trace.table(name) for name in SCHEMAS if name != "diagnostics"]
else:
    trace = load(sys.argv[1])
    times = {name: schema.names()[0] for name, schema in SCHEMAS.items()}
    frames = [
        trace.table(name).filter(pl.col(time).is_between(start, end))
        for name, time in times.items() if time.endswith("_ns")
    ]
rows = sum(batch.height for frame in frames for batch in frame.collect_batches())
print(read() - before, rows)
"""


def report(path: Path, *options: object) -> common.Command:
    return common.gpuscope("report", path, "--format", "json", *options)


def expect(what: str, found: float, planted: float, tolerance: float = 0) -> None:
    if not math.isclose(found, planted, rel_tol=tolerance):
        sys.exit(f"{what} is {found}, and {planted} was planted")


def check_answers(output: str, trace: generated.Generated) -> None:
    found = json.loads(output)
    for column, key in (("count", "kernel_count"), ("total_ns", "kernel_ns")):
        planted = sum(answers[key] for answers in trace.answers)
        expect(key, sum(row[column] for row in found["kernels"]), planted)
    for answers, memory, energy in zip(
        trace.answers, found["memory"], found["energy"], strict=True
    ):
        expect("the peak", memory["peak_allocated_bytes"], answers["peak_bytes"])
        expect("the energy", energy["total_j"], answers["joules"], 0.002)
    if "planted_spike" not in output:
        sys.exit("the call site of the peak was not named")


def size(scratch: Path, repeats: int) -> None:
    traces = [generated.trace(scratch, steps) for steps in (TENTH_STEPS, FULL_STEPS)]
    names = [f"{t.size_bytes / 2**30:.2f} GiB, {t.answers[0]['events']:,} events" for t in traces]
    commands = {name: report(trace.path) for name, trace in zip(names, traces, strict=True)}
    tenth, full = common.compare(commands, repeats).values()
    for run, trace in zip((tenth, full), traces, strict=True):
        check_answers(run.stdout, trace)
    print(f"time grows {full.seconds / tenth.seconds:.1f} times", end=", ")
    print(f"and memory {full.peak_mb / tenth.peak_mb:.2f} times; the planted answers were found")


def threads(scratch: Path, repeats: int) -> None:
    path = generated.trace(scratch, TENTH_STEPS).path
    commands = {f"report --threads {n}": report(path, "--threads", n) for n in (1, 2)}
    one, two = common.compare(commands, repeats).values()
    print(f"two threads are {one.seconds / two.seconds:.2f} times as fast as one")


def decode(scratch: Path, repeats: int) -> None:
    trace = generated.trace(scratch, TENTH_STEPS)
    commands = {
        "report": report(trace.path),
        "decode every column": common.python(DECODE, trace.path),
        "polars reads Parquet": common.python(READ_PARQUET, trace.parquet()),
    }
    whole, ours, peer = common.compare(commands, repeats).values()
    print(
        f"the report takes {whole.seconds / ours.seconds:.1f} times as long as decoding", end=", "
    )
    print(f"which is {peer.seconds / ours.seconds:.1f} times as fast as polars")


def window(scratch: Path, repeats: int) -> None:
    trace = generated.trace(scratch, FULL_STEPS)
    first, last = gpuscope.load(trace.path).span_ns or (0, 0)
    start = (first + last) // 2
    for way in ("load", "filter"):
        run = common.run(
            common.python(WINDOW, trace.path, start, start + (last - first) // 100, way)
        )
        read, rows = map(int, run.stdout.split())
        print(f"1% of the time by {way}: {rows:,} rows, {read / trace.size_bytes:.2%} of the bytes")


def cache(scratch: Path, repeats: int) -> None:
    path = generated.trace(scratch, FULL_STEPS).path
    shutil.rmtree(scratch / "cache", ignore_errors=True)
    env = {"GPUSCOPE_NO_CACHE": "", "GPUSCOPE_CACHE_DIR": str(scratch / "cache")}
    first, second = (common.run(report(path), env) for _ in range(2))
    if first.stdout != second.stdout:
        sys.exit("the second report differs from the first")
    share = second.seconds / first.seconds
    print(f"first report {first.seconds:.1f} s, second {second.seconds:.2f} s: {share:.1%}")


def ranks(scratch: Path, repeats: int) -> None:
    trace = generated.trace(scratch, 600, 64)
    command = report(trace.path, "--memory-limit", "2GB")
    (run,) = common.compare({"64 ranks": command}, repeats).values()
    check_answers(run.stdout, trace)
    found = json.loads(run.stdout)
    late = [row["late_rank"] for row in sorted(found["stragglers"], key=lambda row: row["step"])]
    early, later = trace.answers[0]["stragglers"]
    right = sum(a == b for a, b in zip(late, [early] * 400 + [later] * 200, strict=True))
    skews = [
        row["clock_offset_ns"] - trace.answers[row["rank"]]["skew_ns"] for row in found["ranks"]
    ]
    print(f"the straggler is named in {right} of 600 steps", end=", ")
    print(f"and every clock is found to within {max(map(abs, skews))} ns")


def main() -> None:
    cases: list[Callable[[Path, int], None]] = [size, threads, decode, window, cache, ranks]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("cases", nargs="*")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    common.require_release_build()
    for case in cases:
        if case.__name__ in args.cases or not args.cases:
            case(args.scratch, args.repeats)


if __name__ == "__main__":
    main()
