"""Traces in zstd and zip."""

import gzip
import io
import struct
import zipfile
from pathlib import Path

import pytest
from polars.testing import assert_frame_equal

import gpuscope

ROOT = Path(__file__).parents[2]


def zstd(content, repeats=0):
    """A frame of raw blocks, and then `repeats` blocks of 128 KiB of spaces."""
    raws = [content[at : at + 1000] for at in range(0, len(content), 1000)]
    blocks = [(len(raw) << 3).to_bytes(3, "little") + raw for raw in raws]
    blocks += [(2**17 << 3 | 2).to_bytes(3, "little") + b" "] * repeats
    return b"\x28\xb5\x2f\xfd\0\x38" + b"".join(blocks) + b"\1\0\0"


def zipped(files, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", method) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


PACKERS = {
    "zstd": zstd,
    "two frames": lambda content: zstd(content[:99]) + zstd(content[99:]),
    "zip": lambda content: zipped({"a/x": content, "__MACOSX/a/._x": "junk"}),
    "gzip in zip": lambda content: zipped({"x": gzip.compress(content)}, zipfile.ZIP_STORED),
}


@pytest.mark.parametrize("packer", PACKERS)
@pytest.mark.parametrize("name", ["kineto.json", "raw.csv", "smi.csv", "sqlite", "native"])
def test_a_packed_file_reads_as_the_plain_one(packer, name, sample, database, write):
    special = {"sqlite": database, "native": lambda: ROOT / "tests/golden/v1.bin"}
    path = special[name]() if name in special else write(sample(name), "plain/input")
    packed = write(PACKERS[packer](path.read_bytes()), "packed/input")
    plain = gpuscope.load(path)
    for found in map(gpuscope.load, (packed, packed.parent)):
        assert found.paths == [packed]
        for table in plain.row_counts():
            assert_frame_equal(found.table(table), plain.table(table), check_exact=True)


def test_a_zip_is_a_folder_and_is_never_replaced(write, cli, tmp_path):
    dump = gzip.decompress((ROOT / "examples/out-of-memory.pickle.gz").read_bytes())
    path = write(zipped({"job/rank7.pickle": dump, "../notes": "hello"}), "in/job.zip")
    trace = gpuscope.load(path)
    assert (trace.ranks, trace.paths[0]) == ([7], path / "job/rank7.pickle")
    assert "job.zip/notes was skipped" in "".join(trace.known_diagnostics()["message"])
    assert "one of the inputs" in cli("convert", path, "-o", path, "--force").stderr
    assert list(tmp_path.rglob("*")) == [path.parent, path]
    with pytest.raises(gpuscope.ReadError, match="only if you name it"):
        gpuscope.load(path.parent)


def test_a_cut_zstd_stream_gives_what_came_before(sample, write, warnings_of):
    text = sample("smi.csv").encode()
    trace = gpuscope.load(write(zstd(text)[:-9]))
    assert "bad-zstd" in warnings_of(trace)
    assert trace.row_counts()["sensors"]


def stating(size):
    archive = bytearray(zipped({"x": "[]"}))
    struct.pack_into("<I", archive, archive.index(b"PK\1\2") + 24, size)
    return bytes(archive)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (zstd(b'{"traceEvents": [', repeats=2**16), "decompression bomb"),
        (gzip.compress(zstd(b"timestamp, power.draw\n", 2**16)), "decompression bomb"),
        (zstd(zstd(zstd(b"[]"))), "layers"),
        (stating(2**31), "decompression bomb"),
        (stating(1), "Bad CRC"),
        (zipped({"x": "[]"})[:-9], "could not be unpacked"),
        (zipped({"x": "[]"}, zipfile.ZIP_BZIP2), "other than deflate"),
        (zipped({"a/" * 40 + "x": "[]"}), "32 levels"),
        (zipped({"x": zipped({"x": "[]"})}), "inside another"),
        (zipped({"model/data.pkl": "", "model/version": "3"}), "checkpoint"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_the_file_and_the_cause(content, cause, write):
    with pytest.raises(gpuscope.ReadError, match=f"puzzle.*{cause}"):
        gpuscope.load(write(content, "puzzle"))
