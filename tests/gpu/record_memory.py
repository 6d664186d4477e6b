"""Runs the jobs of test_memory.py on a GPU, and leaves their traces and output in a folder.

    python tests/gpu/record_memory.py FOLDER

It needs nvcc and PyTorch, and the GPU to itself. Advice cannot be worked out without polars, so
each capped job is also run under the settings that it could be given.
"""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from record import JOBS, run

from gpuscope.pool import include_dir

SETTINGS = {
    "default": "",
    "expandable": "expandable_segments:True",
    "split": "max_split_size_mb:128",
    "roundup": "roundup_power2_divisions:4",
    "collecting": "garbage_collection_threshold:0.6",
}
CAPS_PCT = (103, 106, 110, 115, 125)


def main(folder):
    folder = Path(folder).absolute()
    folder.mkdir(parents=True, exist_ok=True)

    def record(name, *job, settings=""):
        recorder = [
            sys.executable,
            "-m",
            "gpuscope",
            "record",
            "-fo",
            folder / f"memory_{name}.bin",
        ]
        command = ["env", f"PYTORCH_CUDA_ALLOC_CONF={settings}", *recorder, "--", *job]
        run(folder, f"memory_{name}", command, "")

    def train(name, settings, *arguments):
        job = [sys.executable, JOBS / "memory_train.py", *map(str, arguments)]
        record(name, *job, settings=SETTINGS[settings])

    def together(*jobs):
        with ThreadPoolExecutor(len(jobs)) as pool:
            for job in [pool.submit(*job) for job in jobs]:
                job.result()

    def needs(percent):
        printed = json.loads((folder / "memory_default.json").read_text())["stdout"]
        return json.loads(printed)["peak_requested_bytes"] * percent // 100

    pool = folder / "memory_pool"
    build = ["nvcc", "-std=c++17", "-arch=native", f"-I{include_dir()}", "-ldl", "-o", pool]
    together(
        (subprocess.run, [*build, JOBS / "memory_pool.cu"]),
        *((train, name, name) for name in SETTINGS if name != "collecting"),
        (train, "graph", "default", "--graph"),
        (train, "graph_expandable", "expandable", "--graph"),
    )
    capped = [(name, percent) for name in ("default", "expandable") for percent in CAPS_PCT]
    capped += [("split", 125), ("collecting", 125)]
    together(
        *((train, f"{n}_{p}", n, "--cap", needs(p)) for n, p in capped),
    )
    record("pool", pool)
    train("crowded", "default", "--leave", needs(40))


if __name__ == "__main__":
    main(*sys.argv[1:])
