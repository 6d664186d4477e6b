"""The collector on a real GPU. record.py runs the jobs, and these check what they left."""

import signal

import polars as pl
import pytest

import gpuscope

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.filterwarnings("ignore::gpuscope.DamagedTraceWarning"),
]

MIB = 1 << 20


def rows(table, *columns):
    return table.lazy().select(columns).collect().rows()


def counts(table, column="name"):
    return dict(table.group_by(column).len().collect().rows())


def named(trace, part):
    return trace.kernels.filter(pl.col("name").str.contains(part)).collect()


def warnings(trace):
    return set(trace.known_diagnostics().filter(pl.col("severity") != "info")["code"])


def assert_each_kernel_has_one_launch(trace):
    calls = trace.api_calls.group_by("rank", "correlation").len()
    joined = trace.kernels.join(calls, on=["rank", "correlation"], how="left")
    assert set(joined.collect()["len"]) == {1}


def resident_mb(done):
    return [float(line.split()[1]) for line in done.stdout.splitlines()]


@pytest.mark.parametrize("name", ["known", "eager"])
def test_kernel_counts_and_names_equal_those_of_cupti_python(job, name):
    trace = job(name).trace
    assert counts(trace.kernels, "raw_name") == job(f"{name}_counted").said
    assert_each_kernel_has_one_launch(trace)
    assert warnings(trace) == set()


def test_a_known_program(job):
    trace = job("known").trace
    assert counts(trace.kernels) == {
        "fill(float*)": 1000,
        "void scale<2>(float*)": 70,
        "cooperative()": 1,
        "in_graph(float*)": 15,
        "spin(long long)": 4,
    }
    shape = ["grid_x", "grid_y", "grid_z", "block_x", "shared_memory_bytes", "graph"]
    assert set(rows(named(trace, "fill"), *shape)) == {(2, 3, 4, 128, 256, None)}
    assert named(trace, "in_graph")["graph"].null_count() == 0
    assert rows(trace.copies, "kind", "size_bytes", "pageable") == [
        ("h2d", MIB, False),
        ("d2h", 4096, True),
        ("d2d", 2 * MIB, False),
        ("set", 3 * MIB, None),
    ]
    assert counts(trace.ranges) == {"work": 1}


def test_kernels_on_two_streams_still_overlap(job):
    first, second, *_ = named(job("known").trace, "spin").sort("start_ns").to_dicts()
    assert second["start_ns"] < first["end_ns"]


def test_driver_level_peak_is_exact(job):
    trace = job("known").trace
    peak = (64 + 100 + 5) * MIB + 3
    summary = trace.memory_summary()
    assert rows(summary, "peak_requested_bytes", "final_requested_bytes") == [(peak, 64 * MIB)]
    assert set(trace.memory_events.filter(action="alloc").collect()["library"]) == {"known"}


def test_pytorchs_segments_are_the_drivers_allocations(job):
    done = job("eager")
    events = done.trace.memory_events.filter(layer="driver", library="libc10_cuda.so")
    assert events.collect()["size_bytes"].sum() == done.said["peak_reserved_bytes"]
    assert counts(done.trace.ranges).items() >= {"step": 20, "nvtx step": 20}.items()


def test_total_energy_is_within_a_percent_of_the_counter(job):
    done = job("energy")
    [total_j] = done.trace.energy_summary()["total_j"]
    assert total_j == pytest.approx(done.said["energy_j"], rel=0.01)


def test_training_takes_at_most_ten_bytes_a_launch(job):
    done = job("gpt2")
    assert done.path.stat().st_size / done.trace.row_counts()["kernels"] <= 10


