"""What `gpuscope record` puts in a trace, with the real collector over stand-in libraries."""

import inspect
import json
import sys

import polars as pl
import pytest
import standins
from standins import record

import gpuscope

EVERYTHING = """
gpu.start()
gpu.alloc(0x1000, 4096)
gpu.alloc(0x8000, 64, kind=gpu.PINNED)
gpu.alloc(0xF000, 8, kind=gpu.STATIC)
gpu.alloc(0x9000, 100, pool_bytes=1 << 25)
with gpuscope.recording.range("outer"), gpuscope.recording.range("inner"):
    gpu.launch("_Z4axpyPf", 300, ns=2500)
    gpu.launch("gemm", 2, runtime=False, graph=9)
gpu.copy(10), gpu.copy(20, direction=2, pinned=True), gpu.copy(30, direction=10, pinned=True)
gpu.memset(40)
gpu.synchronize()
gpu.free(0x9000, 100, pool_bytes=1 << 25), gpu.trim_pool(0), gpu.free(0x1000, 4096)
print(os.getpid())
"""


def rows(table, *columns):
    return table.select(columns).collect().rows()


def counts(table):
    return dict(table.group_by("name").len().collect().rows())


def codes(trace):
    return dict(rows(trace.diagnostics, "code", "count"))


def facts(trace):
    return dict(rows(trace.metadata, "key", "value"))


@pytest.fixture(scope="module")
def everything(tmp_path_factory):
    path = tmp_path_factory.mktemp("everything") / "trace.bin"
    done = record("import gpuscope.recording" + EVERYTHING, path)
    assert done.returncode == 0, done.stderr
    return gpuscope.load(path), done


def test_kernels_have_every_field(everything):
    trace, _ = everything
    assert counts(trace.kernels) == {"axpy(float*)": 300, "gemm": 2}
    first, *_, last = trace.kernels.collect().sort("start_ns").to_dicts()
    assert first["end_ns"] - first["start_ns"] == 2500
    shape = [first[f"{part}_{axis}"] for part in ("grid", "block") for axis in "xyz"]
    assert shape == [1, 2, 3, 32, 4, 5]
    assert (first["registers"], first["shared_memory_bytes"], first["stream"]) == (40, 1024, 7)
    assert (first["graph"], last["graph"]) == (None, 9)


def test_a_launch_is_one_call_under_its_plain_name(everything):
    trace, done = everything
    assert counts(trace.api_calls) == {
        "cudaLaunchKernel": 300,
        "cuLaunchKernel": 2,
        "cudaMalloc": 4,
        "cudaDeviceSynchronize": 1,
    }
    launched = trace.kernels.join(trace.api_calls, on="correlation")
    assert rows(launched, "thread") == [(int(done.stdout),)] * 302


def test_copies(everything):
    assert rows(everything[0].copies, "kind", "size_bytes", "pageable", "graph") == [
        ("h2d", 10, True, None),
        ("d2h", 20, False, None),
        ("p2p", 30, False, None),
        ("set", 40, None, None),
    ]


def test_driver_memory(everything):
    events = everything[0].memory_events
    columns = ["action", "size_bytes", "layer", "device", "pool", "total_reserved_bytes"]
    assert rows(events, *columns) == [
        ("alloc", 4096, "driver", 0, None, None),
        ("alloc", 64, "host", None, None, None),
        ("alloc", 100, "driver", 0, 1, 1 << 25),
        ("free", 100, "driver", 0, 1, 1 << 25),
        ("pool_resize", None, "driver", 0, 1, 0),
        ("free", 4096, "driver", 0, None, None),
    ]
    library, stack = rows(events, "library", "stack")[0]
    assert library == "libnccl.so.2"
    assert ("alloc",) in rows(everything[0].stacks.filter(stack=stack), "function")


def test_ranges_nest_around_their_launches(everything):
    trace, done = everything
    thread = int(done.stdout)
    assert rows(trace.ranges, "name", "depth", "thread") == [
        ("outer", 0, thread),
        ("inner", 1, thread),
    ]
    start, end = rows(trace.ranges, "start_ns", "end_ns")[1]
    inside = trace.api_calls.filter(pl.col("start_ns").is_between(start, end))
    assert sum(counts(inside).values()) == 302


