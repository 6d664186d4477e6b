"""Liveness, peaks, fragmentation and ranges, against naive versions and on short event lists."""

import random
from collections import Counter
from itertools import pairwise

import polars as pl
import pytest

import gpuscope

MIB = 2**20
FOUR = ["time_ns", "action", "address", "size_bytes"]
LEVELS = ["requested_bytes", "allocated_bytes", "reserved_bytes"]


def trace_of(rows, *more, **tables):
    events = pl.DataFrame(rows, [*FOUR, *more], orient="row", infer_schema_length=None)
    return gpuscope.from_frames(memory_events=events, **tables)


def codes(trace):
    return dict(trace.diagnostics.select("code", "count").collect().rows())


def messy_events(seed):
    """Few addresses, so that they are reused while live and freed while not."""
    draw = random.Random(seed)
    times = draw.sample(range(100_000), 1500)
    actions = ["alloc", "free"]
    return [(t, draw.choice(actions), draw.randrange(40), draw.randrange(1, 999)) for t in times]


def naive_liveness(rows):
    blocks, counts = [], Counter()
    for time_ns, action, address, size in sorted(rows):
        live = [block for block in blocks if block[0] == address and block[3] is None]
        for block in live:
            block[3] = time_ns
        if action == "alloc":
            blocks.append([address, size, time_ns, None])
            counts["memory-address-reused"] += len(live)
        elif not live:
            counts["memory-free-without-alloc"] += 1
    return list(map(tuple, blocks)), counts


def live_at(blocks, time_ns):
    return [b for b in blocks if b[2] <= time_ns and (b[3] is None or time_ns < b[3])]


def held_at(blocks, time_ns):
    return sum(block[1] for block in live_at(blocks, time_ns))


def peak_between(blocks, start, end):
    starts = [block[2] for block in blocks if start <= block[2] < end]
    return max(held_at(blocks, time_ns) for time_ns in [start - 1, *starts])


def lifetimes(frame):
    return sorted(frame.select("address", "size_bytes", "start_ns", "end_ns").rows(), key=str)


@pytest.mark.parametrize("seed", range(3))
def test_four_columns_agree_with_a_naive_version(seed):
    rows = messy_events(seed)
    trace, (blocks, counts) = trace_of(rows), naive_liveness(rows)
    assert lifetimes(trace.liveness().collect()) == sorted(blocks, key=str)

    late = sum(row[0] < max(other[0] for other in rows[: at + 1]) for at, row in enumerate(rows))
    assert codes(trace).items() >= {**counts, "memory-out-of-order": late}.items()

    summary = trace.memory_summary().row(0, named=True)
    assert {summary[f"peak_{level}"] for level in LEVELS} == {peak_between(blocks, 0, 10**6)}
    assert {summary[f"final_{level}"] for level in LEVELS} == {held_at(blocks, 10**6)}
    assert trace.memory_at()["size_bytes"].sum() == summary["peak_allocated_bytes"]
    for time_ns in (-1, rows[0][0], 50_000, 10**6):
        assert lifetimes(trace.memory_at(time_ns)) == sorted(live_at(blocks, time_ns), key=str)

    timeline = trace.memory_timeline(7)
    edges = [*timeline["time_ns"], 10**6]
    expected = [peak_between(blocks, *span) for span in pairwise(edges)]
    assert timeline["allocated_bytes"].to_list() == expected
    waste = trace.fragmentation(7).select("free_bytes", "fragmentation", "rounding_bytes")
    assert set(waste.rows()) == {(0, 0.0, 0)}


def test_a_window_keeps_the_blocks_allocated_before_it():
    rows = messy_events(5)
    blocks, _ = naive_liveness([row for row in rows if row[0] < 60_000])
    window = trace_of(rows).select(start_ns=40_000, end_ns=60_000)
    inside = [block for block in blocks if block[3] is None or block[3] > 40_000]
    assert lifetimes(window.liveness().collect()) == sorted(inside, key=str)
    peak = peak_between(blocks, 40_000, 60_000)
    assert window.memory_summary()["peak_allocated_bytes"].item() == peak
    assert window.memory_timeline(5)["allocated_bytes"].max() == peak
    assert window.memory_at()["size_bytes"].sum() == peak
    with pytest.raises(gpuscope.UsageError, match="loaded up to 60000"):
        window.memory_at(70_000)


