"""No output destroys a file that is not its own, shows a private one, or leaves a part behind."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest

import gpuscope

STRANGER = b'{"traceEvents": [], "results": "of three weeks"}\n'


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    kernels = {"start_ns": [0, 20], "end_ns": [10, 30], "name": ["a", "b"], "device": [0, 0]}
    gpuscope.from_frames(kernels=kernels).save("in.bin")
    Path("res").mkdir()
    mask = os.umask(0o022)
    yield
    os.umask(mask)


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def mode(path):
    return Path(path).stat().st_mode & 0o777


COMMANDS = [
    ("report in.bin --html out.html", "out.html", True),
    ("kernels in.bin --plot out.png", "out.png", True),
    ("kernels in.bin --plot out.svg", "out.svg", True),
    ("bench compare reference --plot out.svg", "out.svg", True),
    ("batch in.bin -o res", "res/summary.parquet", True),
    ("batch in.bin -o res", "res/gpu_time.parquet", True),
    ("convert in.bin -o out.bin", "out.bin", False),
    ("export in.bin -o out.json", "out.json", False),
    ("export in.bin -o res", "res/kernels.parquet", False),
]


@pytest.mark.parametrize(("command", "path", "repeatable"), COMMANDS)
def test_a_command_replaces_a_strangers_file_only_when_forced(cli, command, path, repeatable):
    Path(path).write_bytes(STRANGER)
    Path(path).chmod(0o640)
    before = files()
    done = cli(*command.split())
    assert (done.returncode, "--force" in done.stderr, files()) == (2, True, before)
    assert cli(*command.split(), "--force").returncode == 0
    assert (Path(path).read_bytes() != STRANGER, mode(path)) == (True, 0o640)
    assert cli(*command.split()).returncode == (0 if repeatable else 2)


@pytest.mark.parametrize(
    ("write", "path"),
    [
        (lambda trace, **how: trace.save("out.bin", **how), "out.bin"),
        (lambda trace, **how: trace.export("out.json", **how), "out.json"),
        (lambda trace, **how: trace.export("out.json.gz", **how), "out.json.gz"),
        (lambda trace, **how: trace.export("out.folded", **how), "out.folded"),
        (lambda trace, **how: trace.export("res", **how), "res/kernels.parquet"),
        (lambda trace, **how: trace.export("res", "csv", **how), "res/ranges.csv"),
        (lambda _, **how: gpuscope.batch("in.bin", "res", **how), "res/summary.parquet"),
        (lambda _, **how: gpuscope.bench.read("reference").save("b.json", **how), "b.json"),
    ],
)
def test_the_api_replaces_its_own_output_and_no_other(write, path):
    trace = gpuscope.load("in.bin")
    if path.endswith("parquet"):
        pl.DataFrame({"trace": ["mine"], "start_ns": [1]}).write_parquet(path)
    else:
        Path(path).write_bytes(STRANGER)
    before = files()
    with pytest.raises(gpuscope.WriteError, match=f"{path}: it exists, and is not"):
        write(trace)
    assert files() == before
    write(trace, force=True)
    write(trace)
    assert Path(path).read_bytes() != before[Path(path)]


def test_a_glob_after_html_does_not_cost_the_first_trace(cli):
    shutil.copy("in.bin", "rank0.bin")
    before = files()
    assert (cli("report", "--html", "rank0.bin", "in.bin").returncode, files()) == (2, before)


def test_not_even_force_replaces_an_input(cli):
    Path("link").symlink_to("in.bin")
    gpuscope.load("in.bin").export("res")
    before = files()
    for command in ("report in.bin --html link", "convert link -o in.bin", "export res -o res"):
        done = cli(*command.split(), "-f")
        assert (done.returncode, "one of the inputs" in done.stderr) == (2, True)
    with pytest.raises(gpuscope.WriteError, match="one of the inputs"):
        gpuscope.load("in.bin", end_ns=15).save("in.bin")
    assert files() == before


@pytest.mark.parametrize("inputs", [["typo.bin"], ["in.bin", "typo.bin"], ["notes.txt"]])
def test_a_batch_on_the_wrong_paths_keeps_the_earlier_results(cli, inputs):
    Path("notes.txt").write_text("no trace")
    assert cli("batch", "in.bin", "-o", "res").returncode == 0
    before = files()
    done = cli("batch", *inputs, "-o", "res")
    assert (done.returncode, inputs[-1] in done.stderr, files()) == (2, True, before)


def test_a_batch_deletes_no_strangers_table(cli):
    Path("res/energy_summary.parquet").write_bytes(STRANGER)
    before = files()
    assert (cli("batch", "in.bin", "-o", "res").returncode, files()) == (2, before)


@pytest.mark.parametrize(("command", "path", "_"), [c for c in COMMANDS if "in.bin" in c[0]])
@pytest.mark.parametrize("private", [0o600, 0o644])
def test_what_is_made_from_a_private_input_is_private(cli, command, path, _, private):
    Path("in.bin").chmod(private)
    assert (cli(*command.split()).returncode, mode(path)) == (0, private)


STUCK = """
import ctypes, pathlib, signal, sys
from gpuscope.cli import main
from gpuscope._io import export

def stuck(trace, path, weight):
    path.write_text("half")
    print(flush=True)
    # This call outlasts any signal, as one into polars does.
    ctypes.CDLL(None).pthread_mutex_lock(mutex)

signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)
ctypes.CDLL(None).pthread_mutex_lock(mutex := ctypes.create_string_buffer(64))
export._write_folded = stuck
sys.exit(main(["export", "in.bin", "-o", "res/out.folded"]))
"""
SLOW = """
import gpuscope, time
from gpuscope._io import export

export._write_folded = lambda _, path, __: (path.touch(), print(flush=True), time.sleep(60))
gpuscope.load("in.bin").export("res/out.folded")
"""


@pytest.mark.parametrize(
    ("program", "number"),
    [
        (STUCK, signal.SIGINT),
        (STUCK, signal.SIGTERM),
        (STUCK, signal.SIGHUP),
        (SLOW, signal.SIGTERM),
    ],
    ids=["SIGINT", "SIGTERM", "SIGHUP", "api"],
)
def test_a_signal_ends_the_work_and_leaves_nothing(program, number):
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            assert os.listdir("res")
            process.send_signal(number)
            assert (process.wait(30), os.listdir("res")) == (128 + number, [])
        finally:
            process.kill()
