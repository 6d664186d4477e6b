"""Runs the jobs of test_operators.py on a GPU, and leaves their traces and output in a folder.

    python tests/gpu/record_operators.py FOLDER [NAME ...]

It needs PyTorch and torchvision, but not polars.
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from record import JOBS, run

EAGER = ["transformer", "resnet", "varying", "checkpointed", "decoding"]
COMPILED = ["compiled", "reduced", "partly_compiled"]


def plan(folder):
    script = [sys.executable, JOBS / "operators.py"]

    def recorded(job, how, *flags):
        name = f"{job}-{how}"
        record = [sys.executable, "-m", "gpuscope", "record", "-f", "-o", folder / f"{name}.bin"]
        return name, [*record, *flags, "--", *script, job]

    return dict(
        [recorded(job, "default") for job in [*EAGER, *COMPILED, "graph", "profiled", "odd"]]
        + [recorded(job, "operators", "--operators") for job in [*EAGER, "compiled"]]
        + [(f"{job}-plain", [*script, job]) for job in [*COMPILED, "profiled"]]
        + [(f"{job}-flops", [*script, job, "flops"]) for job in ("transformer", "resnet")]
    )


def main(folder, *names):
    folder = Path(folder).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    jobs = {name: job for name, job in plan(folder).items() if name in names or not names}
    with ThreadPoolExecutor(len(jobs)) as threads:
        list(threads.map(lambda name: run(folder, name, jobs[name], ""), jobs))


if __name__ == "__main__":
    main(*sys.argv[1:])
