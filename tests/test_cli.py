"""What all the commands share: selection, formats, and text that stays text."""

import csv
import io
import json
import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest

import gpuscope
from gpuscope._common.units import parse_size
from gpuscope.reports import text
from gpuscope.reports.names import distinct_names, short_name
from gpuscope.reports.text import abridged_apart

ORIGIN = 1_800_000_000 * 10**9
HOSTILE = "=cmd|\x1b[31m[/b]<script>\n漢"


@pytest.fixture
def path(tmp_path):
    starts = [ORIGIN + second * 10**9 for second in range(4)]
    kernels = {
        "start_ns": starts,
        "end_ns": [start + took for start, took in zip(starts, [4000, 3000, 2000, 1], strict=True)],
        "name": ["_Z4axpyIfEvPT_i", "second", "third", HOSTILE],
        "rank": [0, 0, 1, 1],
    }
    gpuscope.from_frames(kernels=kernels).save(tmp_path / "t.bin")
    return tmp_path / "t.bin"


@pytest.mark.parametrize(
    ("options", "totals"),
    [
        ([], [4000, 3000, 2000, 1]),
        (["--from", "1", "--to", "2500ms"], [3000, 2000]),
        (["--from", str(ORIGIN + 2 * 10**9)], [2000, 1]),
        (["--to", f"@{ORIGIN + 1}"], [4000]),
        (["--rank", "1"], [2000, 1]),
        (["--rank", "0-1", "--top", "1"], [4000]),
    ],
)
def test_a_part_can_be_chosen(cli, path, options, totals):
    rows = json.loads(cli("kernels", path, "--format", "json", *options).stdout)["kernels"]
    assert [row["total_ns"] for row in rows] == totals


def test_text_stays_text_in_every_format(cli, path):
    table, markdown, as_csv, as_json = (
        cli("kernels", path, "--format", name).stdout
        for name in ("table", "markdown", "csv", "json")
    )
    assert r"=cmd|\x1b[31m[/b]<script>\n漢" in table
    assert r"=cmd\|\\x1b\[31m\[/b\]\<script\>\\n漢" in markdown
    assert list(csv.DictReader(io.StringIO(as_csv)))[-1]["name"] == "'" + HOSTILE
    assert json.loads(as_json)["kernels"][-1]["name"] == HOSTILE


@pytest.mark.parametrize("command", ["report", "kernels", "energy", "memory", "info"])
@pytest.mark.parametrize("form", ["table", "json", "csv", "markdown"])
def test_a_trace_with_nothing_in_it_is_said_to_be_so(cli, tmp_path, command, form):
    gpuscope.from_frames().save(tmp_path / "t.bin")
    done = cli(command, tmp_path / "t.bin", "--format", form)
    assert done.returncode in (0, 2)
    assert (
        command == "info"
        or (command, form) == ("report", "csv")
        or "record" in done.stdout + done.stderr
    )


def test_a_report_shows_what_there_is_and_says_how_to_get_the_rest(cli, path):
    done = cli("report", path)
    assert done.returncode == 0
    assert "axpy<float>" in done.stdout
    assert "has no memory" in done.stdout


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--from", "soon"], "'soon' is not a time"),
        (["--from", "2", "--to", "1"], "before it starts"),
        (["--rank", "9"], "has no rank 9"),
        (["--section", "x"], "choose from kernels, functions, copies, api_calls, ranges"),
        (["--threads", "0"], "threads"),
        (["--memory-limit", "5"], "128 MiB or more"),
    ],
)
def test_bad_options_are_named(cli, path, options, cause):
    done = cli("kernels", path, *options)
    assert (done.returncode, done.stdout) == (2, "")
    assert cause in done.stderr


