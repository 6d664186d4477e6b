"""Runs the jobs of test_ranks.py on a GPU, and leaves their traces and output in a folder.

python tests/gpu/record_ranks.py FOLDER [NAME ...]

All jobs start together. Those that are timed then take turns, and those that hang come last.
Each of these is copied to NAME_live.bin while it hangs, and is then killed if it has not ended.
The timed jobs need a quiet GPU and a core for each rank, or they are killed before they finish.
"""

import json
import math
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from record import JOBS

# The mode, and the sizes of the tensor, pipeline and data groups.
PARALLEL = {
    "grid": ("late", 2, 2, 2),
    "spawn": ("late", 2, 1, 2),
    "stop": ("stop", 2, 1, 2),
    "graph": ("graph", 2, 1, 2),
    "stop_pipeline": ("stop", 2, 2, 1),
    "mismatch": ("mismatch", 3, 1, 1),
    "dead": ("dead", 2, 1, 1),
    "timeout": ("timeout", 2, 1, 1),
}
# How many kernels follow the one that spins. The second number fills the GPU's queue.
SPINS = {"spin": [3], "spin_queue": [3000], "spin_graph": [3, "graph"]}
TIMED = ["spawn", "grid"]
# From the start, when the timed jobs and then all must have ended. The others count from the fault.
TIMED_S, ALL_S, COPY_S, KILL_S = 92, 115, 8, 15
SETTINGS = {
    "MASTER_ADDR": "127.0.0.1",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_NVLS_ENABLE": "0",
    "OMP_NUM_THREADS": "1",
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "500",
}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


class Job:
    def __init__(self, name, folder, scratch):
        self.name, self.path = f"ranks_{name}", folder / f"ranks_{name}.bin"
        self.prefix = scratch / name
        env = os.environ | SETTINGS | {"MASTER_PORT": free_port()}
        env["TORCH_FR_DUMP_TEMP_FILE"] = str(folder / f"{self.name}_dump_")
        # Otherwise PyTorch ends a rank as soon as its socket fails.
        env["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "1" if name == "timeout" else "0"
        if name in SPINS:
            job = [scratch / "program", self.prefix, *SPINS[name]]
        else:
            job = [sys.executable, JOBS / "parallel.py", self.prefix, *PARALLEL[name]]
            if name != "spawn":
                env["WORLD_SIZE"] = str(math.prod(PARALLEL[name][1:]))
                each = 'for r in $(seq $WORLD_SIZE); do RANK=$((r - 1)) "$@" & done; wait'
                job = ["sh", "-c", f"ulimit -c 0; {each}", "sh", *job]
        record = [sys.executable, "-m", "gpuscope", "record", "-f", "-o", self.path, "--", *job]
        with self.file("stdout").open("w") as stdout, self.file("stderr").open("w") as stderr:
            self.process = subprocess.Popen(
                [*map(str, record)], env=env, stdout=stdout, stderr=stderr, start_new_session=True
            )

    def file(self, suffix):
        return self.prefix.with_suffix(f".{suffix}")

    def wait(self, until, suffix="never"):
        while self.process.poll() is None and time.time() < until:
            if self.file(suffix).exists():
                return
            time.sleep(0.05)

    def hang(self, until):
        self.wait(until - KILL_S, "ready")
        self.file("go").touch()
        self.wait(until - COPY_S, "stopped")
        if not self.file("stopped").exists():
            return self.end(0)
        stopped = self.file("stopped").stat().st_mtime
        self.wait(stopped + COPY_S)
        live = self.path.with_stem(f"{self.name}_live")
        with suppress(FileNotFoundError):
            shutil.copy(self.path, live)
            shutil.copytree(f"{self.path}.parts", f"{live}.parts", dirs_exist_ok=True)
        copied_s = time.time() - stopped
        ends_itself = "spin" in self.name or "timeout" in self.name
        return self.end(min(stopped + KILL_S, until) * ends_itself, copied_s=copied_s)

    def end(self, until, **facts):
        self.wait(until)
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        facts |= {name: self.file(name).read_text()[-20_000:] for name in ("stdout", "stderr")}
        facts["status"] = self.process.wait()
        self.path.with_suffix(".json").write_text(json.dumps(facts))
        print(f"{self.name}: status {facts['status']} at {time.strftime('%X')}", flush=True)


def main(folder, *names):
    folder, began = Path(folder).absolute(), time.time()
    folder.mkdir(parents=True, exist_ok=True)
    names = names or [*PARALLEL, *SPINS]
    with tempfile.TemporaryDirectory() as temporary, ThreadPoolExecutor(len(names)) as pool:
        scratch = Path(temporary)
        jobs = {name: Job(name, folder, scratch) for name in names if name in PARALLEL}
        nvcc = ["nvcc", "-g", "-arch=native", JOBS / "spin.cu", "-o", scratch / "program"]
        if SPINS.keys() & names and subprocess.run(nvcc, check=False).returncode == 0:
            jobs |= {name: Job(name, folder, scratch) for name in names if name in SPINS}
        for job in jobs.values():
            job.wait(began + TIMED_S / 2, "ready")
        for job in [jobs.pop(name) for name in TIMED if name in jobs]:
            job.file("go").touch()
            job.end(began + TIMED_S)
        for hang in [pool.submit(job.hang, began + ALL_S) for job in jobs.values()]:
            hang.result()


if __name__ == "__main__":
    main(*sys.argv[1:])
