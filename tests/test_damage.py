"""Files that are empty, cut, corrupt or from the future."""

import polars as pl
import pytest

import gpuscope

CHUNK = 65_536
ROWS = 3 * CHUNK


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    start = pl.int_range(ROWS) * 1000
    took = pl.int_range(ROWS).hash(1) % 900
    kernels = pl.select(start_ns=start, end_ns=start + took.cast(pl.Int64), name=pl.lit("gemm"))
    path = tmp_path_factory.mktemp("damage") / "whole.bin"
    gpuscope.from_frames(kernels=kernels).save(path)
    return path.read_bytes()


def flipped(data, offset):
    return data[:offset] + bytes([data[offset] ^ 0x40]) + data[offset + 1 :]


DAMAGE = {
    "unfinished": (lambda data: data[:-48], ROWS, "was not closed"),
    "torn-tail": (lambda data: data[: len(data) * 5 // 6], 2 * CHUNK, "is cut off"),
    "corrupt-chunk": (lambda data: flipped(data, len(data) // 2), 2 * CHUNK, "checksum"),
    "corrupt-bytes": (lambda data: flipped(data, 30), ROWS, "belong to no chunk"),
    "newer-version": (lambda data: data[:8] + b"\x07" + data[9:], ROWS, "format version 7"),
}


@pytest.mark.parametrize("code", DAMAGE)
def test_every_intact_chunk_is_read_and_the_cause_is_named(whole, tmp_path, cli, code):
    spoil, rows, cause = DAMAGE[code]
    path = tmp_path / "bad.bin"
    path.write_bytes(spoil(whole))
    with pytest.warns(gpuscope.DamagedTraceWarning, match=f"bad.bin .*{cause}"):
        summary = gpuscope.load(path).kernel_summary()
    assert summary.select("name", "count").rows() == [("gemm", rows)]

    done = cli("kernels", path)
    assert (done.returncode, done.stderr.count(cause)) == (0, 1)
    assert f"{rows:,}" in done.stdout


@pytest.mark.filterwarnings("ignore::gpuscope.DamagedTraceWarning")
def test_a_loss_is_counted_unasked_and_stays_on_record_in_a_copy(whole, tmp_path):
    (tmp_path / "bad.bin").write_bytes(flipped(whole, len(whole) // 2))
    gpuscope.load(tmp_path / "bad.bin").save(tmp_path / "copy.bin")
    for name in ("bad.bin", "copy.bin"):
        errors = gpuscope.load(tmp_path / name).diagnostics.filter(severity="error")
        assert errors.select("code", "count").collect().rows() == [("corrupt-chunk", CHUNK)]


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda data: b"", "empty"),
        (lambda data: data[:30], "cut off after 30 bytes"),
        (lambda data: bytes(range(256)) * 9, "not a|no format|not in"),
        (lambda data: data[:8] + b"\x07\0\0\0" + bytes(999), "version 7.*upgrade"),
    ],
)
def test_a_file_with_nothing_to_read_is_an_error(whole, tmp_path, cli, spoil, cause):
    path = tmp_path / "bad.bin"
    path.write_bytes(spoil(whole))
    with pytest.raises(gpuscope.ReadError, match=f"bad.bin: .*({cause})"):
        gpuscope.load(path)
    done = cli("info", path)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
