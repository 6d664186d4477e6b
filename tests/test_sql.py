"""Queries by name, from Python and from the command line."""

import io
import json
from pathlib import Path

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import gpuscope

EXAMPLES = Path(__file__).parents[1] / "examples"
NAMES = ["gemm", "=cmd()\x1b\x9b", "gemm"]


@pytest.fixture(scope="module")
def trace():
    kernels = {"start_ns": [0, 10, 20], "end_ns": [4, 11, 26], "name": NAMES, "device": [0] * 3}
    return gpuscope.from_frames(kernels=kernels)


@pytest.fixture
def path(trace, tmp_path):
    trace.save(tmp_path / "a trace.bin")
    return tmp_path / "a trace.bin"


def test_a_table_joins_an_analysis(trace):
    query = """with long as (select * from KERNEL_SUMMARY where count > 1)
        select end_ns - start_ns as took, total_ns from kernels join long using (name) order by 1"""
    assert trace.sql(query).rows() == [(4, 10), (6, 10)]
    assert trace.select(start_ns=15).sql("select count(*) from kernels").item() == 1


def test_a_new_analysis_appears_and_runs_only_when_named(trace, monkeypatch):
    runs = []

    def answer(self, *, fast=True) -> pl.DataFrame:
        """The answer."""
        runs.append(self)
        return pl.DataFrame({"value": [42]})

    monkeypatch.setattr(gpuscope.Trace, "answer", answer, raising=False)
    trace.sql("select name as answer from kernels where name != 'answer' -- from answer")
    assert runs == []
    assert trace.sql("select a.value from answer a join answer b using (value)").item() == 42
    assert runs == [trace]
    assert ("answer", "analysis", "The answer.", "value") in trace.sql().rows()
    assert runs.count(trace) == 1


def test_the_listing_has_the_columns_that_queries_give():
    trace = gpuscope.load(EXAMPLES / "before.bin")
    listed = dict(trace.sql()["name", "columns"].rows())
    assert {"kernels", "diagnostics", "findings", "liveness", "explain_oom"} <= listed.keys()
    assert not {"find_event", "select", "sql", "table"} & listed.keys()
    for name, columns in listed.items():
        try:
            found = trace.sql(f"select * from {name} limit 1")
        except gpuscope.MissingDataError:
            continue
        assert ", ".join(found.columns) == columns, name


def test_a_lazy_analysis_gives_the_same_rows():
    trace = gpuscope.load(EXAMPLES / "out-of-memory.pickle.gz")
    expected = trace.liveness().filter(pl.col("size_bytes") > 2**20).collect()
    assert expected.height
    assert_frame_equal(trace.sql("select * from liveness where size_bytes > 1048576"), expected)


@pytest.mark.parametrize(
    "query",
    [
        "select * from read_csv('mine.csv')",
        "select * from kernels where device in (select a from \"READ_CSV\"/**/('mine.csv'))",
        "select * from 'mine.csv'",
        "copy kernels from 'mine.csv'",
        "copy kernels to 'new.csv'",
        "copy (select 1) to 'mine.csv'",
    ],
)
def test_no_file_is_read_or_written(query, trace, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.csv").write_text("a\n0\n")
    with pytest.raises(gpuscope.UsageError, match="neither read nor write"):
        trace.sql(query)
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"mine.csv": "a\n0\n"}


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        ("select * from kernel", "'kernel' was not found"),
        ("select nam from kernels", 'Did you mean "name"'),
        ("select 1 +", "parser error"),
        ("select cast(name as int) from kernels", "conversion"),
        ("select * from memory_summary", "memory"),
    ],
)
def test_a_bad_query_gets_one_line(query, cause, path, cli):
    for format in ("table", "csv", "json"):
        done = cli("sql", path, query, "--format", format)
        assert (done.returncode, done.stdout) == (2, "")
        assert cause in done.stderr
        assert done.stderr.count("\n") == 1


def test_a_query_needs_a_trace_and_quotes(path, cli):
    for arguments in (["select 1"], [path, "SELECT", "1"]):
        assert "the query in quotes" in cli("sql", *arguments).stderr


def test_formats(path, cli):
    query = "select name, start_ns / 4 as start_ns, null as gap from kernels"
    assert [line.split() for line in cli("sql", path, query, "--top", 2).stdout.splitlines()][
        1:4
    ] == [
        ["name", "start_ns", "gap"],
        ["gemm", "0", "-"],
        [r"=cmd()\x1b\x9b", "2.5", "-"],
    ]
    text = cli("sql", path, query, "--format", "json").stdout
    assert text.isascii()
    assert [row["name"] for row in json.loads(text)["rows"]] == NAMES
    table = pl.read_csv(io.StringIO(cli("sql", path, query, "--format", "csv").stdout))
    assert table["name"].to_list() == ["gemm", "'" + NAMES[1], "gemm"]
    nothing = "select name from kernels where false"
    assert cli("sql", path, nothing, "--format", "csv").stdout == "name\n"
    assert cli("sql", path, nothing, "--format", "json").stdout == '{"rows": []}\n'
    assert "total_ns" in cli("sql", path).stdout


def test_many_batches_make_one_document(tmp_path, cli):
    times = pl.int_range(150_000, eager=True)
    kernels = pl.DataFrame({"start_ns": times, "end_ns": times + 1}).with_columns(name=pl.lit("k"))
    gpuscope.from_frames(kernels=kernels).save(tmp_path / "t.bin")
    command = "sql", tmp_path / "t.bin", "select start_ns from kernels", "--format"
    assert cli(*command, "csv").stdout.split() == ["start_ns", *map(str, times)]
    assert json.loads(cli(*command, "json").stdout)["rows"] == [{"start_ns": n} for n in times]