@pytest.mark.parametrize(
    ("name", "status", "kernel", "by_rank"),
    [
        ("compiled", 0, "triton_poi_fused_add_relu_sin", [7]),
        ("graphs", 0, "sin_kernel", [22]),
        ("loader", 0, "sin_kernel", [9]),
        ("torchrun", 0, "sin_kernel", [10, 11]),
        ("forked", 0, "sin_kernel", [3, 4]),
        ("hard_exit", 5, "sin_kernel", [13]),
        ("out_of_memory", 1, "sin_kernel", [13]),
        ("jax", 0, "add", [12]),
        ("cupy", 0, "cupy_sin", [12]),
    ],
)
def test_frameworks_and_endings(job, name, status, kernel, by_rank):
    trace = job(name, status).trace
    found = named(trace, kernel)
    if name == "compiled":
        # Inductor's first call times the kernel's variants.
        assert found.height >= 7
    else:
        assert sorted(found.group_by("rank").len()["len"]) == by_rank
    assert len(trace.ranks) == len(by_rank)
    assert_each_kernel_has_one_launch(trace)
    assert warnings(trace) == set()


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_a_kill_costs_at_most_two_seconds(job, number):
    done = job(number.name, -number)
    assert int(done.stdout) - done.trace.kernels.collect()["end_ns"].max() < 2e9


def test_the_jobs_own_profiler_works(job):
    torch, jax = job("profiler"), job("jax_profiler")
    assert torch.said == {"kernels": 9, "launches": 9}
    assert named(torch.trace, "sin_kernel").height == 5
    assert jax.said == {"has_kernels": True}
    assert named(jax.trace, "add").height == 12
    assert warnings(torch.trace) == warnings(jax.trace) == {"stepped-aside"}


def test_a_profiler_that_starts_before_cuda_works(job):
    done = job("counted_first")
    assert done.said == job("known_counted").said
    assert "another profiler" in done.stderr


def test_blocks_before_and_after_the_jobs_own_profiler(job, recordings):
    assert job("blocks").said == {"kernels": 9, "launches": 9}
    for name in ("first", "second", "third"):
        trace = gpuscope.load(recordings / f"blocks-{name}.bin")
        assert named(trace, "sin_kernel").height == 6
        assert_each_kernel_has_one_launch(trace)
        [(start, end)] = rows(trace.ranges.filter(kind="annotation"), "start_ns", "end_ns")
        assert trace.api_calls.collect()["start_ns"].is_between(start, end).all()


def test_delay_and_duration(job):
    trace = job("window").trace
    starts = trace.kernels.collect()["start_ns"]
    assert 0 < starts.max() - starts.min() <= 1e9
    assert_each_kernel_has_one_launch(trace)


@pytest.mark.filterwarnings("ignore::gpuscope.DamagedTraceWarning")
@pytest.mark.parametrize(("name", "status"), [("known", 0), ("profiler", 0), ("SIGKILL", -9)])
def test_coverage_holds_every_kernel(job, name, status):
    trace = job(name, status).trace
    covered, kernels = trace.coverage.collect(), trace.kernels.collect()
    assert covered["start_ns"].min() <= kernels["start_ns"].min()
    assert covered["end_ns"].max() >= kernels["end_ns"].max()


def test_sensors_only_and_doctor(job):
    assert len(counts(job("sensors").trace.sensors, "sensor")) == 12
    assert "can record kernels, memory and energy" in job("doctor").stdout


def test_millions_of_launches_lose_nothing_in_flat_memory(job):
    done = job("long_storm")
    found = done.trace.row_counts()
    launches = sum(map(int, done.stdin.split()))
    assert (found["kernels"], found["api_calls"]) == (launches, launches + 20)
    assert warnings(done.trace) == set()
    resident = resident_mb(done)
    assert max(resident) - max(resident_mb(job("plain_storm"))) < 150
    assert max(resident[10:]) - max(resident[:10]) < 5


def test_memory_is_flat_with_tensors_too(job):
    done = job("long_torch")
    assert warnings(done.trace) == set()
    assert done.trace.row_counts()["memory_events"] > 1_000_000
    # It swings by 10 MB as chunks fill and are sealed. A leak would raise its floor.
    resident = resident_mb(done)
    assert min(resident[5:]) - min(resident[:5]) < 5
