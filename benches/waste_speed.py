"""The search for wasted memory against a plain Python loop, and the memory that it takes.

    python benches/waste_speed.py FOLDER

The job is a made-up training run. Each layer keeps its output from the forward pass to the
backward pass, and has a temporary. The longer run shows whether memory grows.
"""

import sys
from pathlib import Path

import polars as pl
from common import compare, python, require_release_build, run

import gpuscope

LAYERS, STEPS, MIB = 100, (1_000, 10_000), 1 << 20

# It finds only the first and last use of each object, and is handed exact addresses.
PEER = """
import gpuscope, polars as pl, sys
trace = gpuscope.load(sys.argv[1])
events = trace.memory_events.select("time_ns", "action", "address")
uses = trace.accesses.select("time_ns", pl.lit("use").alias("action"), "address")
live, done = {}, []
for time_ns, action, address in pl.concat([events, uses]).sort("time_ns").collect().iter_rows():
    if action == "alloc":
        live[address] = [time_ns, None, None]
    elif action == "free":
        done.append((*live.pop(address), time_ns))
    else:
        found = live[address]
        found[1], found[2] = found[1] or time_ns, time_ns
"""
OURS = """
import gpuscope, sys
trace = gpuscope.load(sys.argv[1])
assert trace.memory_waste().row(0)[:2] == ("temporary-idleness", "output")
print(trace.memory_needed().select("objects", "stopped_time_ns").row(0))
"""
SITES = ["weights", "output", "temporary"]


def step() -> list[tuple[str, str, int]]:
    """An action, a call site and a layer for each event. Reads join the write that follows."""
    events = []
    for layer in range(LAYERS):
        events += [("alloc", "temporary", 0), ("read", "weights", layer), ("write", "temporary", 0)]
        events += [("alloc", "output", layer), ("read", "temporary", 0), ("write", "output", layer)]
        events += [("free", "temporary", 0)]
    for layer in reversed(range(LAYERS)):
        events += [("read", "output", layer), ("write", "weights", layer)]
        events += [("free", "output", layer)]
    return events


def prepare(path: Path, steps: int) -> None:
    def frame(rows: list[tuple[str, str, int]]) -> pl.LazyFrame:
        stack = pl.col("site").replace_strict(SITES, range(len(SITES)))
        return pl.LazyFrame(rows, ["action", "site", "layer"], orient="row").select(
            "action",
            time_ns=(pl.col("action").shift(fill_value="") != "read").cum_sum().cast(pl.Int64),
            address=(stack * LAYERS + pl.col("layer") + 1) * 8 * MIB,
            size_bytes=(1 + 3 * (pl.col("site") == "output")) * MIB,
            stack=stack,
        )

    starts = pl.LazyFrame({"start_ns": range(10_000, 10_000 * (steps + 1), 10_000)})
    repeated = starts.join(frame(step()), how="cross", maintain_order="left_right")
    repeated = repeated.with_columns(pl.col("time_ns") + pl.col("start_ns")).drop("start_ns")
    events = pl.concat([frame([("alloc", "weights", n) for n in range(LAYERS)]), repeated])
    is_use = pl.col("action").is_in(["read", "write"])
    gpuscope.from_frames(
        memory_events=events.filter(~is_use).with_columns(layer=pl.lit("pool")),
        accesses=events.filter(is_use).select("time_ns", "address", "size_bytes", mode="action"),
        operations=events.filter(action="write").select("time_ns", kind=pl.lit("kernel")),
        stacks={"stack": range(len(SITES)), "depth": 0, "function": SITES},
    ).save(path)


def main(folder: str) -> None:
    require_release_build()
    short, long = paths = [Path(folder, f"waste-{steps}.bin") for steps in STEPS]
    for path, steps in zip(paths, STEPS, strict=True):
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            prepare(path, steps)
        counts = gpuscope.load(path).row_counts()
        print(path.name, {name: count for name, count in counts.items() if count})
    peer, ours = compare({"Python loop": python(PEER, short), "ours": python(OURS, short)}).values()
    print(f"{peer.seconds / ours.seconds:.1f} times as fast")
    longer = run(python(OURS, long))
    print(f"ten times the run: {longer.seconds:.1f} s, {longer.peak_mb:.0f} MB", longer.stdout)


if __name__ == "__main__":
    main(*sys.argv[1:])
