"""Seeds each fuzz target from the test fixtures, and runs it.

cargo install cargo-fuzz
python fuzz/run.py [--seconds 600] [TARGET ...]
"""

import argparse
import gzip
import pickle
import re
import resource
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import polars as pl

import gpuscope

FUZZ = Path(__file__).resolve().parent
FIXTURES = FUZZ.parent / "tests/importers/fixtures"
TARGETS = sorted(path.stem for path in (FUZZ / "fuzz_targets").glob("*.rs"))
LIMITS = ["-timeout=60", "-rss_limit_mb=1024", "-malloc_limit_mb=256", "-max_len=16384"]


def snapshot() -> object:
    frames = [{"filename": "train.py", "line": 3, "name": "step"}]
    block = {"address": 1 << 40, "size": 512, "requested_size": 400, "frames": frames}
    segment = {"device": 0, "address": 1 << 40, "total_size": 2 << 20, "stream": 0}
    blocks = [{**block, "state": "active_allocated"}]
    actions = ["segment_alloc", "alloc", "free_requested", "free_completed", "alloc", "oom"]
    events = [
        {"action": action, "addr": 1 << 40, "size": 400, "time_us": time, "frames": frames}
        for time, action in enumerate(actions)
    ]
    return {
        "segments": [
            {**segment, "segment_pool_id": (0, 0), "is_expandable": False, "blocks": blocks}
        ],
        "device_traces": [events],
        "allocator_settings": {"PYTORCH_CUDA_ALLOC_CONF": "max_split_size_mb:64"},
    }


def seed(corpus: Path) -> None:
    for target in TARGETS:
        (corpus / target).mkdir(parents=True, exist_ok=True)
    texts = {
        "kineto": ["kineto.json"],
        "ncu": ["details.csv", "raw.csv"],
        "power_log": ["smi.csv", "dmon.txt", "dcgmi.txt"],
    }
    for target, names in texts.items():
        for name in names:
            shutil.copy(FIXTURES / name, corpus / target)
            (corpus / target / f"{name}.gz").write_bytes(
                gzip.compress((FIXTURES / name).read_bytes())
            )
            gpuscope.load(FIXTURES / name).save(corpus / "native" / name)
    # Columns this long take the codecs that short ones never do.
    starts = pl.int_range(3000, eager=True) ** 2
    kernels = pl.DataFrame({"start_ns": starts, "end_ns": starts + starts % 97, "name": "k"})
    gpuscope.from_frames(kernels=kernels).save(corpus / "native/long")
    for protocol in range(2, 6):
        (corpus / f"snapshot/{protocol}").write_bytes(pickle.dumps(snapshot(), protocol))
    (corpus / "nsys/export").unlink(missing_ok=True)
    with closing(sqlite3.connect(corpus / "nsys/export")) as database:
        database.executescript((FIXTURES / "nsys.sql").read_text())


def fuzz(target: str, seconds: int) -> bool:
    program = next(FUZZ.glob(f"target/*/release/{target}"))
    artifacts = FUZZ / "artifacts" / target
    artifacts.mkdir(parents=True, exist_ok=True)
    options = [
        f"-max_total_time={seconds}",
        f"-artifact_prefix={artifacts}/",
        "-print_final_stats=1",
    ]
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    command = [program, FUZZ / "corpus" / target, *LIMITS, *options]
    done = subprocess.run(command, stderr=subprocess.PIPE, text=True, errors="replace")
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu_s = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    if done.returncode:
        print(f"{target} FAILED\n{done.stderr[-4000:]}", flush=True)
        return False
    stats = dict(re.findall(r"stat::(\w+): +(\d+)", done.stderr))
    runs, peak_mb = int(stats["number_of_executed_units"]), stats["peak_rss_mb"]
    print(
        f"{target:<10} {seconds} s, {cpu_s:.0f} s of CPU, {runs:,} inputs, {peak_mb} MB", flush=True
    )
    return True


def main() -> int:
    parser = argparse.ArgumentParser(description="Run the fuzz targets, one after another.")
    parser.add_argument("targets", nargs="*", default=TARGETS, help=", ".join(TARGETS))
    parser.add_argument("--seconds", type=int, default=600)
    parser.add_argument("--no-build", action="store_true")
    args = parser.parse_args()
    if not args.no_build:
        # With no sanitizer it builds on stable Rust. Overflow checks and assertions are on.
        subprocess.run(["cargo", "fuzz", "build", "--sanitizer", "none"], cwd=FUZZ, check=True)
    seed(FUZZ / "corpus")
    failures = [target for target in args.targets if not fuzz(target, args.seconds)]
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