def test_a_window_with_no_events_still_has_its_live_blocks():
    trace = trace_of([(0, "alloc", 8, 100), (1000, "free", 8, 100)])
    window = trace.select(start_ns=400, end_ns=500)
    assert window.memory_summary()["peak_allocated_bytes"].item() == 100
    assert set(window.memory_timeline(4)["allocated_bytes"]) == {100}
    assert trace.select(start_ns=-(10**9)).memory_timeline(4)["time_ns"][0] == 0


@pytest.mark.parametrize("seed", range(3))
def test_ranges_agree_with_a_naive_version(seed):
    rows, draw = messy_events(seed), random.Random(seed)
    blocks, _ = naive_liveness(rows)
    spans = [sorted(draw.sample(range(100_000), 2)) for _ in range(10)]
    ranges = pl.DataFrame(spans, ["start_ns", "end_ns"], orient="row").with_columns(
        name=pl.lit("r")
    )
    trace = trace_of(rows, ranges=ranges)
    found = trace.memory_by_range().collect()
    expected = []
    for start, end in sorted(spans, key=lambda span: span[1]):
        entry, left = held_at(blocks, start - 1), held_at(blocks, end - 1)
        expected.append((left, left - entry, peak_between(blocks, start, end)))
    assert (
        found.select("allocated_bytes", "change_bytes", "peak_allocated_bytes").rows() == expected
    )
    assert trace._handle.frame("range_memory")["peak_bytes"].item() == max(
        row[2] for row in expected
    )


