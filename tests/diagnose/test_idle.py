"""Causes of idle time, launch delays and the cost of copies, against naive versions."""

import random
from collections import Counter

import polars as pl
import pytest
from made_up import MIB, MS, US, Job

import gpuscope

WAITS = {"cudaDeviceSynchronize": "sync", "cudaFree": "sync", "cudaMemcpy": "copy"}
WAITS |= {"cudaLaunchKernel (counters)": "profiler"}


def random_job(seed):
    """Two threads and two GPUs, with overlaps, lost calls and every sort of wait."""
    rng = random.Random(seed)
    calls, work, now, free = [], [], 0, [0, 0]
    for number in range(400):
        now += rng.choice([1, 3 * US, 40 * US, 900 * US]) + rng.randrange(50)
        name = rng.choices([*WAITS, "cudaLaunchKernel", "cudaMalloc"], [3, 1, 3, 1, 12, 1])[0]
        device, end = rng.randrange(2), now + rng.choice([2 * US, 5 * US, 150 * US])
        if "Launch" in name or "Memcpy" in name:
            start = max(now + rng.choice([4 * US, 200 * US]), free[device] + rng.choice([-US, US]))
            start += number * 7 % 5 - start % 400 + number
            stop = start + rng.choice([3 * US, 50 * US, MS])
            free[device] = max(free[device], stop)
            kind = rng.choice(["h2d", "d2h"] if "Memcpy" in name else ["a", "b"])
            known = number if rng.random() < 0.95 else None
            work.append((start, stop, kind, device, known))
        if name in WAITS and rng.random() < 0.8:
            end = max(end, free[device] + rng.choice([-US, US]))
        calls.append((now, end, name, rng.choices([1, 2], [9, 1])[0], number))
        now = end
    frame = pl.DataFrame(
        work, ["start_ns", "end_ns", "name", "device", "correlation"], orient="row"
    )
    copies = pl.col("name").is_in(["h2d", "d2h"])
    trace = gpuscope.from_frames(
        kernels=frame.filter(~copies),
        copies=frame.filter(copies).rename({"name": "kind"}).with_columns(size_bytes=8),
        api_calls=pl.DataFrame(
            calls, ["start_ns", "end_ns", "name", "thread", "correlation"], orient="row"
        ),
    )
    return trace, calls, sorted(work)


def last_wait(calls, launch):
    """Of the thread's last waits with nothing submitted between them, the longest."""
    row = []
    for call in reversed([c for c in calls[: launch[4]] if c[3] == launch[3]]):
        if call[2] in WAITS:
            row.insert(0, call)
        if row and ("Launch" in call[2] or "Memcpy" in call[2]):
            break
    return max(row, key=lambda call: call[1] - call[0], default=None)


def naive_causes(calls, work):
    found, leads = Counter(), {}
    for index, (start, _, _, device, number) in enumerate(work):
        dry = now = max((w[1] for w in work[:index] if w[3] == device), default=start)
        others = max((w[1] for w in work[:index] if w[3] != device), default=-1)
        if start <= dry:
            continue

        def charge(cause, ns, least=1, name=None, device=device):
            nonlocal now
            if ns >= least:
                found[device, cause, name] += ns
                now += ns

        def until(time, start=start):
            return max(min(time, start) - now, 0)  # noqa: B023

        call = None if number is None else calls[number]
        if call and call[0] > dry and (new := last_wait(calls, call)):
            wait, left = leads.get(device, (None, 0))
            if new != wait and new[0] <= dry <= new[1] + 100 * US * ("cpy" not in new[2]):
                wait, left = new, new[1] - new[0]
            if new[0] < others:
                charge("other_gpu", until(min(new[1], others)), 100 * US)
            if waited := min(until(call[1] if start - call[1] >= 100 * US else start), left):
                charge(WAITS[wait[2]], waited, name=None if "counters" in wait[2] else wait[2])
            leads[device] = wait, left - waited
            if "cpy" in new[2]:
                charge("copy", until(new[1]) - until(new[0]), 25 * US)
        if call:
            charge("host", until(call[0]), 500 * US)
            if "cpy" in call[2]:
                charge("copy", until(call[1]) - until(call[0]), 25 * US)
        queued = max(call[1], dry) if call else dry
        if call and "counters" in call[2]:
            charge("profiler", start - now, 100 * US)
        elif start - max(queued, now) >= 100 * US:
            charge("launch", until(queued))
            charge(
                "other_gpu" if call and others > (queued + start) // 2 else "unknown", start - now
            )
        charge("launch", start - now)
    return found


@pytest.mark.parametrize("seed", range(6))
def test_causes_equal_a_naive_version_and_add_up(seed):
    trace, calls, work = random_job(seed)
    causes = trace.idle_causes()
    rows = causes.select("device", "cause", "call", "idle_ns").rows()
    assert {row[:3]: row[3] for row in rows} == naive_causes(calls, work)
    assert causes["cause"].n_unique() == 7
    for part in (trace, trace.select(start_ns=20 * MS, end_ns=70 * MS)):
        sums = part.idle_causes().group_by("device").agg(pl.sum("idle_ns")).sort("device")
        assert sums.equals(part.gpu_time().select("device", "idle_ns"))


