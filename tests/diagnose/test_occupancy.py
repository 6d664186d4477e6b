"""Occupancy and rooflines, against NVIDIA's calculator, Nsight Compute and sums by hand."""

import random
import subprocess
from pathlib import Path

import polars as pl
import pytest
import standins
from made_up import A100, MS, SHAPE, Job

import gpuscope
from gpuscope._analysis.kernels.gpus import _ARCHITECTURES
from gpuscope._analysis.kernels.spellings import same_kernels
from gpuscope.bench import Machine, Measurement, Result

LIMITER_BITS = {"warps": 1, "registers": 2, "shared_memory": 4, "blocks": 8}


def shapes_on(devices, shapes):
    rows = [{"start_ns": 0, "end_ns": 1, "name": "k", "device": 0} | SHAPE | s for s in shapes]
    return gpuscope.from_frames(kernels=pl.DataFrame(rows), devices=pl.DataFrame(devices))


@pytest.fixture(scope="module")
def oracle(tmp_path_factory):
    if not (headers := standins.nvidia_headers().get("13.5")):
        pytest.skip("GPUSCOPE_TEST_NVIDIA names no headers")
    program = tmp_path_factory.mktemp("oracle") / "oracle"
    source = Path(__file__).with_name("occupancy_oracle.cpp")
    subprocess.run(["c++", source, "-o", program, *(f"-I{h}" for h in headers)], check=True)
    return program


def test_every_architecture_equals_nvidias_calculator(oracle):
    rng = random.Random(0)
    devices, shapes, questions = [], [], []
    for device, ((major, minor), sm) in enumerate(_ARCHITECTURES.items()):
        devices.append(A100 | {"device": device, "compute_major": major, "compute_minor": minor})
        for _ in range(600):
            threads = rng.choice([rng.randint(1, 1024), 32 << rng.randrange(6)])
            registers = rng.randint(0, rng.choice([40, 255]))
            shared = rng.randrange(rng.choice([1, 8000, sm.shared_kib << 10]))
            shape = {"block_x": threads, "registers": registers, "shared_memory_bytes": shared}
            carveout = rng.choice([None, rng.randint(0, 100)])
            shape["carveout_pct"] = carveout
            shapes.append(shape | {"device": device, "name": f"{len(shapes):05}"})
            facts = major, minor, sm.threads, sm.shared_kib << 10, threads, registers, shared
            questions.append(" ".join(map(str, [*facts, -1 if carveout is None else carveout])))
    text = subprocess.check_output([oracle], input="\n".join(questions), text=True)
    found = shapes_on(devices, shapes).occupancy().sort("name")["blocks_per_sm", "limiter"]
    for question, line, (blocks, limiter) in zip(
        questions, text.splitlines(), found.rows(), strict=True
    ):
        expected, reasons = map(int, line.split())
        assert (blocks or 0) == expected, question
        assert not expected or LIMITER_BITS[limiter] & reasons, question


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ({"grid_x": 64, "block_x": 128, "registers": 40}, (12, 75, "registers", 64 / 1296)),
        ({"grid_x": 27, "grid_y": 32, "block_x": 16, "block_y": 16}, (8, 100, "warps", 1)),
        ({"grid_x": 216, "shared_memory_bytes": 81 << 10}, (2, 25, "shared_memory", 1)),
        ({"grid_x": 108, "shared_memory_bytes": (81 << 10) + 1}, (1, 12.5, "shared_memory", 1)),
        ({"grid_x": 3456, "block_x": 8}, (32, 50, "blocks", 1)),
        ({"registers": None}, (None,) * 4),
        ({"block_x": 1024, "registers": 255}, (None,) * 4),
        ({"grid_x": 2**62, "grid_y": 2**62, "block_x": -1}, (None,) * 4),
    ],
)
def test_shapes_worked_out_by_hand(shape, expected):
    found = shapes_on([A100], [shape]).occupancy()
    assert found["blocks_per_sm", "occupancy_pct", "limiter", "waves"].rows() == [expected]


def test_each_gpu_is_taken_for_what_it_is():
    turing = A100 | {"device": 1, "name": "T4", "compute_major": 7, "compute_minor": 5}
    amd = A100 | {"device": 2, "name": "AMD Instinct MI250X", "compute_major": 9}
    trace = shapes_on([A100, turing, amd], [{"device": device} for device in (0, 1, 1, 2)])
    assert trace.occupancy()["gpu", "count", "blocks_per_sm"].rows() == [
        ("T4", 2, 4),
        ("Test GPU", 1, 8),
        ("AMD Instinct MI250X", 1, None),
    ]


