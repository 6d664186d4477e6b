"""`gpuscope record --counters`, with the real collector over a stand-in range profiler."""

import json
import re
import subprocess
import sys

import polars as pl
import pytest
import standins
from test_record import codes, counts, rows
from test_standin_layouts import HEADERS, SOURCE, constants, header, includes

import gpuscope

DRAM = "dram__bytes_read.sum"
FLOPS = "smsp__sass_thread_inst_executed_op_ffma_pred_on.sum"
TENSOR = "sm__ops_path_tensor_src_fp16.sum"
JOB = """
import ctypes
gpu.start()
for step in range(20):
    gpu.launch("_Z4axpyPf", ns=2000)
    gpu.launch("gemm", ns=3000)
    gpu.launch("ncclDevKernel_AllReduce")
    gpu.launch("alternating", ns=[1000, 5000][step % 2])
    gpu.launch("growing", ns=1000 * (step + 1))
gpu.launch("once")
gpu.capture(True), gpu.launch("captured", 3), gpu.capture(False)
gpu.launch("after", 2)
gpu.synchronize()
assert not ctypes.CDLL("libcupti.so.13").profiler_is_enabled()
"""


def record(job, folder, *flags, **env):
    done = standins.record(job, folder / "trace.bin", "--counters", *flags, **env)
    assert done.returncode == 0, done.stderr
    return gpuscope.load(folder / "trace.bin"), done.stderr


def values(trace, name, metric):
    found = trace.counters.filter(name=name, metric=metric).sort("launch")
    return found.collect()["value"].to_list()


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    return record(JOB, tmp_path_factory.mktemp("counted"))[0]


def test_a_kernel_gets_its_metrics_in_base_units(trace):
    assert values(trace, "axpy(float*)", "gpu__time_duration.sum") == [2000]
    for metric in (DRAM, FLOPS):
        assert values(trace, "axpy(float*)", metric) == [2000 * len(metric)]
    units = dict(rows(trace.counters, "metric", "unit"))
    assert (units[DRAM], units[FLOPS], units["gpu__time_duration.sum"]) == ("byte", "inst", "ns")
    assert trace.counters.select("launch", "metric").collect().is_unique().all()


def test_each_value_names_the_launch_that_gave_it(trace):
    joined = trace.counters.join(trace.kernels, "correlation", "left").collect()
    assert (joined["name"] == joined["name_right"]).all(ignore_nulls=False)
    assert (joined["device"] == joined["device_right"]).all(ignore_nulls=False)


def test_tensor_operations_are_added_up_from_their_parts_only_where_there_are_any(trace):
    parts = ["hgmma_src_fp16", "hmma_src_fp16_dst_fp16", "hmma_src_fp16_dst_fp32"]
    each = sum(3000 * len(f"sm__ops_path_tensor_op_{part}.sum") for part in parts)
    assert values(trace, "gemm", TENSOR) == [each]
    assert values(trace, "axpy(float*)", TENSOR) == []


def test_a_sample_takes_only_launches_that_did_the_same_work(trace):
    assert values(trace, "alternating", "gpu__time_duration.sum") == [1000]
    assert values(trace, "alternating", FLOPS) == [1000 * len(FLOPS)]
    assert values(trace, "growing", DRAM)
    assert not values(trace, "growing", FLOPS)


def test_every_kernel_runs_once_and_has_a_row_like_any_other(trace):
    summary = trace.kernel_summary().rows_by_key("name", named=True, unique=True)
    assert [summary["gemm"][key] for key in ("count", "min_ns", "max_ns")] == [20, 3000, 3000]
    assert summary["axpy(float*)"]["total_ns"] == 20 * 2000
    shapes = trace.kernels.drop("start_ns", "end_ns", "name", "raw_name", "correlation")
    assert shapes.collect().n_unique() == 1
    paused = counts(trace.api_calls)["cudaLaunchKernel (counters)"]
    assert paused == codes(trace)["counters-paused"] < 50


def test_a_pause_lies_inside_its_call_even_if_that_is_the_drivers_own(tmp_path):
    job = "gpu.start(), gpu.launch('kernel', 4, runtime=False), gpu.synchronize()"
    trace, _ = record(job, tmp_path, STANDIN_PAUSE_MS=30)
    summary = trace.api_summary().rows_by_key("name", named=True, unique=True)
    assert summary["cuLaunchKernel (counters)"]["min_ns"] >= 2 * 30_000_000
    assert trace.idle_causes()["cause"][0] == "profiler"


def test_what_has_no_counters_is_counted(trace):
    measured = {"axpy(float*)", "gemm", "alternating", "growing", "once", "after"}
    assert set(counts(trace.counters)) == measured
    said = dict(rows(trace.diagnostics, "message", "count"))
    expected = {"other GPUs": 20, "being captured": 3, "too few launches": 1, "differ in work": 1}
    for words, count in expected.items():
        assert [n for message, n in said.items() if words in message] == [count], words


