"""Frames in, a file, and LazyFrames out."""

import datetime
import random
from pathlib import Path

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import gpuscope
from gpuscope._engine import lazy as _lazy


@pytest.fixture(scope="module")
def kernels():
    rng = random.Random(1)
    starts = [1_800_000_000_000_000_000 + 100 * n + rng.randrange(400) for n in range(150_000)]
    return pl.DataFrame(
        {
            "start_ns": starts,
            "end_ns": [start + rng.randrange(300) for start in starts],
            "name": rng.choices(["a", "añ[/b]", "", "x" * 40], k=len(starts)),
            "stream": rng.choices([7, None, -(2**62)], k=len(starts)),
        }
    )


@pytest.fixture(scope="module")
def trace(kernels, tmp_path_factory):
    path = tmp_path_factory.mktemp("tables") / "trace.bin"
    gpuscope.from_frames(kernels=kernels).save(path)
    return gpuscope.load(path)


def one_kernel(**columns):
    return {"start_ns": [1], "end_ns": [2], "name": ["k"], **columns}


def test_rows_come_back_in_order_and_absent_columns_are_null(trace, kernels):
    found = trace.kernels.collect()
    assert_frame_equal(found.select(kernels.columns), kernels)
    assert found["device"].null_count() == kernels.height
    assert found["rank"].unique().to_list() == [0]
    assert trace.copies.collect().schema["pageable"] == pl.Boolean


def test_queries_equal_the_same_on_a_frame(trace, kernels):
    middle = kernels["start_ns"][70_000]
    start, end = pl.col("start_ns"), pl.col("end_ns")
    queries = [
        lambda f: f.filter(start >= middle).select("name"),
        lambda f: f.filter(end >= middle, start <= middle).select("stream"),
        lambda f: f.filter((start < middle - 10**6) | (start > middle)).select(pl.len()),
        lambda f: f.filter(~(start < middle)).select(pl.len()),
        lambda f: f.filter(end == kernels["end_ns"][5]).select("start_ns"),
        lambda f: f.filter(end.is_between(middle, middle + 999)).select("start_ns"),
        lambda f: f.head(70_010).filter(start > middle).select("start_ns"),
        lambda f: (
            f.filter(start > middle, pl.col("name").str.contains("ñ")).head(3).select("end_ns")
        ),
        lambda f: f.group_by("name").agg((end - start).sum()).sort("name"),
        lambda f: f.select(pl.len()),
    ]
    for query in queries:
        assert_frame_equal(query(trace.kernels).collect(), query(kernels.lazy()).collect())


def test_a_query_asks_only_for_its_columns_and_times():
    asked = []
    schema = pl.Schema(dict.fromkeys(["start_ns", "end_ns", "stream", "rank"], pl.Int64))
    frame = _lazy.lazy_frame(schema, lambda request: asked.append(request) or [])
    frame.filter(pl.col("start_ns") > 10, pl.col("start_ns") < 90).select("stream").collect()
    assert [(set(r.columns), r.start_ns, r.end_ns) for r in asked] == [
        ({"start_ns", "stream"}, 9, 91)
    ]


def test_a_window_keeps_whole_the_events_that_touch_it():
    frame = {
        "start_ns": [0, 5, 10, 10, 19, 20],
        "end_ns": [10, 11, 10, 30, 19, 25],
        "name": [*"abcdef"],
    }
    part = gpuscope.from_frames(kernels=frame).select(start_ns=10, end_ns=20)
    assert part.kernels.select("name", "end_ns").collect().rows() == [
        ("b", 11),
        ("c", 10),
        ("d", 30),
        ("e", 19),
    ]
    assert (part.span_ns, part.origin_ns) == ((10, 20), 0)


def test_names_are_demangled_and_keep_their_raw_form(tmp_path):
    names = ["_Z4axpyIfEvPT_i", "_Znonsense", "plain"]
    gpuscope.from_frames(kernels={"start_ns": [1] * 3, "end_ns": [2] * 3, "name": names}).save(
        tmp_path / "t.bin"
    )
    found = gpuscope.load(tmp_path / "t.bin").kernels.collect()
    assert found["name"].to_list() == ["void axpy<float>(float*, int)", *names[1:]]
    assert found["raw_name"].to_list() == names


