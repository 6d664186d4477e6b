"""Runs the jobs of test_continuous.py on a GPU, and leaves their traces and output in a folder.

python tests/gpu/record_continuous.py FOLDER [NAME ...]
"""

import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from record import JOBS, WORKLOADS, run

GPUSCOPE = [sys.executable, "-m", "gpuscope"]
JOB = [sys.executable, JOBS / "continuous.py"]
# A window has every eighth step, and the last one is whole.
STEPS = {"eager": 8006, "graph": 8006, "late_graph": 806, "threads": 806, "ranks": 2406}


def recorded(folder, name, *flags):
    return [*GPUSCOPE, "record", "-f", "-o", folder / f"{name}.bin", "--continuous", *flags, "--"]


def capture(folder, name):
    """Notes when each of three captures was asked for."""
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    command = [*recorded(folder, name, "--window-every=1000000000"), *JOB, "eager", "0"]
    job, asked_ns, said = subprocess.Popen(command, text=True, **pipes), [], ""
    try:
        job.stdout.readline()
        time.sleep(2)
        for _ in range(3):
            asked_ns.append(time.time_ns())
            ask = [*GPUSCOPE, "capture", folder / f"{name}.bin", "--duration=300ms"]
            said += subprocess.run(ask, capture_output=True, text=True, timeout=60).stderr
        said += job.communicate(timeout=60)[1]
    finally:
        job.terminate()
    done = {"status": job.poll(), "stdout": json.dumps({"asked_ns": asked_ns}), "stderr": said}
    (folder / f"{name}.json").write_text(json.dumps(done))


def storm(folder, name):
    """Windows open and close by the clock, on a thread that is nearly always inside a launch."""
    program, path = folder / "launch_storm", folder / f"{name}.bin"
    subprocess.run(["nvcc", "-arch=native", WORKLOADS / "launch_storm.cu", "-o", program])
    job = subprocess.Popen([*recorded(folder, name), program], stdin=subprocess.PIPE, text=True)
    print(10**9, file=job.stdin, flush=True)
    time.sleep(4)
    ask = [*GPUSCOPE, "capture", path, "--duration=100ms"]
    said = [subprocess.run(ask, capture_output=True, text=True, timeout=60) for _ in range(10)]
    job.terminate()
    job.wait()
    done = {"status": max(it.returncode for it in said), "stdout": "", "stderr": said[-1].stderr}
    path.with_suffix(".json").write_text(json.dumps(done))


def loading(folder, name):
    """Windows open and close while another thread loads modules and fills CUPTI's buffers."""
    program = folder / "loading"
    subprocess.run(["nvcc", "-arch=native", JOBS / "loading.cu", "-lcuda", "-ldl", "-o", program])
    run(folder, name, [*recorded(folder, name, "--window-every=8"), program], "")


def main(folder, *names):
    folder = Path(folder).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    jobs = {}
    for mode, steps in STEPS.items():
        name = f"continuous_{mode}"
        jobs[name] = [*recorded(folder, name, "--window-every=8"), *JOB, mode, str(steps)]
        jobs[f"{name}_plain"] = [*JOB, mode, str(steps)]
    with ThreadPoolExecutor(len(jobs)) as pool:
        chosen = [name for name in jobs if name in names or not names]
        for job in [pool.submit(run, folder, name, jobs[name], "") for name in chosen]:
            job.result()
    for job in (capture, storm, loading):
        if (name := f"continuous_{job.__name__}") in names or not names:
            job(folder, name)


if __name__ == "__main__":
    main(*sys.argv[1:])
