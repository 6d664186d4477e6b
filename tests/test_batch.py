"""Many traces at once: here, and on a Dask cluster bound to loopback."""

import os
import signal

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import gpuscope
from gpuscope._io import batch as _batch


def write(path, count):
    kernels = {"start_ns": range(0, 10 * count, 10), "end_ns": range(7, 10 * count, 10)}
    path.parent.mkdir(parents=True, exist_ok=True)
    gpuscope.from_frames(kernels=kernels | {"name": [path.stem] * count}).save(path)


@pytest.fixture
def traces(tmp_path):
    for count in range(1, 13):
        write(tmp_path / "in" / f"day{count % 2}" / f"run{count:02}.bin", count)
    write(tmp_path / "in/day1/run01.bin.parts/host-7.bin", 100)
    (tmp_path / "in/broken.bin").write_bytes(b"\x89GPUSCP\n")
    return tmp_path / "in"


def test_a_bad_file_is_reported_and_the_rest_go_on(traces, cli):
    out = traces / "results"
    for _ in range(2):
        done = cli("batch", traces, "-o", out)
        assert done.returncode == 2
        assert "12 of 13 traces" in done.stdout
        assert "broken.bin: the file is cut off" in done.stderr
    summary = pl.read_parquet(out / "summary.parquet")
    assert sorted(summary["kernel_count"].drop_nulls()) == [*range(2, 13), 101]
    kernels = pl.read_parquet(out / "kernel_summary.parquet").filter(name="run05")
    assert kernels.select("trace", "total_ns").rows() == [(str(traces / "day1/run05.bin"), 35)]


def test_an_interrupted_batch_resumes_and_notices_changes(traces, tmp_path, monkeypatch):
    def interrupt(done, total):
        if done == 6:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        gpuscope.batch(f"{traces}/day*/*.bin", tmp_path / "out", on_trace=interrupt)
    write(traces / "day0/run02.bin", 40)
    loaded = []
    monkeypatch.setattr(
        _batch, "load", lambda path: loaded.append(path.stem) or gpuscope.load(path)
    )
    summary = gpuscope.batch(f"{traces}/day*/*.bin", tmp_path / "out")
    assert loaded == ["run02", "run01", "run03", "run05", "run07", "run09", "run11"]
    assert summary["kernel_count"].to_list()[:2] == [40, 4]


@pytest.mark.filterwarnings("ignore")
def test_dask_gives_the_local_results_though_a_worker_is_killed(traces, tmp_path, cli):
    distributed = pytest.importorskip("distributed")
    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    http = {"scheduler_kwargs": {"dashboard": False, "dashboard_address": "127.0.0.1:0"}}
    with (
        distributed.LocalCluster(n_workers=2, **options, **http) as cluster,
        distributed.Client(cluster) as client,
    ):
        victim = next(iter(client.run(os.getpid).values()))
        killed = []

        def kill(done, total):
            if done == 2:
                killed.append(os.kill(victim, signal.SIGKILL))

        gpuscope.batch(traces, tmp_path / "dask", client=client, on_trace=kill)
        assert killed
        done = cli(
            "batch", traces, "-o", tmp_path / "cli", "--scheduler", cluster.scheduler_address
        )
        assert "12 of 13 traces" in done.stdout
    gpuscope.batch(traces, tmp_path / "local")
    tables = sorted(path.name for path in (tmp_path / "local").glob("*.parquet"))
    assert "kernel_summary.parquet" in tables
    for name in tables:
        for other in ("dask", "cli"):
            assert_frame_equal(
                *(pl.read_parquet(tmp_path / folder / name) for folder in ("local", other))
            )