def test_devices_metadata_and_last_words(everything):
    trace, done = everything
    columns = ["device", "name", "sm_count", "bandwidth_bytes_per_s", "power_limit_w"]
    assert rows(trace.devices, *columns) == [(0, "Stand-in 0", 132, 3_352_320_000_000, 700.0)]
    expected = {"pid": done.stdout.strip(), "cupti_version": "13.0", "driver_version": "580.0"}
    assert expected.items() <= facts(trace).items()
    assert rows(trace.diagnostics.filter(pl.col("severity") != "info"), "message") == []
    assert done.stderr.startswith("gpuscope: wrote ")
    assert done.stderr.count("\n") == 1


def test_sensors_are_those_of_the_used_gpu_and_enclose_its_kernels(tmp_path):
    path = tmp_path / "trace.bin"
    record("gpu.start(); gpu.launch(ns=300_000_000, device=1); gpu.synchronize()", path)
    trace = gpuscope.load(path)
    sensors = trace.sensors.collect()
    assert sensors["device"].unique().to_list() == [1]
    steady = sensors.filter(pl.col("sensor") != "energy_j").select("sensor", "value").unique()
    assert sorted(steady.rows()) == [
        ("memory_clock_mhz", 2619),
        ("memory_used_bytes", 1000),
        ("memory_utilization_pct", 30),
        ("power_average_w", 200),
        ("power_instant_w", 200),
        ("power_sample_w", 200),
        ("process_count", 1),
        ("sm_clock_mhz", 1980),
        ("sm_utilization_pct", 90),
        ("temperature_c", 45),
        ("throttle_reasons", 4),
    ]
    [(start, end)] = rows(trace.kernels, "start_ns", "end_ns")
    counter = sensors.filter(sensor="energy_j")["time_ns"]
    assert counter.min() < start
    assert counter.max() > end + 100_000_000
    assert set(sensors.filter(sensor="power_sample_w")["time_ns"].diff().drop_nulls()) == {
        20_000_000
    }


@pytest.mark.parametrize("refused", [0, 4])
def test_activity_is_read_where_the_driver_gives_it(tmp_path, refused):
    job = "gpu.start(); gpu.launch(); time.sleep(1.3)"
    done = record(job, tmp_path / "t.bin", "--activity", STANDIN_GPM_ERROR=refused)
    sensors = gpuscope.load(tmp_path / "t.bin").sensors
    read = sensors.filter(pl.col("sensor").str.contains("active")).select("sensor", "value")
    due = {("sm_active_pct", 10), ("tensor_active_pct", 40), ("dram_active_pct", 90)}
    assert set(read.collect().rows()) == (set() if refused else due)
    assert done.stderr.count("gpuscope:") == 1


def test_a_sensor_that_the_card_lacks_is_absent(tmp_path):
    record("gpu.start(); gpu.launch()", tmp_path / "trace.bin", STANDIN_COARSE_SENSORS=1)
    sensors = set(gpuscope.load(tmp_path / "trace.bin").sensors.collect()["sensor"])
    assert {name for name in sensors if name.endswith(("_w", "_j"))} == {"power_average_w"}
    assert {"memory_used_bytes", "temperature_c"} <= sensors


def test_a_superchip_has_no_counter_and_a_mig_board_is_marked(tmp_path, everything):
    record("gpu.start(); gpu.launch()", tmp_path / "trace.bin", STANDIN_C2C=1, STANDIN_MIG=1)
    trace = gpuscope.load(tmp_path / "trace.bin")
    assert {"energy_j", "power_instant_w"} & set(trace.sensors.collect()["sensor"]) == {
        "power_instant_w"
    }
    assert rows(trace.metadata.filter(key="mig"), "device", "value") == [(0, "1")]
    assert "mig" not in facts(everything[0])


