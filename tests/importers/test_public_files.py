"""Other people's files, against the figures that were worked out for them independently."""

import csv
import json
from itertools import pairwise
from pathlib import Path

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import gpuscope

PUBLIC = Path(__file__).parents[3] / "shared/data/public"
MANIFEST = PUBLIC / "manifest.json"
TRUTHS = (
    {e["file"]: e.get("truth") for e in json.loads(MANIFEST.read_text())}
    if MANIFEST.exists()
    else {}
)

pytestmark = pytest.mark.skipif(not TRUTHS, reason="the public data is not beside this checkout")


def files(*folders):
    return [name for name in TRUTHS if name.startswith(folders)]


def duration(table):
    return (table["end_ns"] - table["start_ns"]).sum()


def assert_kernels(trace, truth):
    kernels = trace.kernels.collect()
    assert (kernels.height, duration(kernels)) == (truth["kernel_count"], truth["kernel_total_ns"])
    if truth["top_kernel"]:
        top = trace.kernel_summary().select("name", "total_ns", "count").row(0, named=True)
        assert top == truth["top_kernel"]


@pytest.mark.parametrize("name", files("kineto/"))
def test_kineto(name):
    trace, truth = gpuscope.load(PUBLIC / name), TRUTHS[name]
    assert_kernels(trace, truth)
    assert trace.ranks == [truth["rank"] or 0]
    assert set(trace.known_diagnostics()["severity"]) <= {"info"}

    def spans(*categories):
        return sum(truth["X_by_cat"].get(category, 0) for category in categories)

    kernels, calls, ranges = pl.collect_all([trace.kernels, trace.api_calls, trace.ranges])
    copies = trace.copies.filter(pl.col("kind") != "set").collect()
    driver = calls.filter(pl.col("name").str.contains("^cu[A-Z]"))
    time = trace.gpu_time().row(0, named=True)
    assert calls.height == spans("Runtime", "cuda_runtime", "cuda_driver")
    assert ranges.height == spans("Operator", "cpu_op", "user_annotation", "python_function")
    found = {
        "memcpy_count": copies.height,
        "memcpy_bytes": copies["size_bytes"].sum(),
        "memcpy_without_bytes": copies["size_bytes"].null_count(),
        "memset_count": trace.row_counts()["copies"] - copies.height,
        "gpu_span_ns": time["span_ns"],
        "gpu_busy_union_ns": time["busy_ns"],
        "nccl_kernel_count": kernels["name"].str.starts_with("nccl").sum(),
        "nccl_union_ns": time["comm_ns"],
        "nccl_compute_overlap_ns": time["overlap_ns"],
        "memory_events": trace.row_counts()["memory_events"],
        "graph_launches": calls["name"].str.contains("GraphLaunch").sum(),
        "kernels_without_launch": kernels.join(calls, on="correlation", how="anti").height,
        "kernels_correlation_0": (kernels["correlation"] == 0).sum(),
        "kernels_launched_by_cuda_driver": kernels.join(driver, on="correlation").height,
        "zero_dur_kernels": (kernels["start_ns"] == kernels["end_ns"]).sum(),
        "profiler_steps": ranges["name"].str.starts_with("ProfilerStep#").sum(),
    }
    assert found == {key: truth[key] for key in found}


def test_a_folder_of_ranks():
    trace = gpuscope.load(PUBLIC / "kineto/dlrm_8rank")
    counts = dict(trace.kernels.group_by("rank").len().collect().iter_rows())
    truths = [TRUTHS[name] for name in files("kineto/dlrm_8rank")]
    assert counts == {truth["rank"]: truth["kernel_count"] for truth in truths}


@pytest.mark.parametrize("name", files("nsys/"))
def test_nsight_systems(name):
    trace, truth = gpuscope.load(PUBLIC / name), TRUTHS[name]
    assert_kernels(trace, truth)
    kernels = trace.kernels.collect()
    copies = trace.copies.filter(pl.col("kind") != "set").collect()
    by_kind = dict(copies.group_by("kind").agg(pl.sum("size_bytes")).iter_rows())
    kinds = {"1": "h2d", "2": "d2h", "8": "d2d"}
    assert by_kind == {
        kinds[kind]: size for kind, size in truth["memcpy_bytes_by_copyKind"].items()
    }
    assert (copies.height, duration(copies)) == (truth["memcpy_count"], truth["memcpy_total_ns"])
    assert trace.row_counts()["copies"] - copies.height == (truth["memset_rows"] or 0)
    assert trace.row_counts()["api_calls"] == truth["runtime_rows"]
    assert kernels["start_ns"].min() == truth["first_kernel_start"]
    assert kernels.n_unique(["device", "stream"]) == truth["kernel_streams"]
    assert (
        kernels.join(trace.api_calls.collect(), on=["rank", "correlation"]).height <= kernels.height
    )
    if kernels.height:
        busy = gpuscope.from_frames(kernels=kernels).gpu_time().select("device", "busy_ns")
        assert {str(device): ns for device, ns in busy.rows()} == truth["kernel_union_ns_by_device"]


def nsys_stats():
    for path in sorted(PUBLIC.glob("nsys/expected/*.csv")):
        stem, report = path.stem.rsplit(".", 1)
        yield pytest.param(f"nsys/{stem}.sqlite", report, path, id=path.stem)
    for path in sorted(PUBLIC.glob("stencil/*_sum.csv")):
        stem, report = path.stem.split("_", 1)
        yield pytest.param(f"stencil/{stem}.sqlite", report, path, id=path.stem)


