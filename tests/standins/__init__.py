"""Stand-ins for the CUDA driver, CUPTI and NVML, which drive the real collector with no GPU."""

import atexit
import functools
import os
import re
import shutil
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import pytest

SOURCES = Path(__file__).parent
PATIENCE_S = 60

# What a launcher or a real toolkit around the tests would otherwise pass to the jobs.
_FOREIGN = re.compile("GPUSCOPE_|CUDA_|NVTX_|SLURM_|OMPI_|PMIX?_|RANK$|WORLD_SIZE$")


def compile_c(source, output, *flags):
    command = ["cc", "-O1", "-g", SOURCES / source, "-o", output, *flags]
    subprocess.run([*command, "-ldl", "-pthread"], check=True)
    return output


def _library(source, output, *flags):
    output.parent.mkdir(exist_ok=True)
    compile_c(source, output, "-shared", "-fPIC", f"-Wl,-soname,{output.name}", *flags)


@functools.cache
def folder():
    """The built libraries. `old/` has a CUPTI that cannot enable calls one by one, or count."""
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("the stand-in libraries need Linux and a C compiler")
    built = Path(tempfile.mkdtemp(prefix="standins-"))
    atexit.register(shutil.rmtree, built)
    driver = built / "libcuda.so.1"
    _library("cuda.c", driver)
    _library("nvml.c", built / "libnvidia-ml.so.1")
    _library("cupti.c", built / "libcupti.so.13", SOURCES / "profiler.c", driver)
    _library("cupti.c", built / "old/libcupti.so.12", driver, "-DBEFORE_12_5")
    shutil.copy(SOURCES / "gpu.py", built)
    shutil.copy(SOURCES / "nccl.py", built)
    return built


def environment(**extra):
    """An environment in which jobs find the stand-ins, and can `import gpu`."""
    env = {name: value for name, value in os.environ.items() if not _FOREIGN.match(name)}
    env["LD_LIBRARY_PATH"] = str(folder())
    env["GPUSCOPE_CUPTI"] = str(folder() / "libcupti.so.13")
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(folder()), env.get("PYTHONPATH")]))
    return env | {name: str(value) for name, value in extra.items()}


def python(code):
    """The command that runs `code`, with the usual modules imported."""
    prelude = "import gpu, gpuscope, os, signal, sys, time\n"
    return [sys.executable, "-c", prelude + textwrap.dedent(code)]


def recorded(job, output, *flags):
    """The command that records a job: Python source, or a command."""
    job = python(job) if isinstance(job, str) else job
    return [sys.executable, "-m", "gpuscope", "record", "-o", output, *flags, "--", *job]


def start(command, **env):
    """Start a command in a process group of its own, with pipes to all three streams."""
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    return subprocess.Popen(
        command, env=environment(**env), text=True, start_new_session=True, **pipes
    )


def finish(process):
    try:
        stdout, stderr = process.communicate(timeout=PATIENCE_S)
    finally:
        process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def run(command, **env):
    return finish(start(command, **env))


def record(job, output, *flags, **env):
    return run(recorded(job, output, *flags), **env)


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)


def nvidia_headers():
    """The include folders of NVIDIA's wheels under $GPUSCOPE_TEST_NVIDIA, by release."""
    root = os.environ.get("GPUSCOPE_TEST_NVIDIA")
    releases = sorted(Path(root).glob("*/nvidia")) if root else []
    return {release.parent.name: sorted(release.glob("*/include")) for release in releases}
