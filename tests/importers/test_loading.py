"""Finding files, knowing them by content, and refusing what cannot be read."""

import gzip
import os
import pickle
import threading
import zlib

import pytest
from polars.testing import assert_frame_equal

import gpuscope

SAMPLES = ["kineto.json", "jax.json", "details.csv", "raw.csv", "smi.csv", "dmon.txt", "dcgmi.txt"]


@pytest.mark.parametrize("name", SAMPLES)
def test_gzip_then_convert_keeps_every_table(name, sample, write, cli):
    plain = gpuscope.load(write(sample(name), "plain/x.sqlite"))
    zipped = write(gzip.compress(sample(name).encode()), "x.sqlite")
    output = zipped.with_name("trace.bin")
    assert cli("convert", zipped, "-o", output).returncode == 0
    converted = gpuscope.load(write(gzip.compress(output.read_bytes())))
    for table in [*plain.row_counts(), "diagnostics"]:
        assert_frame_equal(converted.table(table), plain.table(table), check_exact=True)


def test_convert_replaces_nothing_unasked(sample, write, cli):
    source, other = write(sample("kineto.json")), write("precious", "other")
    assert "--force" in cli("convert", source, "-o", other).stderr
    assert "one of the inputs" in cli("convert", source, "-o", source, "--force").stderr
    assert (source.read_text(), other.read_text()) == (sample("kineto.json"), "precious")
    assert cli("convert", source, "-o", other, "--force").returncode == 0
    assert gpuscope.load(other).ranks == [3]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (gzip.compress(b""), "empty"),
        (b"\x1f\x8b\x08\x00junk", "gzip stream is cut"),
        (gzip.compress(gzip.compress(gzip.compress(b"[]"))), "layers of gzip"),
        (b"Dear diary, the GPU power was low\n", "not a gpuscope trace"),
        (b'{"name": "a config"}', "no traceEvents"),
        (b"[" * 100_000, "nested deeper|not a trace"),
        (b'{"traceEvents": [{"args": {"a": ' + b"[" * 100_000, "limit of 128 levels"),
        (b"==12== NVPROF is profiling process 12, command: a.out\n", "nvprof"),
        (b"==PROF== Connected to process 1\n", "--csv"),
        (b"\x28\xb5\x2f\xfd....", "zstd"),
        (b"PAR1....", "open the folder"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (pickle.dumps(print, 4), "class or function"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_the_file_and_the_cause(content, cause, write):
    with pytest.raises(gpuscope.ReadError, match=rf"puzzle.*({cause})"):
        gpuscope.load(write(content, "puzzle"))


def members(head, filler, mebibytes):
    return gzip.compress(head) + zlib.compress(filler * 2**20, wbits=31) * mebibytes


@pytest.mark.parametrize(
    ("head", "filler", "cause"),
    [
        (b'{"traceEvents": [', b" ", "decompression bomb"),
        (b'{"traceEvents": [{"name": "', b"x", "limit of 64 MiB"),
        (b"timestamp, power.draw\n", b"7", "decompression bomb"),
        (b"SQLite format 3\0", b"\0", "decompression bomb"),
    ],
)
def test_eight_gigabytes_in_a_few_megabytes_are_refused(head, filler, cause, write):
    with pytest.raises(gpuscope.ReadError, match=cause):
        gpuscope.load(write(members(head, filler, 8192)))


def test_an_endless_line_is_refused(write):
    with pytest.raises(gpuscope.ReadError, match="line 2 is longer than the limit of 16 MiB"):
        gpuscope.load(write(b"timestamp, power.draw\n" + b"7" * (17 << 20)))


def test_a_folder_may_hold_other_things(sample, write, warnings_of):
    folder = write(sample("kineto.json"), "job/trace").parent
    write("notes", "job/README")
    write('{"seed": 1}', "job/config.json")
    write("\0\1", "job/.DS_Store")
    trace = gpuscope.load(folder.parent)
    assert (trace.ranks, trace.row_counts()["kernels"]) == ([3], 2)
    assert trace.known_diagnostics().filter(code="file-skipped").height == 2
    assert warnings_of(trace).keys() == {"file-skipped"}
    (folder / "trace").unlink()
    with pytest.raises(gpuscope.ReadError, match="README"):
        gpuscope.load(folder)


def test_a_file_named_twice_is_read_once(sample, write, tmp_path):
    path = write(sample("kineto.json"), "job/run[0].json")
    assert gpuscope.load([path, tmp_path / "**/*.json", tmp_path / "job/../job"]).paths == [path]


def test_a_pipe_can_be_read(sample, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_text, args=[sample("dcgmi.txt")], daemon=True).start()
    assert gpuscope.load(pipe).row_counts()["sensors"] == 8


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("absent", "No such file"),
        ("absent*", "none matches"),
        (".", "no files"),
        ("/dev/zero", "device"),
        (7, "not a path"),
        ([], "no trace"),
    ],
)
def test_a_path_that_leads_nowhere(path, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(gpuscope.GpuscopeError, match=cause):
        gpuscope.load(path)
