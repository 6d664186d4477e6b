"""Makes all the recordings that the GPU tests read, and packs them to be checked elsewhere.

    python tests/gpu/record_all.py OUTPUT [GROUP ...]

OUTPUT gets at most four pieces of 16 MiB. To check them, anywhere:

    mkdir FOLDER && cat OUTPUT/recordings.tar.xz.* | tar -xJ -C FOLDER
    GPUSCOPE_TEST_RECORDINGS=FOLDER pytest -m gpu tests/gpu

It packs after each wave, so a run that is cut short keeps the groups that it finished.
"""

import lzma
import os
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).absolute().parent
PIECE_BYTES, PIECES = 16_000_000, 4
# A wave's groups run side by side. The later ones read time, energy, free memory or counters.
WAVES = [
    ["tensors", "accesses"],
    ["operators"],
    ["recording"],
    ["memory"],
    ["counters"],
    ["host"],
    ["continuous"],
    ["ranks"],
    ["repeats"],
    ["energy"],
    ["bench"],
]
# At their full length, the endurance jobs alone would fill the pieces.
LAUNCHES_PER_ROUND = "200000"


def command(group, folder):
    if group == "bench":
        flags = ["--device=0", "--seconds=1", "-o", folder / "bench.json"]
        return [sys.executable, "-m", "gpuscope", "bench", *flags]
    script = "record.py" if group == "recording" else f"record_{group}.py"
    return [sys.executable, HERE / script, folder]


def compressed(name, content):
    """A member of a tar archive, as an xz stream. Such streams may be joined."""
    entry = tarfile.TarInfo(name)
    entry.size = len(content)
    return lzma.compress(entry.tobuf() + content + bytes(-len(content) % 512), preset=0)


def pack(folder, output, members):
    """Packs all but the programs, and leaves out the largest files if it must."""
    for file in folder.rglob("*"):
        name = str(file.relative_to(folder))
        if name not in members and not os.access(file, os.X_OK):
            members[name] = compressed(name, file.read_bytes())
    archive, end = bytearray(), lzma.compress(bytes(1024))
    for name in sorted(members, key=lambda name: len(members[name])):
        if len(archive) + len(members[name]) + len(end) <= PIECES * PIECE_BYTES:
            archive += members[name]
        else:
            print(f"left out {name}: {len(members[name]):,} bytes do not fit")
    archive += end
    for number, start in enumerate(range(0, len(archive), PIECE_BYTES)):
        (output / f"recordings.tar.xz.{number}").write_bytes(archive[start : start + PIECE_BYTES])
    print(f"packed {len(archive):,} bytes", flush=True)


def main(output, *groups):
    known = [group for wave in WAVES for group in wave]
    if not set(groups) <= set(known):
        sys.exit(f"the groups are {', '.join(known)}")
    output = Path(output)
    output.mkdir(parents=True, exist_ok=True)
    os.environ.setdefault("GPUSCOPE_TEST_ROUND", LAUNCHES_PER_ROUND)
    os.environ.setdefault("GPUSCOPE_TEST_PATIENCE_S", "240")
    members, failed = {}, False
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for wave in WAVES:
            started = time.monotonic()
            chosen = [group for group in wave if group in groups or not groups]
            for group, job in [(it, subprocess.Popen(command(it, folder))) for it in chosen]:
                failed |= job.wait() != 0
                print(f"== {group}: status {job.returncode}, {time.monotonic() - started:.0f} s")
            if chosen:
                pack(folder, output, members)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
