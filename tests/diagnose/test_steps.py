"""The model of a job: its steps, its coverage, and the categories of its kernels."""

from pathlib import Path

import polars as pl
import pytest
from made_up import MS, US, Job

import gpuscope

DATA = Path(__file__).parents[1] / "data"
LAYER = ["rms_norm_kernel", "gemm_qkv", "flash_fwd_kernel", "gemm_out", "gemm_up", "gemm_down"]


def forward(job, layers=40, ends=("embedding_kernel", "gemm_head")):
    """Under 1% of it lies outside the layers."""
    job.launch(5 * US, ends[0])
    for name in LAYER * layers:
        job.launch(100 * US, name)
    job.launch(50 * US, ends[1])


def with_marks(job, names, body):
    ranges = []
    for name in names:
        start_ns = job.now
        body(job)
        ranges.append({"start_ns": start_ns, "end_ns": job.now, "name": name, "thread": 1})
    return job.trace(ranges=pl.DataFrame(ranges))


def graph(job, kernels, timed=True):
    number = len(job.tables["api_calls"])
    for name in kernels:
        start = max(job.now + 5 * US, job.gpu_free + US)
        job.gpu_free = start + 100 * US
        row = {"start_ns": start, "end_ns": job.gpu_free, "name": name, "correlation": number}
        job.tables["kernels"] += [row | {"device": 0}] * timed
    job.call("cudaGraphLaunch", job.now + 4 * US)


@pytest.mark.parametrize("passes", [1, 3, 20])
def test_a_layer_is_never_a_step(passes):
    job = Job()
    for _ in range(passes):
        forward(job)
    assert job.trace().iterations()["kernel_count"].to_list() == [242] * passes * (passes > 1)


@pytest.mark.parametrize(("name", "count"), [("Net.blocks.{}", 0), ("Net.solver", 12)])
def test_modules_tell_the_layers_of_one_pass_from_a_loop(name, count):
    job, ranges = Job(), []
    for turn in range(12):
        start_ns = job.now
        for kernel in ("conv_depthwise", "layer_norm_kernel", "gemm_up", "gemm_down"):
            job.launch(100 * US, kernel)
        ranges.append((start_ns, job.now, name.format(turn), "module", None))
    ranges += [(0, job.now, "Net", "module", None), (0, US, "aten::conv2d", "operator", "[[8]]")]
    frame = pl.DataFrame(ranges, ["start_ns", "end_ns", "name", "kind", "shapes"], orient="row")
    assert job.trace(ranges=frame.with_columns(thread=1)).iterations().height == count


def test_a_benchmark_of_one_layer_has_steps():
    job = Job()
    for name in LAYER * 30:
        job.launch(100 * US, name)
    assert job.trace().iterations().height == 30


def test_a_graph_is_never_divided():
    job = Job()
    for _ in range(25):
        graph(job, ["a", "b", "c"] * 10)
        job.sync()
    assert job.trace().iterations()["kernel_count"].to_list() == [30] * 25


@pytest.mark.parametrize(
    ("name", "phase", "tokens"),
    [
        ("ProfilerStep#{}", None, None),
        ("train_step {}", "train", None),
        ("execute_32_context_0(sq0)_generation_32(sq32)", "decode", 32),
        ("execute_900_context_2(sq890)_generation_10(sq10)", "mixed", 900),
        ("step[DECODE bs=16]", "decode", 16),
        ("step[EXTEND bs=2 toks=700]", "prefill", 700),
    ],
)
def test_marks_come_first_and_a_step_has_the_work_that_it_launched(name, phase, tokens):
    job = Job()
    job.launch(50 * MS, "earlier")
    # The host is far ahead, so none of a step's work runs during its range.
    found = with_marks(job, map(name.format, range(2)), lambda job: forward(job, 3)).iterations()
    assert (
        found["kernel_count", "gpu_ns", "phase", "tokens"].rows()
        == [(20, 1855 * US, phase, tokens)] * 2
    )


