"""The memory that gpuscope needs for large snapshots, and for a flame graph of a million blocks.

    python benches/memory_limits.py FOLDER

It writes 500 MB there.
"""

import pickle
import struct
import sys
from pathlib import Path

import polars as pl
from common import compare, python, require_release_build
from common import gpuscope as command

import gpuscope

SNAPSHOT_BYTES = 495_000_000
BLOCKS, DEPTH, STACKS = 1_000_000, 30, 200
SUMMARY = "import sys, gpuscope; gpuscope.load(sys.argv[1]).memory_summary()"


def write_snapshot(path: Path) -> None:
    """Entries as PyTorch writes them: keys and frames are shared, and all else is new each time."""
    keys = ["action", "addr", "size", "stream", "time_us", "compile_context", "frames"]
    words = [*keys, "alloc", "free_requested", "free_completed"]
    frames = [{"name": f"f{n}", "filename": "model.py", "line": n + 1} for n in range(STACKS)]

    def plain(value: object) -> bytes:
        if isinstance(value, dict):
            return b"}(" + b"".join(plain(one) for pair in value.items() for one in pair) + b"u"
        if isinstance(value, str):
            return pickle.SHORT_BINUNICODE + bytes([len(value)]) + value.encode()
        return pickle.LONG1 + struct.pack("<Bq", 8, value)

    def shared(slot: int) -> bytes:
        return pickle.BINGET + bytes([slot])

    def entry(number: int) -> bytes:
        block, action = divmod(number, 3)
        stack = b"".join(shared(len(words) + (block + n) % STACKS) for n in range(14))
        values = [shared(len(keys) + action), plain(block % 4096 * 512), b"M\0\2", b"K\0"]
        values += [b"TIME", plain("N/A") + pickle.MEMOIZE, b"]\x94(" + stack + b"e"]
        return b"}\x94(" + b"".join(shared(key) + value for key, value in enumerate(values)) + b"u"

    batch = [entry(number).split(b"TIME") for number in range(999)]
    with path.open("wb") as out:
        out.write(b"\x80\x04" + b"".join(plain(one) + b"\x940" for one in [*words, *frames]))
        segment = plain({"address": 0, "total_size": 2 << 20})
        out.write(
            b"}(" + plain("segments") + b"]" + segment + b"a" + plain("device_traces") + b"]]"
        )
        while (time_us := out.tell()) < SNAPSHOT_BYTES:
            out.write(b"(" + b"".join(map(plain(time_us).join, batch)) + b"e")
        out.write(b"au.")


def write_blocks(path: Path) -> None:
    number = pl.int_range(BLOCKS)
    events = pl.select(
        time_ns=number, address=number * 512, stack=number % STACKS, size_bytes=512
    ).with_columns(action=pl.lit("alloc"), layer=pl.lit("pytorch"), device=0)
    frame = pl.int_range(STACKS * DEPTH)
    stacks = pl.select(stack=frame // DEPTH, depth=frame % DEPTH, line=frame + 1).with_columns(
        function=pl.lit("forward"), file=pl.lit("/env/site-packages/torch/nn/modules/module.py")
    )
    gpuscope.from_frames(memory_events=events, stacks=stacks).save(path)


def main(scratch: str) -> None:
    folder = Path(scratch)
    one, eight, blocks = folder / "large.pickle", folder / "ranks", folder / "blocks.bin"
    if not blocks.exists():
        eight.mkdir(parents=True, exist_ok=True)
        write_snapshot(one)
        for rank in range(8):
            (eight / f"rank{rank}.pickle").hardlink_to(one)
        write_blocks(blocks)
    require_release_build()
    commands = {
        "a snapshot of 495 MB": python(SUMMARY, one),
        "eight of them": python(SUMMARY, eight),
        "folded stacks of a million blocks": command("export", blocks, "-o", folder / "a.folded"),
    }
    compare(commands, repeats=1)


if __name__ == "__main__":
    main(*sys.argv[1:])
