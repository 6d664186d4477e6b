"""Liveness and replay against a plain Python loop, and how they scale.

    python benches/memory_speed.py FOLDER [--prepare]

The events are a real GPT-2 job's: its start, and then its steady steps over and over with fresh
times. `--prepare` only writes the traces to FOLDER, where later runs find them.
"""

import statistics
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import polars as pl
from common import python, require_release_build, run

import gpuscope

RECORDING = Path(__file__).parents[1] / "tests/memory/data/gpt-default.pickle.gz"
SIZES = (10_000_000, 100_000_000)
REPEATS = 3

# Each prints the seconds that its work took. The loops start with their events already in
# lists, while gpuscope's time includes opening and decoding the file. No imports are timed.
TIMED = """
import gc, sys, time, gpuscope, polars as pl
from gpuscope import load
{setup}
began = time.perf_counter()
{work}
print(time.perf_counter() - began)
"""
LISTS = """
events = load(sys.argv[1]).memory_events.filter(pl.col("action").is_in(["alloc", "free"]))
events = events.select("time_ns", pl.col("action") == "alloc", "address", "size_bytes").collect()
columns = [column.to_list() for column in events]
gc.disable()
def pair(keep):
    live, pairs = {}, []
    for time_ns, allocates, address, size in zip(*columns):
        if allocates:
            live[address] = (time_ns, size)
        elif keep:
            pairs.append((address, *live.pop(address), time_ns))
        else:
            live.pop(address)
"""
LIVENESS = """
rows = load(sys.argv[1]).liveness().select({columns})
assert sum(frame.height for frame in rows.collect_batches()) > 0
"""
REPLAY = """
found = load(sys.argv[1]).replay({settings!r})
assert found["match_share"][0] == 1 and not found["estimate"][0]
"""
PEERS = {
    "Python loop that pairs": TIMED.format(setup=LISTS, work="pair(False)"),
    "Python loop that keeps the pairs": TIMED.format(setup=LISTS, work="pair(True)"),
}
OURS = {
    "liveness, the loop's columns": LIVENESS.format(
        columns='"address", "size_bytes", "start_ns", "end_ns"'
    ),
    "liveness, all columns": LIVENESS.format(columns="pl.all()"),
    "replay, max_split_size_mb": REPLAY.format(settings="max_split_size_mb:128"),
    "replay, expandable_segments": REPLAY.format(settings="expandable_segments:True"),
}


def steady_steps(events: pl.DataFrame) -> tuple[int, int]:
    """The two rows, furthest apart, before which the allocator is in the same state."""
    live: set[tuple[int, int]] = set()
    seen: dict[frozenset[tuple[int, int]], int] = {}
    best = (0, 0)
    rows = events.select("action", "address", "size_bytes").iter_rows()
    for row, (action, *block) in enumerate(rows):
        first = seen.setdefault(frozenset(live), row)
        best = max(best, (first, row), key=lambda span: span[1] - span[0])
        if action.startswith("segment"):
            seen.clear()
        else:
            live ^= {tuple(block)}
    return best


def prepare(path: Path, count: int) -> None:
    recorded = gpuscope.load(RECORDING)
    events = recorded.memory_events.collect()
    first, last = steady_steps(events)
    gaps = events["time_ns"].diff().drop_nulls().to_numpy()
    random, time_ns = np.random.default_rng(0), events["time_ns"][first]

    def more_steps() -> pl.DataFrame:
        nonlocal time_ns
        steps = pl.concat([events[first:last]] * 100)
        times = time_ns + np.cumsum(random.choice(gaps, steps.height).clip(0, 10**6) + 1)
        time_ns = int(times[-1])
        return steps.with_columns(time_ns=times)

    def source(*_: object) -> Iterator[pl.DataFrame]:
        yield events[:first]
        for done in range(first, count, 100 * (last - first)):
            yield more_steps().head(count - done)

    stream = pl.io.plugins.register_io_source(source, schema=events.schema)
    gpuscope.from_frames(memory_events=stream, stacks=recorded.stacks).save(path)


def main(folder: str, *flags: str) -> None:
    paths = {count: Path(folder, f"memory-{count}.bin") for count in SIZES}
    for count, path in paths.items():
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            prepare(path, count)
    if "--prepare" in flags:
        return
    require_release_build()
    ours = {name: TIMED.format(setup="", work=work) for name, work in OURS.items()}
    rates: dict[str, float] = {}
    for count, path in paths.items():
        print(f"{count:,} events, {path.stat().st_size / count:.1f} bytes each")
        codes = PEERS | ours if count == SIZES[0] else ours
        rounds = range(REPEATS if count == SIZES[0] else 1)
        runs = [{name: run(python(code, path)) for name, code in codes.items()} for _ in rounds]
        for name in codes:
            seconds = statistics.median(float(each[name].stdout) for each in runs)
            rate = count / seconds
            rates.setdefault(name, rate)
            ratios = " and ".join(f"{rate / rates[peer]:.1f}x" for peer in PEERS if name in ours)
            peak = max(each[name].peak_mb for each in runs)
            print(f"  {name:<34}{seconds:6.2f} s {rate / 1e6:6.1f} M/s {peak:6.0f} MB  {ratios}")


if __name__ == "__main__":
    main(*sys.argv[1:])