@pytest.mark.parametrize(
    "env",
    [
        {"STANDIN_CUPTI_VERSION": 130600},
        {"STANDIN_CUPTI_VERSION": 140000, "STANDIN_RECORD_GROWTH": 8},
    ],
)
def test_a_later_cupti_is_read(tmp_path, env):
    record("gpu.start(); gpu.launch()", tmp_path / "trace.bin", **env)
    assert counts(gpuscope.load(tmp_path / "trace.bin").kernels) == {"kernel": 1}


@pytest.mark.parametrize("flags", [[], ["--continuous"]])
def test_threads_share_a_buffer_since_flushing_their_own_corrupts_memory(tmp_path, flags):
    job = """
    import ctypes
    gpu.start()
    for _ in range(80):
        with gpuscope.range("step"): gpu.launch()
    print(ctypes.c_int.in_dll(ctypes.CDLL("libcupti.so.13"), "standin_per_thread").value)
    """
    assert record(job, tmp_path / "trace.bin", *flags).stdout == "0\n"


def test_the_cupti_that_can_crash_in_a_flush_is_not_flushed_while_the_job_runs(tmp_path):
    job = """
    import ctypes
    gpu.start(), gpu.launch(), time.sleep(0.3)
    print(ctypes.c_int.in_dll(ctypes.CDLL("libcupti.so.13"), "standin_flushes").value)
    """
    done = record(job, tmp_path / "trace.bin", "--counters", STANDIN_CUPTI_VERSION=130000)
    assert done.stdout == "0\n"
    assert "no-counters" in codes(gpuscope.load(tmp_path / "trace.bin"))


@pytest.mark.parametrize(("version", "doubted"), [(130100, True), (130101, False)])
def test_graphs_that_cupti_gets_wrong_have_a_diagnostic(tmp_path, version, doubted):
    job = f"""
    gpu.start()
    for flags in (1, 4):
        with gpuscope.record(f"{tmp_path}/{{flags}}.bin"):
            gpu.instantiate_graph(flags), gpu.launch(graph=9)
    """
    standins.run(standins.python(job), STANDIN_CUPTI_VERSION=version)
    first, second = (set(codes(gpuscope.load(tmp_path / f"{flags}.bin"))) for flags in (1, 4))
    assert not first & {"device-graphs", "graph-correlation"}
    assert ("device-graphs" in second, "graph-correlation" in second) == (True, doubted)


@pytest.mark.parametrize(
    ("order", "name"), [("FASTEST_FIRST", "Stand-in 0"), ("PCI_BUS_ID", "Stand-in 1")]
)
def test_cudas_number_for_a_gpu_is_not_taken_for_nvmls(tmp_path, order, name):
    env = {"CUDA_VISIBLE_DEVICES": 0, "CUDA_DEVICE_ORDER": order}
    record(["true"], tmp_path / "trace.bin", "--sensors-only", **env)
    assert rows(gpuscope.load(tmp_path / "trace.bin").devices, "name") == [(name,)]
    # This is how `tune` and `bench` choose.
    job = """
    from gpuscope._common.nvml import Gpu, Nvml
    nvml = Nvml()
    print([(Gpu(nvml, it).name(), Gpu(nvml, it).joules()) for it in nvml.choose(None)])
    """
    assert (
        standins.run(standins.python(job), STANDIN_C2C=1, **env).stdout == f"[('{name}', None)]\n"
    )


def test_a_mig_instance_is_not_taken_for_its_board():
    job = "from gpuscope._common.nvml import Nvml; Nvml().choose(None)"
    done = standins.run(standins.python(job), CUDA_VISIBLE_DEVICES="MIG-a0a0")
    assert "UsageError: a MIG instance shares" in done.stderr


@pytest.mark.parametrize("flags", [[], ["--sensors-only"]])
def test_secrets_in_the_command_are_masked(tmp_path, flags):
    secrets = [
        "--password",
        "hush1 hush2",
        "WANDB_API_KEY=hush3",
        "postgres://u:hush4@db",
        "--lr=3",
    ]
    record([*standins.python("gpu.start()"), *secrets], tmp_path / "trace.bin", *flags)
    command = facts(gpuscope.load(tmp_path / "trace.bin"))["command"]
    assert ("hush" in command, command.endswith("@db --lr=3")) == (False, True), command