def test_time_in_which_the_host_copies_is_not_a_launch_gap():
    job = Job()
    for _ in range(40):
        job.launch(5 * US)
        job.work(20 * US)
        # Pageable memory is staged by the host, with the GPU idle.
        job.call("cudaMemcpyAsync", job.now + 90 * US)
    trace = job.trace()
    causes = dict(trace.idle_causes().select("cause", "idle_ns").rows())
    assert causes["copy"] == 39 * 90 * US
    assert causes["launch"] < 39 * 25 * US


def test_launch_delays_equal_a_join():
    trace, *_ = random_job(0)
    pairs = trace.kernels.join(trace.api_calls, "correlation", suffix="_call")
    delay = (pl.col("start_ns") - pl.col("end_ns_call")).clip(0)
    expected = pairs.group_by("name").agg(
        count=pl.len(),
        mean_ns=delay.mean(),
        min_ns=delay.min(),
        max_ns=delay.max(),
        mean_call_ns=(pl.col("end_ns_call") - pl.col("start_ns_call")).mean(),
    )
    found = trace.launch_delays().sort("name").rows()
    assert found == list(map(pytest.approx, expected.sort("name").collect().rows()))


def test_a_sync_is_charged_no_more_than_the_lead_that_it_cost():
    job = Job()
    job.launch(2 * MS)
    job.sync()
    job.work(10 * MS)
    job.launch(MS)
    causes = job.trace().idle_causes().select("cause", "call", "idle_ns", "wait_count")
    assert causes.rows() == [
        ("host", None, 8 * MS - 2 * US, None),
        ("sync", "cudaStreamSynchronize", 2 * MS + 4 * US, 1),
        ("launch", None, 5 * US, None),
    ]


@pytest.mark.parametrize("table", ["kernels", "api_calls"])
def test_with_no_correlations_a_gap_goes_with_the_last_call(table):
    job = Job()
    for pause_ns in (300 * US, 5 * MS, 300 * US):
        job.launch(MS)
        job.sync()
        job.work(pause_ns)
    job.launch(MS)
    bare = job.trace(**{table: pl.DataFrame(job.tables[table]).drop("correlation")})
    assert bare.idle_causes().equals(job.trace().idle_causes())
    assert bare.launch_delays().is_empty()


def test_a_call_that_is_listed_twice_counts_once():
    job = Job()
    for _ in range(3):
        job.launch(MS)
        job.sync()
        job.work(300 * US)
        job.copy("h2d", MIB)
    calls = pl.DataFrame(job.tables["api_calls"])
    inner = calls.with_columns(pl.col("start_ns") + 9, pl.col("end_ns") - 9, pl.col("name") + "_v1")
    doubled = job.trace(api_calls=pl.concat([calls, inner]))
    assert doubled.idle_causes().equals(job.trace().idle_causes())


def test_with_no_calls_only_short_gaps_have_a_cause():
    kernels = {"start_ns": [0, 20, 9 * MS], "end_ns": [10, 30, 10 * MS], "name": ["k"] * 3}
    trace = gpuscope.from_frames(kernels=kernels)
    assert trace.idle_causes()["cause", "idle_ns"].rows() == [
        ("unknown", 9 * MS - 30),
        ("launch", 10),
    ]
    assert trace.launch_delays().is_empty()


@pytest.mark.parametrize("seed", range(3))
def test_the_exposed_time_of_copies_equals_a_naive_version(seed):
    trace, _, work = random_job(seed)
    expected = Counter()
    for index, (start, end, kind, device, _) in enumerate(work):
        if kind in ("h2d", "d2h"):
            start = max([start, *(w[1] for w in work[:index] if w[3] == device)])
            after = next((w for w in work[index + 1 :] if w[3] == device), None)
            end = min(end, after[0]) if after and after[2] in "ab" else end
            expected[kind] += max(end - start, 0)
    found = trace._handle.frame("host_copies").group_by("kind").agg(pl.sum("exposed_ns"))
    assert dict(found.rows()) == expected


def test_uploads_go_with_the_next_kernels_and_downloads_with_the_last():
    job = Job()
    for name, uploads, launches, downloads in [("a", 2, 1, 1), ("b", 1, 2, 3), ("long", 1, 9, 1)]:
        for _ in range(uploads):
            job.copy("h2d", MIB)
        for _ in range(launches):
            job.launch(MS, name)
        for _ in range(downloads):
            job.copy("d2h", MIB)
    found = job.trace()._handle.frame("surrounded_kernels")
    assert found["name", "count", "kernel_ns"].rows() == [("a", 3, MS), ("b", 4, 2 * MS)]
