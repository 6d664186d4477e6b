"""Runs the jobs of test_accesses.py on a GPU, and leaves their traces and output in a folder.

    python tests/gpu/record_accesses.py FOLDER

It needs sm_90 or later, nvcc, the Sanitizer API, PyTorch, CuPy and JAX.
"""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from record import FRAMEWORKS, JOBS, WORKLOADS, run

LEVELS = ["args", "objects", "addresses"]
EXAMPLES = JOBS.parents[2] / "examples"
SOURCES = {
    "known": JOBS / "accesses_known.cu",
    "wasteful": EXAMPLES / "wasteful.cu",
    "stencil": WORKLOADS / "stencil.cu",
    "traps": JOBS / "waste_traps.cu",
}


def plan(folder):
    known, wasteful, stencil, traps = (folder / "bin" / f"accesses_{name}" for name in SOURCES)
    gpt2 = [sys.executable, JOBS / "accesses_gpt2.py"]
    jobs = {}

    def recorded(name, level, job, *flags):
        path = folder / f"accesses_{name}.bin"
        record = [sys.executable, "-m", "gpuscope", "record", "-fo", path, "--accesses", level]
        jobs[name] = [*record, *flags, "--", *job]

    compared = {
        "wasteful": [wasteful],
        "stencil": [stencil, "pipeline", "--size", "1024", "--steps", "4"],
        "gpt2": gpt2,
    }
    for name, job in compared.items():
        jobs[f"{name}_plain"] = job
        for level in LEVELS:
            recorded(f"{name}_{level}", level, job)
    for level in LEVELS:
        recorded(f"known_{level}", level, [known])
        recorded(f"traps_{level}", level, [traps])
    jobs["gpt2_block"] = [*gpt2, folder / "accesses_gpt2_block.bin"]
    recorded("host_memory", "args", [stencil, "host-memory", "--size", "2048", "--steps", "10"])
    recorded("mended", "addresses", [wasteful, "mended"])
    recorded("hazards", "objects", [known, "hazards"])
    sampling = ["--kernel=quarter", "--every-launch=2", "--every-block=4"]
    recorded("sampled", "addresses", [known], *sampling)
    for name in ["compiled", "graphs", "cupy", "jax"]:
        recorded(name, "objects", [*FRAMEWORKS, name])
    return jobs


def main(folder):
    folder = Path(folder).absolute()
    (folder / "bin").mkdir(parents=True, exist_ok=True)

    def build(name):
        program = folder / "bin" / f"accesses_{name}"
        subprocess.run(
            ["nvcc", "-g", "-O2", "-arch=native", SOURCES[name], "-o", program], check=True
        )

    jobs = plan(folder)
    with ThreadPoolExecutor(len(jobs)) as pool:
        list(pool.map(build, SOURCES))
        list(pool.map(lambda name: run(folder, f"accesses_{name}", jobs[name], ""), jobs))


if __name__ == "__main__":
    main(*sys.argv[1:])
