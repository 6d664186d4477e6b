"""A week of `record --continuous` in two minutes, on the stand-ins: memory, disk and report time.

The job's clock runs fast, and it traces more of its steps than a real one, so that it writes more
windows than a real week would. Its kernels compress far better than real ones, so 24M here
holds about as many as the default `--keep` does. Sensors and `progress` have far fewer rows.
"""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import compare, gpuscope, require_release_build

WEEK_S = 7 * 86400
JOB = """
import gpu, gpuscope, sys, time
gpu.start(); gpu.alloc(1 << 40, 1 << 30)
names = [gpu._strdup(b"layer%d" % n) for n in range(10)]
start, day, number = time.time(), 0, 0
while (days := (time.time() - start) / 86400) < 7:
    number += 1
    with gpuscope.range("step"):
        gpu.alloc(1 << 41, 1 << 28)
        for name in names + names[:5] * (days > 4):
            gpu._call("gpu_launch", name, 100, 100_000, 0, 1, 0)
        gpu.free(1 << 41, 1 << 28)
    if days > day + 0.99:
        day += 1
        resident = int(open("/proc/self/statm").read().split()[1]) * 4096 / 1e6
        print(f"day {day}: step {number:,}, {resident:.0f} MB resident", flush=True)
"""


def build(folder: Path) -> dict[str, str]:
    """The environment of a job on the stand-ins."""
    standins, clock = Path(__file__).parents[1] / "tests/standins", folder / "fast_clock.so"
    driver, cupti = folder / "libcuda.so.1", folder / "libcupti.so.13"
    for output, *sources in [
        (driver, standins / "cuda.c"),
        (folder / "libnvidia-ml.so.1", standins / "nvml.c"),
        (cupti, standins / "cupti.c", driver),
        (clock, Path(__file__).parent / "workloads/fast_clock.c"),
    ]:
        flags = ["-O2", "-shared", "-fPIC", f"-Wl,-soname,{output.name}", "-ldl", "-pthread"]
        subprocess.run(["cc", *sources, "-o", output, *flags], check=True)
    path = os.pathsep.join([str(standins), *sys.path])
    env = {
        "LD_LIBRARY_PATH": folder,
        "GPUSCOPE_CUPTI": cupti,
        "LD_PRELOAD": clock,
        "PYTHONPATH": path,
    }
    return os.environ | {name: str(value) for name, value in env.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=120)
    parser.add_argument("--keep", default="24M")
    parser.add_argument("--window-every", default="16")
    args = parser.parse_args()
    require_release_build()
    with tempfile.TemporaryDirectory() as built, tempfile.TemporaryDirectory() as folder:
        env = build(Path(built)) | {"FAST_CLOCK": str(WEEK_S // args.seconds)}
        trace, most_bytes = Path(folder) / "week.bin", 0
        flags = "--continuous", "--keep", args.keep, "--window-every", args.window_every
        command = gpuscope("record", "-o", trace, *flags, "--", sys.executable, "-c", JOB)
        with subprocess.Popen(command, env=env) as job:
            while job.poll() is None:
                with contextlib.suppress(FileNotFoundError):
                    sizes = (file.stat().st_size for file in Path(folder).iterdir())
                    most_bytes = max(most_bytes, sum(sizes))
                time.sleep(0.01)
        print(f"disk: at most {most_bytes / 2**20:.1f} MiB, with --keep {args.keep}")
        print(compare({"report": gpuscope("report", trace)})["report"].stdout)


if __name__ == "__main__":
    main()
