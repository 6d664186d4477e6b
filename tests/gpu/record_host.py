"""Runs the jobs of test_host.py on a GPU, and leaves their traces and output in a folder.

python tests/gpu/record_host.py FOLDER [NAME ...]
"""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from record import JOBS, TRAIN, run

SOAK = [sys.executable, JOBS / "host_soak.py", os.environ.get("GPUSCOPE_TEST_SOAK_S", "300")]
BUILDS = {"host_debug": ["-g"], "host_optimised": ["-O2"]}


def main(folder, *names):
    folder = Path(folder).absolute()
    (folder / "bin").mkdir(parents=True, exist_ok=True)

    def recorded(name, job, *flags, stdin=""):
        record = [sys.executable, "-m", "gpuscope", "record", "-f", "-o", folder / f"{name}.bin"]
        return {name: ([*record, *flags, "--", *job], stdin)}

    nvcc = ["nvcc", "-arch=native", JOBS / "host_native.cu", "-o"]
    compilers = {
        name: subprocess.Popen([*nvcc, folder / "bin" / name, *flags])
        for name, flags in BUILDS.items()
        if name in names or not names
    }
    waves = [
        recorded("host_planted", [sys.executable, JOBS / "host_planted.py"]),
        *(recorded(name, [folder / "bin" / name]) for name in BUILDS),
        recorded("host_soak", SOAK, "--no-tensors")
        | {"host_soak_plain": (SOAK, "")}
        | recorded("host_size", [*TRAIN, "launch_bound"], "--no-tensors", stdin="600\n"),
    ]
    for wave in waves:
        chosen = [name for name in wave if name in names or not names]
        if any(compilers[name].wait() for name in chosen if name in compilers):
            sys.exit("nvcc failed")
        with ThreadPoolExecutor(len(wave)) as pool:
            for job in [pool.submit(run, folder, name, *wave[name]) for name in chosen]:
                job.result()


if __name__ == "__main__":
    main(*sys.argv[1:])