@pytest.mark.parametrize("arguments", [["--help"], ["record", "--help"], ["doctor", "--help"]])
def test_help_and_recording_import_nothing_heavy(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "gpuscope", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "gpuscope.cli" in imported
    assert not imported & {"polars", "textual", "rich"}


@pytest.mark.parametrize(
    ("name", "short"),
    [
        ("sm80_xmma_gemm", "sm80_xmma_gemm"),
        ("aten::add", "aten::add"),
        ("std::enable_if<((8)>(0))&&a<b>::c, void>::type v::norm<8>(int)", "norm<8>"),
        ("model.py(12): forward", "model.py(12): forward"),
        ("load data (epoch 3)", "load data (epoch 3)"),
        ("void a::b::scan<float, std::plus<float> >(float*)", "scan<float, plus<float> >"),
        ("at::cuda::(anonymous namespace)::spin_kernel(long)", "spin_kernel"),
        ("void at::each<4, at::CUDAFunctor_add<float>, int>(int)", "each<CUDAFunctor_add>"),
    ],
)
def test_short_names(name, short):
    assert short_name(name) == short


@pytest.mark.parametrize(
    ("column", "value", "shown"),
    [
        ("total_ns", 999_700, "1.00 ms"),
        ("total_ns", 12, "12 ns"),
        ("size_bytes", 3 << 29, "1.50 GiB"),
        ("energy_j", 0.0421, "42.1 mJ"),
        ("share", 0.5, "50.0%"),
        ("count", 1234567, "1,234,567"),
        ("mean_power_w", None, "-"),
    ],
)
def test_values_take_the_unit_of_their_column(column, value, shown):
    assert text.cell(column, value) == shown


def test_sizes():
    assert [parse_size(size) for size in ("2G", "2GB", "1.5 MiB", "7")] == [
        2 << 30,
        2 * 10**9,
        3 << 19,
        7,
    ]


def test_an_html_report_never_replaces_its_trace(cli, path):
    assert cli("report", path, "--html", path).returncode == 2
    assert cli("report", path, "--html", path.with_suffix(".html")).returncode == 0
    assert "axpy&lt;float&gt;" in path.with_suffix(".html").read_text()


@pytest.mark.parametrize("command", ["report", "kernels"])
def test_a_file_of_counters_shows_their_means(cli, tmp_path, command):
    counters = {"launch": [0, 0, 1], "name": ["k"] * 3, "value": [5.0, 100.0, 300.0]}
    counters["metric"] = ["Registers", "Duration", "Duration"]
    gpuscope.from_frames(counters=counters).save(tmp_path / "t.bin")
    rows = json.loads(cli(command, tmp_path / "t.bin", "--format", "json").stdout)["counters"]
    assert [(row["metric"], row["mean"]) for row in rows] == [("Duration", 200), ("Registers", 5)]


def test_an_empty_table_that_was_asked_for_says_so(cli, tmp_path):
    events = {"time_ns": [0], "action": ["alloc"], "address": [4096], "size_bytes": [8]}
    gpuscope.from_frames(memory_events=events).save(tmp_path / "t.bin")
    assert cli("memory", tmp_path / "t.bin", "--section", "growth").stdout.endswith("\nNone.\n")


def test_kernels_that_would_share_a_short_name_are_told_apart():
    names = [f"void at::each<4, at::FillFunctor<{kind}> >(int)" for kind in ("float", "long")]
    assert list(distinct_names([*names, "other"]).values()) == [
        "each<FillFunctor> [float]",
        "each<FillFunctor> [long]",
        "other",
    ]


@pytest.mark.parametrize(
    ("name", "short"),
    [
        (
            "std::enable_if<((8)>(0))&&v::ok<H>::exists, void>::type v::norm<H, 8>(H*, int)",
            "norm<H, 8>",
        ),
        ("void at::each<4, at::clamp(at::It&)::{lambda()#1}, int>(int)", "each<clamp>"),
        ("void internal::gemvx::kernel<int, 7>(P)", "gemvx::kernel<int, 7>"),
    ],
)
def test_a_short_name_says_what_the_kernel_is(name, short):
    assert distinct_names([name]) == {name: short}


def test_names_that_are_cut_to_fit_still_differ():
    parts = product(["nt", "nn"], ["64x64", "128x64"], ["a", "b"])
    names = [
        f"sm90_xmma_gemm_bf16_{a}_{'x' * 50}_tile{b}_{'y' * 50}_{c}_{'z' * 40}" for a, b, c in parts
    ]
    for width in (40, 60, 100):
        cut = set(abridged_apart(names, width).values())
        assert len(cut) == len(names)
        assert max(map(len, cut)) <= width


@pytest.mark.parametrize(("library", "hints"), [("waste", 1), ("libcublas.so.13", 0)])
def test_a_call_site_with_no_line_comes_with_one_hint(cli, tmp_path, library, hints):
    events = {"time_ns": [0], "action": ["alloc"], "address": [64], "size_bytes": [8], "stack": [1]}
    stacks = {"stack": [1], "depth": [0], "library": [library], "offset": [0x8E8B]}
    gpuscope.from_frames(memory_events=events, stacks=stacks).save(tmp_path / "t.bin")
    said = cli("memory", tmp_path / "t.bin").stdout
    assert f"{library}+0x8e8b" in said
    assert said.count("build with `-g`") == hints


@pytest.mark.parametrize("name", ["gpt2-train.bin", "out-of-memory.pickle.gz", "wasteful.bin"])
def test_a_report_fits_a_screen_and_all_has_every_table(cli, name, monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")
    path = Path(__file__).parents[1] / "examples" / name
    short, full = (cli("report", path, *options).stdout for options in ([], ["--all"]))
    assert short.count("\n") <= 40
    assert "`gpuscope memory`" in short
    assert ("Call sites at" in short, "Call sites at" in full) == (False, True)


def test_a_span_after_the_end_is_warned_of(cli, path):
    assert "after the trace's end" in cli("kernels", path, "--from", "1h").stderr


def test_a_warning_is_said_once_for_all_gpus(cli, tmp_path):
    messages = [f"GPU {gpu}: its clock jumped" for gpu in range(4)]
    diagnostics = {"severity": ["warning"] * 4, "code": ["x"] * 4, "count": [1] * 4}
    kernels = {"start_ns": [0] * 4, "end_ns": [9] * 4, "name": ["k"] * 4, "device": range(4)}
    trace = gpuscope.from_frames(kernels=kernels, diagnostics=diagnostics | {"message": messages})
    trace.save(tmp_path / "t.bin")
    done = cli("report", tmp_path / "t.bin")
    assert done.stderr == "gpuscope: warning: GPU 0: its clock jumped (and so for 3 more)\n"
    assert done.stdout.count("power readings") == 1
