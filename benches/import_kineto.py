"""Loads a 1 GB PyTorch profiler trace, against HolisticTraceAnalysis on a smaller one.

    python benches/import_kineto.py TRACE.json.gz --peer-python ENV/bin/python

Both files are the given real trace, played again and again. ENV has HolisticTraceAnalysis.
The trace must have no `ProfilerStep` ranges, since that tool drops what lies outside them.
"""

import argparse
import gzip
import re
import statistics
import sys
import tempfile
from pathlib import Path

import common

import gpuscope

# Each prints the seconds that loading took, without its imports, and the kernels that it found.
OURS = """
import sys, time, gpuscope
load, threads = gpuscope.load, int(sys.argv[2])
gpuscope.set_limits(threads=threads or None)
start = time.perf_counter()
trace = load(sys.argv[1])
print(time.perf_counter() - start, trace.row_counts()["kernels"])
"""
PEER = """
import sys, time
from hta.common.trace import Trace
start = time.perf_counter()
trace = Trace(trace_dir=sys.argv[1])
trace.load_traces()
seconds = time.perf_counter() - start
print(seconds, (trace.get_trace(0)["cat"] == trace.symbol_table.sym_index["kernel"]).sum())
"""
# The whole part of each time, and each id that must stay unique.
MOVING = re.compile(r'(?:(?<="ts": )|(?<="correlation": )|(?<="External id": )|(?<="id": ))(\d+)')


def repeat(source: Path, target: Path, size_bytes: float) -> int:
    """Write the trace as many times over as fills `size_bytes`, and return that number."""
    raw = source.read_bytes()
    text = (gzip.decompress(raw) if raw.startswith(b"\x1f\x8b") else raw).decode()
    start, end = text.index('"traceEvents": [') + len('"traceEvents": ['), text.rindex("}\n  ]") + 1
    head, pieces = text[:start], MOVING.split(text[start:end])
    if "distributedInfo" not in head:
        head = head.replace("{", '{"distributedInfo": {"rank": 0},', 1)
    numbers = list(map(int, pieces[1::2]))
    copies = -int(-size_bytes // len(text))
    target.parent.mkdir()
    with target.open("w") as out:
        out.write(head)
        for copy in range(copies):
            pieces[1::2] = [str(number + copy * 1_000_000) for number in numbers]
            out.write("," * (copy > 0) + "".join(pieces))
        out.write(text[end:])
    return copies


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--peer-python", default=sys.executable)
    parser.add_argument("--gigabytes", type=float, default=1)
    parser.add_argument("--peer-megabytes", type=float, default=90)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    common.require_release_build()
    kernels = gpuscope.load(args.trace).row_counts()["kernels"]
    with tempfile.TemporaryDirectory() as folder:
        large, small = Path(folder, "large/trace.json"), Path(folder, "small/trace.json")
        counts = {
            large: kernels * repeat(args.trace, large, args.gigabytes * 1e9),
            small: kernels * repeat(args.trace, small, args.peer_megabytes * 1e6),
        }
        cases: dict[str, tuple[Path, common.Command]] = {
            "HolisticTraceAnalysis": (small, [args.peer_python, "-c", PEER, small.parent]),
            "gpuscope": (large, common.python(OURS, large, 0)),
            "gpuscope, one thread": (large, common.python(OURS, large, 1)),
        }
        rounds = [
            [common.run(command) for _, command in cases.values()] for _ in range(args.repeats)
        ]
        peer_rate = None
        for (name, (path, _)), runs in zip(cases.items(), zip(*rounds, strict=True), strict=True):
            answers = [run.stdout.splitlines()[-1].split() for run in runs]
            if any(int(count) != counts[path] for _, count in answers):
                sys.exit(f"{name} found {answers[0][1]} kernels, and there are {counts[path]}")
            times = sorted(float(seconds) for seconds, _ in answers)
            megabytes = path.stat().st_size / 1e6
            rate = megabytes / statistics.median(times)
            peer_rate = peer_rate or rate
            peak_mb = max(run.peak_mb for run in runs)
            print(
                f"{name:<22} {megabytes:5.0f} MB in {times[0]:.2f} to {times[-1]:.2f} s:",
                f"{rate:6.1f} MB/s, {rate / peer_rate:5.1f} times the peer, peak {peak_mb:.0f} MB",
            )


if __name__ == "__main__":
    main()