def test_a_step_divides_into_its_parts_and_start_up_stays_out():
    def step(job):
        job.work(next(pauses_ns))
        job.launch(3 * MS, "gemm")
        job.launch(MS, "ncclDevKernel_AllReduce")
        job.sync()

    job, pauses_ns = Job(), iter([900 * MS, 90 * MS, *[6 * MS] * 20])
    job.launch(MS, "fill")
    job.work(5000 * MS)
    trace = with_marks(job, ["step"] * 22, step)
    summary = trace.step_summary().row(0, named=True)
    assert (summary["count"], summary["gpu_ns"]) == (20, 4 * MS)
    assert summary["mean_ns"] == summary["median_ns"] == pytest.approx(10 * MS, rel=0.002)
    assert summary["startup_ns"] == pytest.approx(5998 * MS, rel=0.001)
    parts = dict(trace.step_breakdown().select("name", "time_ns").rows())
    assert (parts["matmul"], parts["communication"]) == (3 * MS, MS)
    assert sum(parts.values()) == pytest.approx(summary["mean_ns"])
    best = trace.findings().row(0, named=True)
    assert best["step_ns"] == round(summary["mean_ns"])
    assert best["fixed_step_ns"] == pytest.approx(
        best["step_ns"] * (1 - best["saving_share"]), abs=1
    )


def test_a_saving_is_never_summed_over_gpus():
    job = Job()
    for _ in range(20):
        job.launch(MS)
        job.work(5 * MS)
    tables = {name: pl.DataFrame(job.tables[name]) for name in ("kernels", "api_calls")}
    many = {
        name: frame.join(pl.DataFrame({"rank": range(4)}), how="cross")
        for name, frame in tables.items()
    }
    one, four = (gpuscope.from_frames(**each).findings() for each in (tables, many))
    columns = ["saving_share", "fixed_step_ns"]
    assert four.select(columns).row(0) == pytest.approx(one.select(columns).row(0))
    assert four["saving_ns"][0] == pytest.approx(one["saving_ns"][0])


def test_a_finding_names_only_a_range_that_holds_its_time():
    job, ranges = Job(), []
    for _ in range(8):
        job.launch(MS)
        ranges.append((job.now, job.now + 60 * MS, "load", "annotation"))
        ranges.append((job.now + 30 * MS, job.now + 31 * MS, "aten::empty", "operator"))
        job.work(60 * MS)
    frame = pl.DataFrame(ranges, ["start_ns", "end_ns", "name", "kind"], orient="row")
    message = job.trace(ranges=frame).findings()["message"][0]
    assert "in load" in message
    assert "aten::empty" not in message


@pytest.mark.parametrize("launches", [20, 300])
def test_a_single_step_can_be_launch_bound(launches):
    def step(job):
        for number in range(launches):
            job.launch(4 * US, f"k{number}")
            job.work(40 * US)

    job = Job()
    assert with_marks(job, ["ProfilerStep#1"], step).findings()["rule"].to_list() == [
        "launch-bound"
    ]


def test_time_between_recorded_windows_is_unknown(tmp_path):
    job, windows = Job(), []
    for _ in range(3):
        start_ns = job.now
        for _ in range(10):
            job.launch(MS)
        job.sync()
        windows.append({"start_ns": start_ns, "end_ns": job.now})
        job.work(2000 * MS)
    job.trace(coverage=pl.DataFrame(windows)).save(tmp_path / "t.bin")
    trace = gpuscope.load(tmp_path / "t.bin")
    assert trace.gpu_time()["idle_ns", "busy_ns"].row(0) == (27 * US, 30 * MS)
    assert trace.gpu_time()["unknown_ns"][0] == pytest.approx(4000 * MS, rel=0.001)
    assert trace.coverage.drop("rank").collect().to_dicts() == windows
    assert trace.step_summary()["max_ns"][0] < 2 * MS
    assert trace.findings().is_empty()


@pytest.mark.parametrize("lost", [False, True])
def test_work_that_was_launched_but_not_timed_is_not_idle_time(lost, cli, tmp_path):
    job = Job()
    for number in range(20):
        graph(job, ["a"] * 90, timed=not lost or number == 3)
        job.launch(10 * US, "sample")
        job.sync()
    trace = job.trace()
    assert trace.gpu_time()["idle_ns"][0] < 3 * MS
    assert trace.findings().is_empty()
    assert trace.known_diagnostics().filter(code="untimed-launches")["count"].sum() == 19 * lost
    trace.save(tmp_path / "t.bin")
    assert cli("check", tmp_path / "t.bin", "--fail-on", "warning").returncode == 2 * lost