def test_few_shapes_are_measured_but_always_a_much_larger_one(tmp_path):
    job = "gpu.start()\nfor width in [*range(100, 130), 900]: gpu.grid(width), gpu.launch('k', 3)"
    trace, _ = record(job, tmp_path)
    measured = trace.counters.filter(metric=FLOPS).join(trace.kernels, "correlation")
    assert sorted(measured.collect()["grid_x"]) == [100, 101, 102, 900]


def test_threads_do_not_get_into_each_others_measurements(tmp_path):
    job = """
    import threading
    gpu.start()
    launch = lambda n: gpu.launch(f"k{n}", 300, ns=1000 * n)
    for n in range(1, 5):
        threading.Thread(target=launch, args=[n]).start()
    """
    trace, _ = record(job, tmp_path)
    assert codes(trace)["counters-paused"] <= 4 * 3
    for n in range(1, 5):
        assert values(trace, f"k{n}", FLOPS) == [1000 * n * len(FLOPS)]


@pytest.mark.parametrize(
    ("env", "words"),
    [
        ({"STANDIN_NO_PERMISSION": 1}, "no permission"),
        ({"STANDIN_DECODE_ERROR": 999}, "cuptiRangeProfilerDecodeData failed (error 999"),
        ({"STANDIN_CUPTI_VERSION": 130400}, "13.4 is newer than the driver"),
        ({"STANDIN_CUPTI_VERSION": 22, "GPUSCOPE_CUPTI": "old"}, "12.4 has no range profiler"),
    ],
)
def test_without_counters_it_says_why_once_and_records_the_rest(tmp_path, env, words):
    if "GPUSCOPE_CUPTI" in env:
        env = env | {"GPUSCOPE_CUPTI": standins.folder() / "old/libcupti.so.12"}
    trace, said = record(JOB, tmp_path, **env)
    assert said.count(words) == codes(trace)["no-counters"] == 1
    assert counts(trace.kernels)["gemm"] == 20
    assert not counts(trace.counters)


def test_counters_that_another_process_holds_are_tried_again(tmp_path):
    job = "gpu.start()\nfor _ in range(30): gpu.launch(), time.sleep(0.01)"
    trace, _ = record(job, tmp_path, STANDIN_COUNTERS_TAKEN=1)
    assert values(trace, "kernel", FLOPS)
    assert codes(trace)["counters-skipped"]
    assert "no-counters" not in codes(trace)


def test_a_kernel_that_could_be_waiting_for_the_job_is_first_seen_to_end(tmp_path):
    job = "gpu.start(), gpu.stream(), gpu.launch('ends', 3), gpu.launch('waits', 3, ns=10**12)"
    trace, _ = record(job, tmp_path)
    assert set(counts(trace.counters)) == {"ends"}
    assert values(trace, "ends", FLOPS)
    assert codes(trace)["counters-partial"] == 1


def test_nothing_is_measured_during_a_delay(tmp_path):
    job = """
    gpu.start(), gpu.launch("kernel", 10, ns=1000)
    time.sleep(max(0, int(os.environ["GPUSCOPE_START_NS"]) / 1e9 - time.time()) + 0.2)
    gpu.launch("kernel", 10, ns=2000), gpu.synchronize()
    """
    trace, _ = record(job, tmp_path, "--delay=1.5")
    assert values(trace, "kernel", FLOPS)[-1] == 2000 * len(FLOPS)


def test_each_block_of_a_program_has_its_own_counters(tmp_path):
    job = f"""
    gpu.start(), gpu.launch("warm-up", 3)
    for name, counters in [("first", True), ("plain", False), ("second", True)]:
        with gpuscope.record(f"{tmp_path}/{{name}}.bin", counters=counters):
            gpu.launch("kernel", 3)
    gpu.capture(True)
    with gpuscope.record("{tmp_path}/captured.bin", counters=True):
        gpu.launch("kernel", 3)
    """
    assert standins.run(standins.python(job)).returncode == 0
    for name, samples in {"first": 1, "plain": 0, "second": 1, "captured": 0}.items():
        assert len(values(gpuscope.load(tmp_path / f"{name}.bin"), "kernel", FLOPS)) == samples


@pytest.mark.parametrize("refused", [0, 1])
def test_doctor_says_whether_counters_can_be_read(refused):
    command = [sys.executable, "-m", "gpuscope", "doctor", "--format=json"]
    checks = json.loads(standins.run(command, STANDIN_NO_PERMISSION=refused).stdout)["checks"]
    [found] = [check for check in checks if check["subject"] == "counters"]
    assert found["ok"] != refused
    assert ("NVreg_RestrictProfilingToAdminUsers" in found["detail"]) == refused


@pytest.mark.parametrize(
    ("env", "expected"),
    [({}, None), ({"STANDIN_CARVEOUT": 25}, 25), ({"STANDIN_CACHE_CONFIG": 2}, 0)],
)
def test_a_kernel_has_the_carve_out_that_it_asked_for(tmp_path, env, expected):
    standins.record("gpu.start(), gpu.launch(), gpu.synchronize()", tmp_path / "t.bin", **env)
    assert rows(gpuscope.load(tmp_path / "t.bin").kernels, "carveout_pct") == [(expected,)]


