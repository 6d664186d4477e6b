"""Runs the jobs of test_recording.py on a GPU, and leaves their traces and output in a folder.

    python tests/gpu/record.py FOLDER [NAME ...]

It needs nvcc, PyTorch, JAX, CuPy, nvidia-ml-py and cupti-python, but not polars. So the folder
can be made on a GPU node, and checked anywhere.
"""

import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

JOBS = Path(__file__).absolute().parent / "jobs"
WORKLOADS = JOBS.parents[2] / "benches/workloads"
PATIENCE_S = int(os.environ.get("GPUSCOPE_TEST_PATIENCE_S", "600"))
# Launches in each round of the endurance jobs.
ROUND = os.environ.get("GPUSCOPE_TEST_ROUND", "1000000") + "\n"
FRAMEWORKS = [sys.executable, JOBS / "frameworks.py"]
COUNTED = [sys.executable, JOBS / "count_kernels.py"]
TRAIN = [sys.executable, WORKLOADS / "train.py"]


def plan(folder):
    """Jobs by name, in waves. A wave's jobs share the GPU, and one that reads energy is alone."""

    def recorded(name, job, *flags, stdin=""):
        record = [sys.executable, "-m", "gpuscope", "record", "-f", "-o", folder / f"{name}.bin"]
        return {name: ([*record, *flags, "--", *job], stdin)}

    def plain(name, job, stdin=""):
        return {name: (job, stdin)}

    known, storm = folder / "bin/known", folder / "bin/launch_storm"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--master-addr=127.0.0.1", JOBS / "frameworks.py", "distributed"]
    together = (
        recorded("known", [known])
        | plain("known_counted", [*COUNTED, f"{known}.so"])
        | recorded("counted_first", [*COUNTED, f"{known}.so"])
        | plain("eager_counted", [*COUNTED, JOBS / "frameworks.py", "eager"])
        | recorded("torchrun", torchrun)
        | plain("blocks", [*FRAMEWORKS, "blocks", folder / "blocks"])
        | recorded("sensors", ["sleep", "1"], "--sensors-only")
        | recorded("window", [known, "0"], "--delay=5", "--duration=1")
        | plain("doctor", [sys.executable, "-m", "gpuscope", "doctor"])
    )
    for name in ["eager", "compiled", "graphs", "loader", "forked", "hard_exit", "out_of_memory"]:
        together |= recorded(name, [*FRAMEWORKS, name])
    for name in ["profiler", "jax", "jax_profiler", "cupy"]:
        together |= recorded(name, [*FRAMEWORKS, name])
    for number in (signal.SIGKILL, signal.SIGTERM, signal.SIGINT):
        together |= recorded(number.name, [known, str(number.value)])
    endurance = (
        recorded("long_storm", [storm], stdin=ROUND * 20)
        | plain("plain_storm", [storm], stdin=ROUND)
        | recorded("long_torch", [*TRAIN, "launch_bound"], stdin="100\n" * 10)
    )
    return [
        together,
        plain("energy", [*FRAMEWORKS, "energy", folder / "energy.bin"]),
        recorded("gpt2", [*TRAIN, "gpt2"], "--no-tensors", stdin="5\n150\n"),
        recorded("stalls", [folder / "bin/stalls"]),
        endurance,
    ]


def run(folder, name, command, stdin):
    env = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "OMP_NUM_THREADS": "1"}
    started = time.monotonic()
    command = ["timeout", "--kill-after=2", str(PATIENCE_S), *command]
    done = subprocess.run(command, input=stdin, env=env, capture_output=True, text=True)
    result = {
        "status": done.returncode,
        "stdin": stdin,
        "stdout": done.stdout,
        "stderr": done.stderr,
    }
    (folder / f"{name}.json").write_text(json.dumps(result))
    print(f"{name}: status {done.returncode} after {time.monotonic() - started:.0f} s", flush=True)


def build(folder):
    (folder / "bin").mkdir(parents=True, exist_ok=True)
    targets = {
        "known": [JOBS / "known.cu"],
        "known.so": [JOBS / "known.cu", "-shared", "-Xcompiler=-fPIC"],
        "stalls": [JOBS / "stalls.cu"],
        "launch_storm": [WORKLOADS / "launch_storm.cu"],
    }
    compilers = [
        subprocess.Popen(
            ["nvcc", "-O2", "-arch=native", *source, "-ldl", "-o", folder / "bin" / name]
        )
        for name, source in targets.items()
    ]
    if any(compiler.wait() for compiler in compilers):
        sys.exit("nvcc failed")


def main(folder, *names):
    folder = Path(folder).absolute()
    build(folder)
    for wave in plan(folder):
        chosen = [name for name in wave if name in names or not names]
        with ThreadPoolExecutor(len(wave)) as pool:
            for job in [pool.submit(run, folder, name, *wave[name]) for name in chosen]:
                job.result()


if __name__ == "__main__":
    main(*sys.argv[1:])