def test_the_keywords_of_a_block_are_in_the_table_of_options():
    from gpuscope.recording._options import Options

    keywords = inspect.unwrap(gpuscope.record).__kwdefaults__.copy()
    del keywords["force"]
    assert Options(**keywords) == Options()


def test_cupti_12_0_gives_the_same_calls_and_no_library(tmp_path):
    old = {"GPUSCOPE_CUPTI": standins.folder() / "old/libcupti.so.12", "STANDIN_CUPTI_VERSION": 18}
    record("gpu.start(); gpu.launch(count=5); gpu.alloc(16, 16)", tmp_path / "trace.bin", **old)
    trace = gpuscope.load(tmp_path / "trace.bin")
    assert counts(trace.api_calls) == {"cudaLaunchKernel": 5, "cudaMalloc": 1}
    assert rows(trace.memory_events, "library") == [(None,)]


def test_cupti_is_found_in_the_packages_of_the_job(tmp_path):
    packages = tmp_path / "env/lib/python3.12/site-packages/nvidia/cuda_cupti"
    packages.mkdir(parents=True)
    (packages / "lib").symlink_to(standins.folder() / "old")
    driver = tmp_path / "driver"
    driver.mkdir()
    for name in ("libcuda.so.1", "libnvidia-ml.so.1"):
        (driver / name).symlink_to(standins.folder() / name)
    env = {"VIRTUAL_ENV": tmp_path / "env", "GPUSCOPE_CUPTI": "", "LD_LIBRARY_PATH": driver}
    job = "gpu.start(); gpu.launch(); print(open('/proc/self/maps').read())"
    done = record(job, tmp_path / "trace.bin", STANDIN_CUDA_VERSION=12090, **env)
    assert "old/libcupti.so.12" in done.stdout
    assert counts(gpuscope.load(tmp_path / "trace.bin").kernels) == {"kernel": 1}


def test_cuptis_own_losses_are_counted(tmp_path):
    job = "gpu.start(); gpu.launch('done'); gpu.launch('endless', ns=10**12)"
    record(job, tmp_path / "trace.bin", STANDIN_DROPPED=17)
    trace = gpuscope.load(tmp_path / "trace.bin")
    assert counts(trace.kernels) == {"done": 1}
    assert {"cupti-dropped": 17, "untimed-work": 1}.items() <= codes(trace).items()


def test_delay_and_duration_select_a_window_and_carry_live_memory(tmp_path):
    job = """
    start, end = (int(os.environ[f"GPUSCOPE_{edge}_NS"]) for edge in ("START", "END"))
    print(start, end)
    gpu.start()
    gpu.alloc(1, 100), gpu.alloc(2, 200), gpu.free(2, 200)
    while time.time_ns() < end + 100_000_000:
        gpu.launch(ns=1_000_000), gpu.synchronize()
    gpu.free(1, 100)
    """
    done = record(job, tmp_path / "trace.bin", "--delay", "2", "--duration", "700ms")
    start, end = map(int, done.stdout.split())
    assert end - start == 700_000_000
    trace = gpuscope.load(tmp_path / "trace.bin")
    starts = trace.kernels.collect()["start_ns"]
    assert counts(trace.api_calls)["cudaLaunchKernel"] == pytest.approx(len(starts), abs=2)
    assert start <= starts.min() < starts.max() <= end
    assert rows(trace.memory_events, "time_ns", "action", "size_bytes") == [(start, "alloc", 100)]
    assert rows(trace.sensors.filter(sensor="energy_j"), "time_ns")
    assert rows(trace.diagnostics.filter(code="untimed-work"), "count") == []