COPY_NAMES = {
    "h2d": "[CUDA memcpy Host-to-Device]",
    "d2h": "[CUDA memcpy Device-to-Host]",
    "d2d": "[CUDA memcpy Device-to-Device]",
    "set": "[CUDA memset]",
}


@pytest.mark.parametrize(("name", "report", "path"), list(nsys_stats()))
def test_summaries_equal_nsys_stats(name, report, path):
    trace = gpuscope.load(PUBLIC / name)
    expected = list(csv.reader(path.read_text().splitlines()))[1:]
    if "mem" in report:
        summary = trace.copy_summary().with_columns(name=pl.col("kind").replace(COPY_NAMES))
    else:
        summary = trace.kernel_summary() if "kern" in report else trace.api_summary()
    if "size" in report:
        found = {name: f"{size / 1e6:.3f}" for name, size in summary["name", "size_bytes"].rows()}
        assert found == {row[-1]: row[0] for row in expected}
        return
    if "2022.2" in name:
        # nsys prints two rows with one name here. Ours keep the suffix that tells them apart.
        summary = summary.with_columns(pl.col("name").str.replace(r"_v\d+$", ""))
    columns = ["total_ns", "count", "mean_ns", "median_ns", "min_ns", "max_ns", "stddev_ns"]
    found = sorted(summary.select("name", *columns).fill_null(0).rows())
    wanted = sorted((row[-1], *map(float, row[1:-1])) for row in expected)
    assert [row[0] for row in found] == [row[0] for row in wanted]
    assert [row[1:] for row in found] == [
        pytest.approx(row[1:], abs=0.051, rel=0) for row in wanted
    ]


@pytest.mark.parametrize("name", files("ncu/"))
def test_nsight_compute(name):
    counters, truth = gpuscope.load(PUBLIC / name).counters.collect(), TRUTHS[name]

    def values(*metrics):
        # A details page may show a metric under both of its names.
        rows = counters.filter(pl.col("metric").is_in(metrics))
        return rows.unique(["launch", "value"], maintain_order=True)["value"].to_list()

    assert counters["launch"].n_unique() == truth["launches"]
    assert counters["name"][0].startswith(truth["first_kernel"])
    assert values("Duration", "gpu__time_duration.sum") == truth["duration_ns"]
    if truth["page"] == "details":
        assert counters.height == truth["metric_rows"]
        assert values("Elapsed Cycles") == truth["elapsed_cycles"]
    else:
        assert values("dram__bytes_read.sum") == truth["dram_bytes_read"]


@pytest.mark.parametrize("page", ["ncu/stencil_omp_details", "ncu/stencil_cuda_raw*_baseunits"])
def test_every_locale_gives_the_same_counters(page):
    first, *others = (
        gpuscope.load(path).counters.collect() for path in PUBLIC.glob(f"{page}*.csv")
    )
    assert others
    for other in others:
        assert_frame_equal(other, first, check_exact=True)


def readings(trace, sensor):
    return (
        trace.sensors.filter(pl.col("sensor") == sensor).select("time_ns", "value").collect().rows()
    )


def joules(rows):
    return sum((b[0] - a[0]) * (a[1] + b[1]) / 2e9 for a, b in pairwise(rows))


@pytest.mark.parametrize("name", files("power/logs/smi"))
def test_nvidia_smi(name):
    trace, truth = gpuscope.load(PUBLIC / name), TRUTHS[name]
    stuck = truth["power.draw"]["value_changes"] == 0
    assert ("sensor-stuck" in trace.diagnostics.collect()["code"]) == stuck
    expected = None if stuck else pytest.approx(truth["power.draw"]["joules_trapezoid"], rel=1e-3)
    assert trace.energy_summary()["total_j"].to_list() == [expected]
    sensors = {"power.draw": "power_average_w", "power.draw.instant": "power_instant_w"}
    for column in sensors.keys() & truth.keys():
        rows = readings(trace, sensors[column])
        assert (rows[-1][0] - rows[0][0]) / 1e9 == truth["duration_s"]
        assert truth[column] == {
            "valid": len(rows),
            "max_w": max(watts for _, watts in rows),
            "value_changes": sum(a[1] != b[1] for a, b in pairwise(rows)),
            "joules_trapezoid": pytest.approx(joules(rows), abs=1e-3),
        }


@pytest.mark.parametrize("name", files("power/logs/dcgmi"))
def test_dcgmi(name):
    trace, truth = gpuscope.load(PUBLIC / name, interval_ms=50), TRUTHS[name]
    power, counter = readings(trace, "power_average_w"), readings(trace, "energy_j")
    assert (len(power), max(watts for _, watts in power)) == (truth["samples"], truth["max_w"])
    assert joules(power) == pytest.approx(truth["joules_trapezoid_at_50ms"], abs=1e-3)
    assert counter[-1][1] - counter[0][1] == pytest.approx(truth["joules_energy_counter"], abs=1e-3)
    implied = readings(gpuscope.load(PUBLIC / name), "power_average_w")[1][0] / 1e9
    assert implied == pytest.approx(truth["interval_s_implied_by_counter"], abs=1e-4)


@pytest.mark.parametrize("name", files("kineto/", "nsys/", "ncu/", "power/logs/", "snapshot/"))
def test_convert_keeps_every_table(name, cli, tmp_path):
    assert cli("convert", PUBLIC / name, "-o", tmp_path / "trace.bin").returncode == 0
    before, after = gpuscope.load(PUBLIC / name), gpuscope.load(tmp_path / "trace.bin")
    for table in [*before.row_counts(), "diagnostics"]:
        assert_frame_equal(before.table(table), after.table(table), check_exact=True)
