"""The cache, the limits, progress and interruption."""

import os
import resource
import signal
from concurrent.futures import ThreadPoolExecutor

import polars as pl
import pytest

import gpuscope
from gpuscope import _core
from gpuscope._engine import handle  # noqa: F401 (it turns the cache on)
from gpuscope._engine import limits as _resources


def write(path, took):
    gpuscope.from_frames(kernels={"start_ns": [0, 50], "end_ns": [took, 51], "name": [*"ab"]}).save(
        path
    )
    return path


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.delenv("GPUSCOPE_NO_CACHE")
    monkeypatch.setenv("GPUSCOPE_CACHE_DIR", str(tmp_path / "cache"))
    _core.enable_cache("", least_ms=0)
    yield tmp_path / "cache"
    _core.enable_cache("", least_ms=30)


@pytest.fixture
def total(cache):
    """The kernels' total time, and whether it had to be computed, which writes a new entry."""

    def look(path, **selection):
        entries = {entry.stat().st_ino for entry in cache.glob("*")}
        found = gpuscope.load(path, **selection).kernel_summary()["total_ns"].sum()
        return found, not entries or entries != {entry.stat().st_ino for entry in cache.glob("*")}

    return look


def test_a_second_look_is_served_until_the_trace_or_the_selection_changes(cache, total, tmp_path):
    path = write(tmp_path / "t.bin", 10)
    assert [total(path), total(path), total(path, end_ns=20)] == [
        (11, True),
        (11, False),
        (10, True),
    ]
    before = path.stat()
    path.write_bytes(write(tmp_path / "other.bin", 20).read_bytes())
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert total(path) == (21, True)


def test_a_damaged_or_deleted_or_unwritable_cache_is_a_miss(cache, total, tmp_path, monkeypatch):
    path = write(tmp_path / "t.bin", 10)
    total(path)
    (entry,) = cache.iterdir()
    entry.write_bytes(entry.read_bytes()[:-20] + bytes(20))
    assert [total(path), total(path)] == [(11, True), (11, False)]
    entry.unlink()
    cache.rmdir()
    assert total(path) == (11, True)
    monkeypatch.setenv("GPUSCOPE_CACHE_DIR", str(path / "not a folder"))
    assert [total(path)[0], total(path)[0]] == [11, 11]


def test_the_cache_can_be_turned_off(cache, total, tmp_path, monkeypatch):
    monkeypatch.setenv("GPUSCOPE_NO_CACHE", "1")
    assert total(write(tmp_path / "t.bin", 10)) == (11, True)
    assert not cache.exists()


def test_many_users_can_fill_the_cache_at_once(cache, tmp_path):
    path = write(tmp_path / "t.bin", 10)
    with ThreadPoolExecutor(8) as pool:
        totals = pool.map(
            lambda _: gpuscope.load(path).kernel_summary()["total_ns"].sum(), range(64)
        )
        assert set(totals) == {11}
    assert len(list(cache.iterdir())) == 1


def test_missing_stacks_are_told_without_a_pass_since_an_error_is_not_cached():
    spans = {"start_ns": [0, 10], "end_ns": [5, 15], "correlation": [1, 2]}
    calls = spans | {"name": ["cudaLaunchKernel"] * 2}
    kernels = {"start_ns": [20], "end_ns": [30], "name": ["k"], "correlation": [2]}
    trace = gpuscope.from_frames(kernels=kernels, api_calls=calls)
    with pytest.raises(gpuscope.MissingDataError, match="stacks"):
        trace.host_stalls()
    assert "untimed-launches" not in trace.known_diagnostics()["code"]
    trace.gpu_time()
    assert "untimed-launches" in trace.known_diagnostics()["code"]


def test_a_result_from_the_cache_brings_its_diagnostics(cache, tmp_path):
    kernels = {"start_ns": [0, 0], "end_ns": [5, 5], "name": ["ncclA", "ncclB"], "rank": [0, 1]}
    gpuscope.from_frames(kernels=kernels).save(tmp_path / "t.bin")
    for _ in range(2):
        trace = gpuscope.load(tmp_path / "t.bin")
        trace.rank_summary()
        assert "unmatched-collective" in trace.known_diagnostics()["code"]


@pytest.fixture
def limits():
    yield gpuscope.set_limits
    gpuscope.set_limits()


@pytest.fixture(scope="module")
def long_work(tmp_path_factory):
    """Work that never ends unless it is stopped, in passes long enough to be watched."""
    start = pl.int_range(3_000_000).hash(1).cast(pl.Int64, wrap_numerical=True) % 2**40
    trace = gpuscope.from_frames(
        kernels=pl.select(start_ns=start, end_ns=start + 9, name=pl.lit("k"))
    )

    def work():
        for n in range(200):
            trace.select(start_ns=n).gpu_time()  # A new selection remembers no result.

    return work


def test_ctrl_c_stops_the_core_in_the_middle_of_a_pass(long_work, request):
    # A shell starts a background job with this signal ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    seen = []

    def watch(done, total):
        seen.append(done <= total)
        signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt), gpuscope.watch_progress(watch):
        long_work()
    assert seen == [True]


def test_work_over_the_memory_limit_stops_with_advice(long_work, limits, monkeypatch):
    limits(memory_bytes=1 << 30)
    monkeypatch.setattr(_resources, "_held_bytes", lambda: 2 << 30)
    with pytest.raises(gpuscope.MemoryLimitError, match="1,024 MiB"):
        long_work()


def test_threads_follow_the_cpus_and_the_memory(limits, monkeypatch):
    monkeypatch.setattr(_resources._core, "available_cpus", lambda: 96)
    monkeypatch.setattr(_resources, "cgroup_memory_limits", lambda: [64 << 30])
    counts = []
    for asked in ({}, {"memory_bytes": 512 << 20}, {"threads": 20}):
        limits(**asked)
        counts.append(_resources.thread_count())
    assert counts == [8, 3, 20]
    with pytest.raises(gpuscope.UsageError, match="threads"):
        limits(threads=0)


def test_cgroup_limits_are_found_in_both_versions(tmp_path):
    files = {
        "proc/self/cgroup": "0::/user.slice/job\n4:memory:/slurm\n3:cpu:/slurm\n",
        "sys/fs/cgroup/user.slice/job/memory.max": "max\n",
        "sys/fs/cgroup/user.slice/memory.max": "4000\n",
        "sys/fs/cgroup/memory/slurm/memory.limit_in_bytes": "3000\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(_resources.cgroup_memory_limits(tmp_path)) == [4000, 3000]


def test_a_job_may_have_more_files_than_the_soft_limit(tmp_path):
    for rank in range(300):
        write(tmp_path / f"{rank}.bin", 1000 * rank)
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, before[1]))
    try:
        assert gpuscope.load(tmp_path).ranks == list(range(300))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


def test_a_quick_result_is_not_kept(cache, total, tmp_path):
    _core.enable_cache("", least_ms=10**6)
    assert total(write(tmp_path / "t.bin", 10)) == (11, True)
    assert not cache.exists()
