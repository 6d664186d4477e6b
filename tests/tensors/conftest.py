"""Runs jobs under the real collector, with stand-ins for the driver, PyTorch and CuPy."""

import dataclasses
import functools
import json
import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import polars as pl
import pytest
import standins

import gpuscope

FRAMEWORKS = Path(__file__).parent / "frameworks"


@dataclasses.dataclass
class Run:
    done: subprocess.CompletedProcess
    script: Path
    path: Path

    def with_trace(self, path):
        return dataclasses.replace(self, path=path)

    @functools.cached_property
    def trace(self):
        return gpuscope.load(self.path)

    @functools.cached_property
    def _stacks(self):
        return self.trace.stacks.sort("depth").collect()

    @property
    def json(self):
        return json.loads(self.done.stdout)

    @property
    def codes(self):
        return set(self.trace.diagnostics.collect()["code"])

    @property
    def stderr_warnings(self):
        """Those of the hooks, without what the command says of the trace at its end."""
        lines = [line for line in self.done.stderr.splitlines() if line.startswith("gpuscope: ")]
        return [line for line in lines if self.path.name not in line and "no trace" not in line]

    def events(self, layer):
        return (
            self.trace.memory_events.filter(layer=layer)
            .sort("time_ns", maintain_order=True)
            .collect()
        )

    def metadata(self, key):
        return self.trace.metadata.filter(key=key).collect()["value"].to_list()

    def frames(self, stack):
        return self._stacks.filter(stack=stack)

    def own_lines(self, stack):
        return self.frames(stack).filter(pl.col("file") == str(self.script))["line"].to_list()

    def line(self, mark):
        """The line of the job that ends with this comment."""
        lines = enumerate(self.script.read_text().splitlines(), 1)
        return next(number for number, text in lines if text.endswith(f"# {mark}"))


@pytest.fixture(scope="session")
def frameworks():
    return FRAMEWORKS


@pytest.fixture(scope="session")
def libraries(tmp_path_factory):
    standins.folder()
    if not shutil.which("c++"):
        pytest.skip("the stand-in for PyTorch needs a C++ compiler")
    folder = tmp_path_factory.mktemp("torch")
    for name in ("c10_cuda", "torch_cpu"):
        flags = ["-std=c++17", "-shared", "-fPIC", "-pthread", "-o", folder / f"lib{name}.so"]
        subprocess.run(["c++", FRAMEWORKS / f"{name}.cpp", *flags], check=True)
    return folder


@pytest.fixture
def stripped_libraries(libraries, tmp_path):
    folder = shutil.copytree(libraries, tmp_path / "stripped")
    subprocess.run(["strip", folder / "libc10_cuda.so"], check=True)
    return folder


@pytest.fixture
def job(libraries, tmp_path):
    """Runs Python source, or a command, under `gpuscope record` with the given flags."""

    def run(
        source="", *flags, command=None, python=(sys.executable,), env=(), status=0, recorded=True
    ):
        script, path = tmp_path / "job.py", tmp_path / "trace.bin"
        script.write_text(textwrap.dedent(source), encoding="utf-8")
        command = command or [*python, script]
        search = os.pathsep.join([str(FRAMEWORKS), standins.environment()["PYTHONPATH"]])
        env = {"STANDIN_TORCH_LIBRARIES": libraries, "PYTHONPATH": search, **dict(env)}
        done = standins.run(
            standins.recorded(command, path, *flags) if recorded else command, **env
        )
        # A shell reports a signal as 128 more than its number.
        assert done.returncode in (status, 128 - status if status < 0 else status), done.stderr
        return Run(done, script, path)

    return run
