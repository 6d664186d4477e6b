"""Runs the jobs of test_tensors.py on a GPU, and leaves their traces and output in a folder.

    python tests/gpu/record_tensors.py FOLDER [NAME ...]

It needs nvcc, PyTorch and CuPy, but not polars.
"""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from record import JOBS, run

from gpuscope import pool


def plan(folder):
    def recorded(name, job, *flags):
        record = [sys.executable, "-m", "gpuscope", "record", "-f", "-o", folder / f"{name}.bin"]
        return {name: [*record, *flags, "--", *job]}

    def train(*options, settings=None, flags=()):
        env = ["env", f"PYTORCH_ALLOC_CONF={settings}"] if settings else []
        return [*env, sys.executable, *flags, JOBS / "tensors_train.py", *options]

    twice = [folder / f"tensors_{name}.bin" for name in ("first", "second")]
    for path in twice:
        path.unlink(missing_ok=True)
    rich = "side-stream", "graph"
    return (
        recorded("tensors_default", train(*rich))
        | recorded("tensors_expandable", train(*rich, settings="expandable_segments:True"))
        | recorded("tensors_split", train("retune", settings="max_split_size_mb:24"))
        | recorded("tensors_isolated", train(flags=["-I"]))
        | recorded("tensors_history", train("history"))
        | {"tensors_history_plain": train("history")}
        | recorded("tensors_oom", train("oom"))
        | recorded("tensors_kill", train("kill"))
        | recorded("tensors_operators", train(), "--operators")
        | recorded("tensors_compiled", train("compile"), "--operators")
        | recorded("tensors_broken", train("graph-break"), "--operators")
        | recorded("tensors_trees", train("graph-trees"))
        | recorded("tensors_capped", train(settings="per_process_memory_fraction:0.004"))
        | recorded("tensors_async", [sys.executable, JOBS / "tensors_async.py"])
        | recorded("tensors_long", [sys.executable, JOBS / "tensors_long.py"])
        | recorded("tensors_cupy", [sys.executable, JOBS / "tensors_cupy.py"])
        | recorded("tensors_pool", [folder / "bin/tensors_pool"])
        | {"tensors_twice": [sys.executable, JOBS / "tensors_twice.py", *twice]}
    )


def main(folder, *names):
    folder = Path(folder).absolute()
    (folder / "bin").mkdir(parents=True, exist_ok=True)
    flags = ["-g", "-O2", f"-I{pool.include_dir()}", "-o", folder / "bin/tensors_pool"]
    subprocess.run(["nvcc", JOBS / "tensors_pool.cu", *flags, "-ldl"], check=True)
    jobs = {name: job for name, job in plan(folder).items() if name in names or not names}
    with ThreadPoolExecutor(len(jobs)) as threads:
        list(threads.map(lambda name: run(folder, name, jobs[name], ""), jobs))


if __name__ == "__main__":
    main(*sys.argv[1:])
