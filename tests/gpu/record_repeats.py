"""Runs the jobs of test_repeats.py on a GPU, and leaves their traces in a folder.

    python tests/gpu/record_repeats.py FOLDER [JOB ...]

It needs nvcc and PyTorch, and the GPU to itself. Each job runs several times, for different
lengths, and with one kernel slowed. The runs start side by side, and take turns on the GPU.
"""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from record import JOBS, run

STEPS = {
    "cuda": {"same": [600, 600, 600, 900, 300], "slow": [600, 600, 400]},
    "transformer": {"same": [60, 60, 90, 30], "slow": [60, 40]},
    "launch_bound": {"same": [150, 150, 100], "slow": [150]},
    "convolutions": {"same": [60, 60, 40], "slow": [60]},
}


def commands(folder, job):
    turn = folder / "turn"
    for kind, lengths in STEPS[job].items():
        for number, steps in enumerate(map(str, lengths)):
            name = f"repeat_{job}_{kind}_{number}"
            record = [sys.executable, "-m", "gpuscope", "record", "-fo", folder / f"{name}.bin"]
            if job == "cuda":
                slow = ["slow"] * (kind == "slow")
                yield name, ["flock", turn, *record, "--", folder / "repeated", steps, *slow]
            else:
                script = [sys.executable, JOBS / "repeated.py", job, steps, turn]
                yield name, [*record, "--", *script, *["--slow"] * (kind == "slow")]
    if job == "transformer":
        script = [sys.executable, JOBS / "repeated.py", job, "8", turn]
        yield "repeat_kineto", [*script, "--kineto", folder / "repeat_kineto.json.gz"]


def main(folder, *jobs):
    folder = Path(folder).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / "repeated").exists():
        build = ["nvcc", "-O2", "-arch=native", JOBS / "repeated.cu", "-o", folder / "repeated"]
        subprocess.run(build, check=True)
    # The CUDA program is ready at once, and would share the GPU with PyTorch's start-up.
    for first in (True, False):
        chosen = [job for job in jobs or STEPS if (job == "cuda") == first]
        runs = [each for job in chosen for each in commands(folder, job)]
        with ThreadPoolExecutor(len(runs) or 1) as pool:
            list(pool.map(lambda each: run(folder, *each, ""), runs))


if __name__ == "__main__":
    main(*sys.argv[1:])