@pytest.mark.parametrize(
    "name",
    [
        "stencil/omp-target-v1.ncu-raw.csv",
        "stencil/omp-target-v2.ncu-raw.csv",
        "stencil/cuda-v4.ncu-raw.csv",
        "ncu/stencil_omp_details_de_DE.csv",
    ],
)
def test_occupancy_and_waves_equal_nsight_computes(shared, name):
    trace = gpuscope.load(shared / "data/public" / name)
    counters = trace.counters.collect()
    theirs = [
        counters.filter(pl.col("metric").is_in(names))["value"][0]
        for names in (
            ["sm__maximum_warps_per_active_cycle_pct", "Theoretical Occupancy"],
            ["launch__waves_per_multiprocessor", "Waves Per SM"],
        )
    ]
    answers = pl.col("metric").str.contains("(?i)occupancy|block limit|maximum_warps|waves")
    unaided = gpuscope.from_frames(counters=counters.filter(~answers), devices=trace.devices)
    for each in (trace, unaided):
        (ours,) = each.occupancy()["occupancy_pct", "waves"].rows()
        assert [round(figure, 2) for figure in ours] == theirs


def test_a_timeline_takes_the_achieved_occupancy_from_counters(shared):
    folder = shared / "data/public/stencil"
    paths = [folder / "omp-target-v1.sqlite", folder / "omp-target-v1.ncu-raw.csv"]
    columns = "count", "blocks_per_sm", "achieved_occupancy_pct"
    assert gpuscope.load(paths[0]).occupancy()[columns].rows() == [(258, 12, None)]
    assert gpuscope.load(paths).occupancy()[columns].rows() == [(258, 12, 6.25)]


def test_the_roofline_of_the_last_stencil(shared):
    row = (
        gpuscope.load(shared / "data/public/stencil/cuda-v4.ncu-raw.csv")
        .roofline()
        .row(0, named=True)
    )
    assert (row["count"], row["bound"], row["precision"]) == (4, "memory", "fp64")
    assert row["dram_bytes_per_s"] == pytest.approx(1563e9, rel=2e-3)
    assert row["roof_bytes_per_s"] == pytest.approx(2039e9, rel=1e-4)
    assert row["roof_flops_per_s"] == pytest.approx(9.746e12, rel=1e-3)
    assert round(row["flops_per_byte"], 2) == 0.44
    assert round(row["l2_read_bytes"] / row["dram_read_bytes"], 2) == 1.61


def test_a_roofline_by_hand_and_under_measured_roofs(tmp_path):
    job = Job()
    job.count("sum", ns=MS, read=6e8, written=4e8, fadd=1e9, fmul=1e9, ffma=1e9)
    job.count("sum", ns=MS, read=6e8, written=4e8)
    tensor = "sm__ops_path_tensor_src_fp16"
    operations = {f"{tensor}.sum": 1e11, f"{tensor}_dst_fp32.sum": 1e11}
    job.count("product", ns=MS // 2, read=1e8, written=0, tensor=80, **operations)
    job.count("slow", ns=MS // 4, read=1e6, written=0, fadd=0)
    columns = "flops_per_byte", "bandwidth_share", "compute_share", "bound", "precision"
    assert job.trace().roofline()[columns].rows() == [
        (4, 0.5, pytest.approx(4e12 / (108 * 128 * 1410e6)), "memory", "fp32"),
        pytest.approx((1000, 0.1, 0.8, "compute", "tensor")),
        pytest.approx((0, 0.002, 0, "neither", None)),
    ]

    def under(gpu):
        sweep = (Measurement("bandwidth", bytes_per_s=1.25e12),)
        Result(Machine("node", gpu=gpu), sweep).save(tmp_path / "roofs.json")
        return job.trace().roofline(tmp_path / "roofs.json")

    assert under("Test GPU")["bandwidth_share", "measured_roofs"].row(0) == (0.8, True)
    with pytest.raises(gpuscope.UsageError, match="roofs of Other, but this ran on Test GPU"):
        under("Other")


def test_what_was_not_counted_is_unknown_and_the_sms_throughput_bounds_it():
    job, busy = Job(), "sm__throughput.avg.pct_of_peak_sustained_elapsed"
    job.count("stream", ns=3 * MS, read=48e8, written=0, dadd=0, **{busy: 20})
    job.count("slow", ns=2 * MS, read=1e8, written=0, **{busy: 20})
    job.count("busy", ns=MS, read=1e8, written=0, **{busy: 90})
    assert job.trace().roofline()["flops", "compute_share", "bound"].rows() == [
        (None, None, "memory"),
        (None, None, "neither"),
        (None, None, None),
    ]


def test_names_from_two_tools_are_matched_only_where_that_is_clear():
    timed = [
        "void ns::scale<double, (int)4>(double const*)",
        "add<1>(int)",
        "add<2>(int)",
        "f(int)",
    ]
    profiled = ["void scale<double, 4>(const T1 *)", "add", "f", "other"]
    assert same_kernels(profiled, timed) == {profiled[0]: timed[0], "f": "f(int)"}