def test_other_types_are_converted():
    when = datetime.datetime(2026, 1, 1)
    kernels = pl.DataFrame(
        {
            "start_ns": [when],
            "end_ns": pl.Series([1_767_225_600_000_000_007], dtype=pl.UInt64),
            "name": pl.Series(["k"], dtype=pl.Categorical),
            "stream": [float("nan")],
            "device": pl.Series([1], dtype=pl.Int8),
        }
    )
    found = gpuscope.from_frames(kernels=kernels.lazy()).kernels.select(kernels.columns).collect()
    assert found.rows() == [(1_767_225_600 * 10**9, 1_767_225_600_000_000_007, "k", None, 1)]


def test_what_is_left_out_is_counted():
    trace = gpuscope.from_frames(
        kernels={
            "start_ns": [1, None, 9, 3],
            "end_ns": [2, 2, 8, 4],
            "name": ["a", "b", "c", None],
        },
        sensors={
            "time_ns": [1, 2],
            "sensor": ["temperature_c"] * 2,
            "value": [float("nan"), 40],
            "x": [0, 0],
        },
    )
    assert trace.kernels.collect()["name"].to_list() == ["a", "(unknown)"]
    assert trace.sensors.collect()["value"].to_list() == [40]
    counts = dict(trace.known_diagnostics().group_by("code").agg(pl.sum("count")).rows())
    assert counts == {"bad-time": 1, "missing-value": 3, "unknown-column": 1}


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"kernel": one_kernel()}, "no table is named 'kernel'"),
        ({"kernels": {"start_ns": [1]}}, "lacks the column end_ns, name"),
        ({"kernels": one_kernel(start_ns=[1.5])}, "start_ns has fractions"),
        ({"kernels": one_kernel(start_ns=["soon"])}, "start_ns holds 'soon'"),
        ({"kernels": one_kernel(stream=[[1]])}, "stream has the type"),
        ({"kernels": one_kernel(rank=[-1])}, "rank -1"),
        ({"kernels": 7}, "not a data frame"),
    ],
)
def test_unfit_frames_are_refused(tables, message):
    with pytest.raises(gpuscope.GpuscopeError, match=message):
        gpuscope.from_frames(**tables)


def test_ranks_survive_saving_and_can_be_chosen(tmp_path):
    kernels = {"start_ns": [1, 2, 3], "end_ns": [4] * 3, "name": [*"abc"], "rank": [5, 2, 5]}
    gpuscope.from_frames(kernels=kernels | {"device": [0, 0, 1]}).save(tmp_path / "t.bin")
    trace = gpuscope.load(tmp_path / "t.bin")
    assert trace.ranks == [2, 5]
    assert trace.select(rank=5, device=[1]).kernels.collect()["name"].to_list() == ["c"]
    with pytest.raises(gpuscope.UsageError, match="has no rank 3: it has 2, 5"):
        trace.select(rank=3)


def test_processes_never_share_a_rank(tmp_path):
    for name, rank in [("a", None), ("b", 0), ("c", 0)]:
        kernels = one_kernel(name=[name], rank=pl.Series([rank], dtype=pl.Int64))
        folder = tmp_path / name
        folder.mkdir()
        pl.DataFrame(kernels).write_parquet(folder / "kernels.parquet")
    trace = gpuscope.load([tmp_path / name for name in "abc"])
    assert dict(trace.kernels.select("name", "rank").collect().rows()) == {"b": 0, "c": 1, "a": 2}
    assert trace.known_diagnostics()["code"].to_list() == ["rank-assigned"] * 2


def test_saving_replaces_a_file_only_when_it_succeeds(trace, tmp_path):
    with pytest.raises(gpuscope.WriteError, match="nowhere"):
        trace.save(tmp_path / "nowhere" / "t.bin")
    path = tmp_path / "t.bin"
    trace.save(path)
    with pytest.raises(gpuscope.WriteError, match="one of the inputs"):
        gpuscope.load(path).select(end_ns=trace.origin_ns + 1).save(path)
    trace.select(end_ns=trace.origin_ns + 1).save(path)
    assert gpuscope.load(path).row_counts()["kernels"] == 1
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("name", ["h200-1-varied.bin", "h200-2-fixed.bin"])
def test_recordings_save_losslessly_in_few_bytes(tmp_path, name):
    recorded, path = gpuscope.load(Path(__file__).parent / "energy/data" / name), tmp_path / "t.bin"
    tables = {table: recorded.table(table).collect() for table in ("kernels", "sensors")}
    gpuscope.from_frames(**tables).save(path)
    saved = gpuscope.load(path)
    for table, original in tables.items():
        assert_frame_equal(saved.table(table).collect(), original, check_exact=True)
    assert path.stat().st_size <= 3.5 * saved.row_counts()["kernels"]
