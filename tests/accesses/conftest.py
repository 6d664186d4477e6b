import shutil
import subprocess
import sys
import textwrap
from types import SimpleNamespace

import pytest
import standins

import gpuscope

PRELUDE = """
import gpuscope, os, time
from patched import *
A, B, C, SIZE = 1 << 30, 2 << 30, 3 << 30, 1 << 16
"""
STARTED = "start()\nfor each in (A, B, C): alloc(each, SIZE)\n"


@pytest.fixture(scope="session")
def machine(tmp_path_factory):
    """The environment in which jobs find the stand-in of patched.cpp."""
    folder = tmp_path_factory.mktemp("patched")
    shutil.copy(standins.folder() / "libnvidia-ml.so.1", folder)
    shutil.copy(standins.SOURCES / "patched.py", folder)
    flags = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-lstdc++"]
    library = standins.compile_c("patched.cpp", folder / "libcuda.so.1", *flags)
    cubin = folder / "kernels.o"
    subprocess.run(["cc", "-c", standins.SOURCES / "kernels.s", "-o", cubin], check=True)
    named = {f"GPUSCOPE_{name}": library for name in ("CUPTI", "SANITIZER", "NVRTC")}
    path = f"{folder}:{standins.environment()['PYTHONPATH']}"
    return named | {
        "LD_LIBRARY_PATH": folder,
        "PYTHONPATH": path,
        "STANDIN_CUBIN": cubin,
        "GPUSCOPE_NO_CACHE": 1,
    }


@pytest.fixture
def record(machine, tmp_path):
    """Records a job in which A, B and C are allocated. With no level, the job records itself."""

    def run(level, code, *flags, started=True, **env):
        path = tmp_path / "trace.bin"
        source = PRELUDE + STARTED * started + textwrap.dedent(code)
        job = [sys.executable, "-c", source.replace("PATH", repr(str(path)))]
        command = standins.recorded(job, path, "-f", "--accesses", level, *flags) if level else job
        done = standins.run(command, **machine | env)
        assert done.returncode == 0, done.stderr
        assert "internal error" not in done.stderr
        return SimpleNamespace(trace=gpuscope.load(path), stdout=done.stdout, stderr=done.stderr)

    return run