@pytest.mark.parametrize("seed", range(3))
def test_fragmentation_agrees_with_a_map_of_every_byte(seed):
    draw, rows, states = random.Random(seed), [], []
    cells, live = {}, {}
    for time_ns in range(600):
        address, size = draw.randrange(400), draw.randrange(1, 12)
        segment = address // 100 * 100
        if segment not in cells:
            cells[segment] = ["."] * 100
            rows.append((time_ns, "segment_alloc", segment, 100, None))
        elif live and draw.random() < 0.3:
            address, size = draw.choice(sorted(live.items()))
            cells[address // 100 * 100][address % 100 : address % 100 + size] = "." * size
            rows.append((time_ns, "free", address, live.pop(address), None))
        elif cells[segment][address % 100 :][:size] == ["."] * size:
            cells[segment][address % 100 : address % 100 + size] = "#" * size
            live[address] = size
            rows.append((time_ns, "alloc", address, size, size - size // 3))
        runs = [len(run) for row in cells.values() for run in "".join(row).split("#")]
        states.append((sum(runs), max(runs), sum(size // 3 for size in live.values())))
    rows = [(*row, "arena") for row in [*rows, (599, "free", 999, 1, None)]]
    draw.shuffle(rows)
    found = trace_of(rows, "requested_bytes", "layer").fragmentation(50)
    assert found.height == 50
    for time_ns, free, largest, share, rounding, *_ in found.rows():
        assert (free, largest, rounding) == states[time_ns]
        assert share == pytest.approx(1 - largest / free)


def test_checkpoints_give_the_same_answers_as_a_walk_from_the_start():
    """Block n lives from time 2n until 1,001 ns later, but one in 50,000 for 700,001 ns."""
    n = pl.int_range(700_000, eager=True)
    blocks = pl.DataFrame({"address": n * 4096, "size_bytes": n % 977 + 1, "start_ns": 2 * n})
    life = pl.when(pl.col("start_ns") % 100_000 == 0).then(700_001).otherwise(1001)
    blocks = blocks.with_columns(end_ns=pl.col("start_ns") + life)
    events = pl.concat(
        blocks.select("address", "size_bytes", time_ns=time, action=pl.lit(action))
        for time, action in [("start_ns", "alloc"), ("end_ns", "free")]
    )
    trace = gpuscope.from_frames(memory_events=events.sort("time_ns"))
    window = trace.select(start_ns=1_200_000, end_ns=1_200_500)
    from_the_start = window.memory_summary()
    for time_ns in (10, 650_000, 1_300_001):
        live = blocks.filter(pl.col("start_ns") <= time_ns, pl.col("end_ns") > time_ns)
        assert lifetimes(trace.memory_at(time_ns)) == lifetimes(live)
    assert (
        trace.select(start_ns=1_200_000, end_ns=1_200_500).memory_summary().equals(from_the_start)
    )


def test_a_leak_keeps_its_blocks_and_their_ranges_through_every_checkpoint():
    """One block in seven leaks. The others share 64 addresses, and last for 41 ns."""
    n = pl.col("n")
    blocks = pl.select(n=pl.int_range(700_000)).select(
        address=pl.when(n % 7 == 0).then(n + 64).otherwise(n % 64) * 4096,
        size_bytes=n % 977 + 1,
        start_ns=2 * n,
        end_ns=pl.when(n % 7 != 0).then(2 * n + 41),
        range=pl.format("step {}", n // 1000 % 5),
    )
    events = pl.concat(
        blocks.select("address", "size_bytes", time_ns=time, action=pl.lit(action)).drop_nulls()
        for time, action in [("start_ns", "alloc"), ("end_ns", "free")]
    )
    ranges = blocks[::1000].select("start_ns", end_ns=pl.col("start_ns") + 2000, name="range")
    trace = gpuscope.from_frames(memory_events=events.sort("time_ns"), ranges=ranges)
    for time_ns in (900_001, 1_350_000):
        ended = (pl.col("end_ns") <= time_ns).fill_null(False)
        live = blocks.filter(pl.col("start_ns") <= time_ns, ~ended)
        assert trace.memory_at(time_ns).select(live.columns).sort("start_ns").equals(live)
        held = trace.memory_by_call_site(time_ns).select("size_bytes", "blocks")
        assert held.rows() == [(live["size_bytes"].sum(), live.height)]


def test_a_free_and_the_next_allocation_may_share_a_time_in_either_order():
    first, ending = (0, "alloc", 8, 10), (9, "free", 8, 20)
    pair = [(5, "free", 8, 10), (5, "alloc", 8, 20)]
    for middle in (pair, pair[::-1]):
        trace = trace_of([first, *middle, ending])
        assert lifetimes(trace.liveness().collect()) == [(8, 10, 0, 5), (8, 20, 5, 9)]
        assert not codes(trace)


def test_the_peak_may_lie_between_events_of_one_time():
    trace = trace_of([(1, "alloc", 8, 10), (1, "alloc", 32, 5), (1, "free", 8, 10)])
    assert trace.memory_at()["size_bytes"].to_list() == [10, 5]
    assert trace.memory_at(1)["size_bytes"].to_list() == [5]


POOLED = [
    (1, "alloc", 0, 50, "driver", None),
    (2, "alloc", 1000, 512, "driver", None),
    (3, "alloc", 1000, 128, "arena", 100),
    (4, "alloc", 5000, 77, "host", None),
    (6, "free", 1000, None, "arena", None),
    (7, "free", 1000, 512, "driver", None),
]


def test_the_ledger_adds_up_to_what_the_device_reports():
    sensors = pl.DataFrame({"time_ns": [1], "sensor": ["memory_used_bytes"], "value": [950.0]})
    trace = trace_of(POOLED, "layer", "requested_bytes", sensors=sensors)
    parts = ["requested", "rounding", "free", "other", "remainder", "device_used"]
    found = trace.memory_ledger().select(f"{part}_bytes" for part in parts)
    assert found.row(0) == (100, 28, 384, 50, 900, 1462)


def test_a_pool_with_no_segments_takes_the_drivers_blocks():
    trace = trace_of(POOLED, "layer", "requested_bytes")
    found = trace.memory_summary()
    columns = ["layer", "peak_reserved_bytes", "final_reserved_bytes", "peak_driver_bytes"]
    assert found.select(columns).rows() == [("arena", 512, 0, 562)]
    assert trace.memory_summary(layer="host")["peak_allocated_bytes"].item() == 77
    assert trace.memory_map().select("size_bytes", "state", "pinned_bytes").rows() == [
        (128, "live", 384),
        (384, "free", None),
    ]
    assert trace.liveness().collect().height == 4
    assert trace.liveness(layer="driver").collect().height == 2
    with pytest.raises(gpuscope.UsageError, match=r"no memory layer named \"cupy\".*arena"):
        trace.liveness(layer="cupy")


def test_the_drivers_own_pools_reserve_what_they_report():
    rows = [
        (1, "alloc", 0, 10, None, None),
        (2, "alloc", 64, 5, 7, 32),
        (3, "free", 64, 5, 7, 32),
        (4, "pool_resize", None, None, 7, 0),
    ]
    trace = trace_of(rows, "pool", "total_reserved_bytes")
    assert trace.memory_timeline(4)["reserved_bytes"].to_list() == [10, 42, 42, 42]
    found = trace.fragmentation(4).select("free_bytes", "largest_free_bytes")
    assert found.rows() == [(0, 0), (27, None), (32, None), (0, 0)]


def test_an_allocators_own_totals_cover_blocks_older_than_the_trace():
    rows = [(1, "alloc", 0, 10, 110, 200), (2, "free", 64, 30, 80, 200)]
    rows = [(*row, "pytorch") for row in rows]
    trace = trace_of(rows, "total_allocated_bytes", "total_reserved_bytes", "layer")
    assert trace.memory_summary().row(0)[:6] == (None, 110, 200, None, 80, 200)
    assert trace.replay().select("estimate", "match_share").row(0) == (True, None)


def test_a_pending_free_lowers_allocated_bytes_but_frees_nothing():
    rows = [(1, "alloc", 0, 10), (2, "free_requested", 0, 10), (3, "alloc", 16, 4)]
    trace = trace_of([*rows, (4, "free", 0, 10)])
    assert trace.memory_summary().row(0)[:3] == (14, 10, 14)
    assert trace.memory_ledger(3)["pending_bytes"].item() == 10


def test_ranks_and_devices_are_apart():
    rows = [
        (1, "alloc", 8, 10 * rank + device, rank, device) for rank in (0, 1) for device in (1, 2)
    ]
    trace = trace_of(rows, "rank", "device")
    assert trace.memory_summary()["peak_allocated_bytes"].to_list() == [1, 2, 11, 12]
    chosen = trace.select(rank=1, device=2)
    for frame in (chosen.memory_at(), chosen.liveness().collect()):
        assert frame["size_bytes"].to_list() == [12]
    assert chosen.replay().height == chosen.memory_timeline().height == 1


def test_odd_events_are_counted_and_absent_ones_explained():
    trace = trace_of([(1, "malloc", 8, 1), (2, "alloc", 8, -1), (3, "alloc", None, 9)])
    assert codes(trace) == {
        "memory-unknown-action": 1,
        "memory-bad-size": 1,
        "memory-no-address": 1,
    }
    assert trace.memory_summary()["peak_allocated_bytes"].item() == 9
    with pytest.raises(gpuscope.UsageError, match="buckets"):
        trace.fragmentation(0)
    kernels = pl.DataFrame({"start_ns": [0], "end_ns": [1], "name": ["k"]})
    with pytest.raises(gpuscope.MissingDataError, match="gpuscope record"):
        gpuscope.from_frames(kernels=kernels).liveness()


def test_a_stack_with_no_source_is_named_after_its_autograd_node():
    functions = [
        "torch::unwind::unwind()",
        "c10::cuda::CUDACachingAllocator::malloc(void**)",
        "at::native::div(at::Tensor const&)",
        "torch::autograd::generated::MeanBackward0::apply(std::vector<at::Tensor>&&)",
    ]
    frames = [(n, depth, name) for n in (3, 4) for depth, name in enumerate(functions[:n])]
    stacks = pl.DataFrame(frames, ["stack", "depth", "function"], orient="row")
    trace = trace_of([(n, "alloc", n, 1, n) for n in (3, 4)], "stack", stacks=stacks)
    assert trace.memory_at()["call_site"].to_list() == [functions[2], "MeanBackward0"]


def test_growth_names_the_leak_and_not_the_warm_up_or_the_steps():
    draw, rows = random.Random(0), []

    def add(action, address, size, stack):
        rows.append((len(rows), action, address, size, stack))

    for step in range(60):
        if step < 5:
            add("alloc", 10_000 + step, 5 * MIB, 0)
        add("alloc", 1, draw.randrange(100) * MIB, 1)
        add("alloc", 20_000 + step, 1000, 2)
        add("free", 1, None, None)
    for step in range(60):
        add("free", 20_000 + step, None, None)
    for step in range(5):
        add("free", 10_000 + step, None, None)
    frames = {"stack": [0, 1, 2, 2], "depth": [0, 0, 0, 1], "line": [1, 2, 99, 3]}
    files = ["job.py", "job.py", "/env/site-packages/lib.py", "job.py"]
    stacks = pl.DataFrame({**frames, "file": files, "function": "f"})
    trace = trace_of(rows, "stack", stacks=stacks)
    assert trace.memory_growth()["call_site"].to_list() == ["job.py:3 (f)"]
    assert trace.liveness().group_by("call_site").len().sort("call_site").collect().rows() == [
        ("job.py:1 (f)", 5),
        ("job.py:2 (f)", 60),
        ("job.py:3 (f)", 60),
    ]