def test_sensors_only_measures_any_command_and_takes_marks(tmp_path):
    spans = standins.python("from gpuscope.recording import range\nwith range('span'): pass")
    script = 'echo "warm up" > "$GPUSCOPE_MARKS"; "$@"; echo "[$CUDA_INJECTION64_PATH]"; exit 4'
    job = ["sh", "-c", script, "sh", *spans]
    done = record(job, tmp_path / "trace.bin", "--sensors-only", CUDA_VISIBLE_DEVICES="GPU-a1a1")
    assert (done.returncode, done.stdout) == (4, "[]\n")
    trace = gpuscope.load(tmp_path / "trace.bin")
    assert rows(trace.devices, "device", "name") == [(0, "Stand-in 1")]
    assert rows(trace.ranges, "name", pl.col("end_ns") > pl.col("start_ns")) == [
        ("warm up", False),
        ("span", True),
    ]
    counter = trace.sensors.filter(sensor="energy_j").collect()["time_ns"]
    assert counter.min() < int(facts(trace)["job_start_ns"])
    assert counter.max() > int(facts(trace)["job_end_ns"])
    assert facts(trace)["command"].startswith("sh -c ")


BLOCKS = """
from gpuscope.recording import range, record
gpu.start()
gpu.launch("outside")
for name in ("first", "second"):
    with record(f"{sys.argv[1]}/{name}.bin"), range(name):
        gpu.launch(name, 3, ns=50_000_000)
    gpu.launch("outside")
assert not {"polars", "textual", "rich"} & set(sys.modules)
"""


def test_a_process_records_block_after_block(tmp_path):
    done = standins.run([*standins.python(BLOCKS), tmp_path])
    assert (done.returncode, done.stderr) == (0, "")
    for name in ("first", "second"):
        trace = gpuscope.load(tmp_path / f"{name}.bin")
        assert counts(trace.kernels) == {name: 3}
        assert counts(trace.api_calls) == {"cudaLaunchKernel": 3}
        assert counts(trace.ranges) == {name: 1}
        assert rows(trace.sensors.filter(sensor="energy_j"), "value")
    again = standins.run([*standins.python(BLOCKS), tmp_path])
    assert "first.bin exists: pass force=True" in again.stderr


def test_a_block_under_the_launcher_joins_its_trace(tmp_path):
    done = record([*standins.python(BLOCKS), tmp_path], tmp_path / "trace.bin")
    assert "first.bin is not written" in done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["trace.bin"]
    kernels = gpuscope.load(tmp_path / "trace.bin").kernels
    assert counts(kernels) == {"first": 3, "second": 3, "outside": 3}


def test_a_block_that_raises_keeps_its_trace_and_blocks_do_not_nest(tmp_path):
    job = """
    from gpuscope.recording import record
    with record(sys.argv[1]):
        gpu.start(), gpu.launch()
        with record(sys.argv[1] + "2"):
            pass
    """
    done = standins.run([*standins.python(job), tmp_path / "trace.bin"])
    assert "UsageError: gpuscope.record() is running already" in done.stderr
    assert counts(gpuscope.load(tmp_path / "trace.bin").kernels) == {"kernel": 1}


def test_the_launcher_imports_no_heavy_library(tmp_path):
    command = standins.recorded(["true"], tmp_path / "trace.bin")
    done = standins.run([sys.executable, "-X", "importtime", *command[1:]])
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "gpuscope.recording._job" in imported
    assert not imported & {"polars", "textual", "rich", "gpuscope._core"}


@pytest.mark.parametrize(
    ("env", "verdict"),
    [
        ({}, "can record kernels, memory and energy"),
        ({"STANDIN_NVML_ERROR": 9}, "kernels and memory, but not energy"),
        ({"STANDIN_CUPTI_VERSION": 140000}, "only power and energy"),
    ],
)
def test_doctor_says_what_can_be_recorded(env, verdict):
    done = standins.run([sys.executable, "-m", "gpuscope", "doctor"], **env)
    assert done.returncode == 0
    assert verdict in done.stdout


def test_doctor_in_json_gives_advice_for_what_fails():
    command = [sys.executable, "-m", "gpuscope", "doctor", "--format", "json"]
    checks = json.loads(standins.run(command, GPUSCOPE_CUPTI="/absent.so").stdout)["checks"]
    [failed] = [check for check in checks if not check["ok"] and check["subject"] != "sanitizer"]
    assert "/absent.so" in failed["detail"]
    assert "--sensors-only" in failed["advice"]