def test_the_collector_names_no_call_that_sets_a_clock():
    for file in SOURCE.rglob("*.rs"):
        assert not re.search("cuptiClock|NVPW_", file.read_text()), file


@pytest.mark.parametrize("release", HEADERS)
def test_the_profilers_layouts_are_nvidias(release):
    files = ["cupti_range_profiler.h", "cupti_profiler_host.h", "cupti_profiler_target.h"]
    files += ["cupti_target.h", "cupti.h"]
    declared = "".join(header(release, file).read_text() for file in files)
    source = (SOURCE / "nvidia/profiler.rs").read_text().split("\nprofiler! {")[1]
    calls = re.findall(r"(cupti\w+)\(\w+ \{(.*?)\}\)", source, re.DOTALL)
    assert len(calls) > 15
    facts = []
    for function, fields in calls:
        struct, end = re.search(rf"CUPTIAPI {function}\((\w+)", declared)[1], 0
        for field, bits in re.findall(r"(\w+): u(\w+)", f"structSize: u64, pPriv: u64, {fields}"):
            size = 8 if bits == "size" else int(bits) // 8
            start = -(-end // size) * size
            end = start + size
            facts.append(f"offsetof({struct}, {field}) == {start}")
            facts.append(f"sizeof((({struct} *)0)->{field}) == {size}")
        # Later releases add fields, which the size that we pass leaves out.
        facts.append(f"{struct}_STRUCT_SIZE {'==' if release <= '13.0' else '>='} {end}")
    names = {
        "AUTO_RANGE": "CUPTI_AutoRange",
        "USER_REPLAY": "CUPTI_UserReplay",
        "HARDWARE_BUSY": "CUPTI_ERROR_HARDWARE_BUSY",
        "INSUFFICIENT_PRIVILEGES": "CUPTI_ERROR_INSUFFICIENT_PRIVILEGES",
        "NOT_SUPPORTED": "CUPTI_ERROR_NOT_SUPPORTED",
        "EVENT_DISABLE_TIMING": "CU_EVENT_DISABLE_TIMING",
        "NOT_READY": "CUDA_ERROR_NOT_READY",
        "CAPTURE_INVALIDATED": "CUDA_ERROR_STREAM_CAPTURE_INVALIDATED",
        "CAPTURE_UNJOINED": "CUDA_ERROR_STREAM_CAPTURE_UNJOINED",
    }
    ours = constants("nvidia/profiler.rs") | constants("nvidia/driver.rs")
    for file in ("reading", "launch", "exclusive"):
        ours |= constants(f"sources/counters/{file}.rs")
    facts += [f"{theirs} == {ours[name]}" for name, theirs in names.items()]
    attributes = ["SHARED_SIZE_BYTES", "NUM_REGS", "PREFERRED_SHARED_MEMORY_CARVEOUT"]
    facts += [f"CU_FUNC_ATTRIBUTE_{name} == {ours[name]}" for name in attributes]
    facts += ["CUPTI_PROFILER_TYPE_RANGE_PROFILER == 0", "offsetof(CUlaunchConfig, gridDimX) == 0"]
    facts += [
        "offsetof(CUlaunchConfig, sharedMemBytes) == 24",
        "offsetof(CUlaunchConfig, hStream) == 32",
    ]
    facts += ["offsetof(cuLaunchKernelEx_params, config) == 0"]
    facts += ["offsetof(cuLaunchKernelEx_params, f) == 8"]
    for call in ("cuLaunchKernel", "cuLaunchCooperativeKernel"):
        facts.append(f"offsetof({call}_params, gridDimX) == 8")
        facts.append(f"offsetof({call}_params, sharedMemBytes) == 32")
        facts.append(f"offsetof({call}_params, hStream) == 40")
    lines = [f"#include <{file}>" for file in files] + [f"static_assert({f});" for f in facts]
    command = ["c++", "-std=c++17", "-w", "-fsyntax-only", "-xc++", "-", *includes(release)]
    done = subprocess.run(command, input="\n".join(lines), text=True, capture_output=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.skipif("13.0" not in HEADERS, reason="GPUSCOPE_TEST_NVIDIA has no CUPTI 13.0")
@pytest.mark.parametrize("chip", ["GV100", "GA100", "GH100", "GB202"])
def test_the_real_library_plans_every_kind_of_metric_for_each_chip(chip, tmp_path):
    [real] = HEADERS["13.0"][0].parent.glob("lib/libcupti.so.13")
    job = "gpu.start(), gpu.launch('gemm', 16), gpu.synchronize()"
    libraries = f"{standins.folder()}:{real.parent}"
    env = {"STANDIN_CHIP": chip, "STANDIN_CHIP_FROM": real, "LD_LIBRARY_PATH": libraries}
    trace, _ = record(job, tmp_path, **env)
    first = trace.counters.filter(launch=0).select(pl.col("metric")).collect()["metric"]
    kinds = {"dram__bytes_": 2, "tex_op_": 2, "sysmem_op_": 2, "warps_active": 1, "fma_pred": 3}
    assert {part: first.str.contains(part).sum() for part in kinds} == kinds
    assert first.str.contains("tensor_src_fp16").any()
    assert "counters-partial" not in codes(trace)