def test_work_that_waits_for_another_gpu_is_not_blamed_on_the_host():
    job = Job()
    for _ in range(12):
        job.launch(8 * MS, "first half")
        job.launch(8 * MS, "second half")
        job.tables["kernels"][-1]["device"] = 1
        job.sync()
    trace = job.trace()
    causes = trace.idle_causes().group_by("cause").agg(pl.sum("idle_ns"))
    assert causes.filter(cause="other_gpu")["idle_ns"][0] > 0.99 * causes["idle_ns"].sum()
    assert trace.findings().is_empty()
    alone, beside = trace.select(device=1).idle_causes(), trace.idle_causes().filter(device=1)
    assert alone["cause", "idle_ns"].equals(beside["cause", "idle_ns"])


CATEGORIES = {
    "ncclDevKernel_AllReduce_Sum_f32_RING_LL(ncclDevKernelArgs)": "communication",
    "void vllm::cross_device_reduce_2stage<__nv_bfloat16, 8>(RankData*)": "communication",
    "void deep_ep::internode::dispatch<false, 4>(int4*)": "communication",
    "multimem_all_reduce_kernel": "communication",
    "ampere_sgemm_128x64_nn": "matmul",
    "sm90_xmma_wgrad_implicit_gemm_bf16": "convolution",
    "void flash_fwd_kernel<Flash_fwd_kernel_traits<64>>(Flash_fwd_params)": "attention",
    "void at::native::vectorized_layer_norm_kernel<float, float>(int)": "normalization",
    "void at::native::reduce_kernel<512, 1>(ReduceOp)": "reduction",
    "triton_poi_fused_convolution_relu_3": "elementwise",
    "multi_tensor_apply_kernel<FusedAdamMathFunctor<float>>": "optimizer",
    "hadamard(Properties, MemPool*)": "other",
    "small_reduce_step": "reduction",
}


def test_categories():
    kernels = {"start_ns": 0, "end_ns": 1, "name": list(CATEGORIES)}
    summary = gpuscope.from_frames(kernels=pl.DataFrame(kernels)).kernel_summary()
    assert dict(summary["name", "category"].rows()) == CATEGORIES


def test_ranges_that_overlap_without_nesting_equal_a_naive_version():
    job = Job()
    for number in range(600):
        job.launch((1 + number % 7) * US, f"k{number % 5}")
        job.work(10 * US)
    ranges = [(n * 20 * US, (n + 100 + n % 3) * 20 * US, f"r{n % 150}") for n in range(400)]
    frame = pl.DataFrame(ranges, ["start_ns", "end_ns", "name"], orient="row")
    expected = {name: set() for *_, name in ranges}
    for start_ns, end_ns, name in ranges:
        calls = enumerate(job.tables["api_calls"])
        expected[name] |= {at for at, call in calls if start_ns <= call["start_ns"] < end_ns}
    found = job.trace(ranges=frame.with_columns(thread=1)).range_summary()
    assert dict(found["name", "kernel_ns"].rows()) == {
        name: sum((1 + at % 7) * US for at in launches) for name, launches in expected.items()
    }


def test_tokens_and_prefills_of_a_recorded_server():
    trace = gpuscope.load(DATA / "serve-graph.bin")
    decode = trace.step_summary().row(by_predicate=pl.col("phase") == "decode", named=True)
    assert (decode["count"], decode["median_ns"]) == (210, pytest.approx(3.46 * MS, rel=0.005))
    assert trace.iterations().filter(phase="prefill").height == 6


@pytest.mark.parametrize("marked", [True, False])
def test_compilation_is_no_step_of_a_recorded_job(marked):
    trace = gpuscope.load(DATA / "compiled.bin")
    if not marked:
        names = "kernels", "copies", "api_calls"
        trace = gpuscope.from_frames(**{name: trace.table(name) for name in names})
    assert trace.iterations().height == 60
    assert trace.step_summary()["max_ns"][0] < 100 * MS
    assert trace.step_summary()["startup_ns"][0] > 5000 * MS


@pytest.mark.parametrize("name", ["resnet-16", "serve-graph", "four-ranks"])
def test_healthy_recorded_jobs_have_no_leak(name):
    assert "memory-leak" not in gpuscope.load(DATA / f"{name}.bin").findings()["rule"]


def test_one_marked_step_of_qwen(shared):
    found = gpuscope.load(shared / "data/public/operators/qwen_h100.json.gz").iterations()
    assert found["kernel_count", "gpu_ns"].rows() == [(1029, pytest.approx(31.9 * MS, rel=0.001))]
