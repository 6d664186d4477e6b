"""Secrets reach no output. `crates/format/tests/secrets.rs` has the forms that are masked."""

import json
from pathlib import Path

import polars as pl
import pytest

import gpuscope

# Release 0.1.0 wrote it, with the secrets Hush1 to Hush4 in a range's name and in the metadata.
OLD = Path(__file__).with_name("data") / "secrets-0.1.0.bin"


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_an_older_trace_is_masked_as_it_is_read():
    trace = gpuscope.load(OLD)
    assert trace.metadata.select("value").collect()["value"].to_list() == [
        "env AWS_SECRET_ACCESS_KEY=*** python train.py --hf-token *** --max-tokens 512",
        "***",
    ]
    assert trace.range_summary()["name"].to_list() == ["read postgres://u:***@host/db"]


@pytest.mark.parametrize(
    "command",
    [
        "info",
        "report --format=json",
        "report --html out",
        "export -o out --format=csv",
        "export -o out --format=perfetto",
        "export -o out --format=folded",
    ],
)
def test_no_output_shows_them(cli, command):
    done = cli(*command.split(), OLD)
    files = [path.read_text() for path in Path().rglob("*") if path.is_file()]
    everything = "".join([done.stdout, done.stderr, *files])
    assert (done.returncode, "***" in everything, "Hush" in everything) == (0, True, False)


def test_other_tools_files_are_masked():
    event = {"ph": "X", "cat": "user_annotation", "name": "GET https://h/?token=Hush", "ts": 1}
    Path("k.json").write_text(json.dumps({"traceEvents": [event | {"dur": 1, "pid": 1, "tid": 1}]}))
    gpuscope.load("k.json").export("tables")
    assert pl.read_parquet("tables/ranges.parquet")["name"][0] == "GET https://h/?token=***"


def test_bench_keeps_them_from_its_result_but_not_from_the_job(cli, monkeypatch):
    # Another test may have loaded the stand-in, with its two GPUs, under the usual name.
    monkeypatch.setenv("GPUSCOPE_NVML_LIBRARY", "/absent/libnvidia-ml.so.1")
    command = "KEY_SEEN=1 HF_TOKEN=Hush sh -c 'echo HF_TOKEN=$HF_TOKEN | tee seen >&2; exit 3'"
    Path("suite.toml").write_text(f'[jobs.a]\ncommand = "{command}"')
    shown = "".join(cli("bench", "--suite=suite.toml", *more).stdout for more in ([], ["--list"]))
    assert Path("seen").read_text() == "HF_TOKEN=Hush\n"
    assert shown.count("HF_TOKEN=***") == 2
    assert "Hush" not in shown + Path("bench.json").read_text()


@pytest.mark.parametrize("command", ["record -- HF_TOKEN=Hush python", "info a --hf-token Hush"])
def test_errors_do_not_repeat_them(cli, command):
    done = cli(*command.split())
    assert (done.returncode, "***" in done.stderr, "Hush" in done.stderr) == (2, True, False)
