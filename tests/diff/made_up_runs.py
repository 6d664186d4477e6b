"""Made-up runs with known answers."""

import random

import polars as pl

import gpuscope

US, MIB = 1000, 1 << 20
STEP = [("load", 20), ("gemm", 400), ("relu", 30), ("gemm", 200), ("softmax", 100), ("adam", 50)]
SITES = {"train.py:10": 100, "train.py:20": 300, "train.py:30": 50}


def tables(steps=40, step=STEP, *, scale=None, seed=0, pause_us=20, watts=None, sites=None):
    """A loop of `step`, or of `step(number)`. Each step pauses in a range `data`, then launches.

    A seed other than 0 adds 2% of jitter, and shifts each kernel by up to 1% throughout.
    """
    rng, shifts = random.Random(seed), {}
    kernels, ranges, calls, now = [], [], [], 10**12
    for number in range(steps):
        began = now
        now += (pause_us(number) if callable(pause_us) else pause_us) * US
        ranges.append((began, now, "data"))
        launched = now
        for name, length_us in step(number) if callable(step) else step:
            shift = shifts.setdefault(name, rng.uniform(0.99, 1.01))
            factor = (scale or {}).get(name, 1) * (rng.gauss(shift, 0.02) if seed else 1)
            calls.append((now, now + 1, "launch", len(calls) + 1))
            kernels.append(
                (now + 1, now := now + 1 + round(length_us * US * factor), name, len(calls))
            )
        ranges += [(launched, now, "compute"), (began, now, "step")]

    def frame(rows, columns):
        return pl.DataFrame(rows, columns.split(), orient="row")

    found = {
        "kernels": frame(kernels, "start_ns end_ns name correlation").with_columns(device=0),
        "api_calls": frame(calls, "start_ns end_ns name correlation"),
        "ranges": frame(ranges, "start_ns end_ns name"),
    }
    if watts:
        times = range(10**12 - 10**9, now + 10**9, 20_000 * US)
        rows = [(time, "power_sample_w", watts + rng.uniform(-0.5, 0.5), 0) for time in times]
        found["sensors"] = frame(rows, "time_ns sensor value device")
    if sites:
        events, stacks = [], []
        for n, (site, size) in enumerate(sites.items(), 1):
            file, line = site.split(":")
            events.append((10**12 - n, "alloc", n << 40, size * MIB, n, "pytorch", 0))
            stacks.append((n, 0, "main", file, int(line)))
        found["memory_events"] = frame(
            events, "time_ns action address size_bytes stack layer device"
        )
        found["stacks"] = frame(stacks, "stack depth function file line")
    return found


def run(*arguments, only=None, **options):
    found = tables(*arguments, **options)
    return gpuscope.from_frames(**{name: found[name] for name in only or found})


def real(found):
    """What changed, in order."""
    changed = found.filter(~pl.col("verdict").is_in(["unchanged", "unknown"]))
    return changed.select("kind", "name", "metric", "verdict").rows()


def row(found, name, metric="gpu_ns"):
    return found.row(
        by_predicate=(pl.col("name") == name) & (pl.col("metric") == metric), named=True
    )
