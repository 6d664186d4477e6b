"""Runs known kernels under the collector and under cupti-python, and compares what each saw."""

import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

from gpuscope import _core
from gpuscope._common.sanitize import printable
from gpuscope._doctor.job import CANNOT_LAUNCH, LAUNCHES, Launch
from gpuscope.errors import GpuscopeError

_PATIENCE_S = 60
_JOB = ["-m", "gpuscope._doctor.job"]
# A kernel takes a few microseconds to start and end, and some GPUs' timers tick coarsely.
_SLACK_NS, _SLACK_SHARE = 15_000, 0.05


def python(*arguments: str) -> subprocess.CompletedProcess[str]:
    """Run this Python, with this gpuscope and no profiler. A broken driver may crash or hang it."""
    env = {name: value for name, value in os.environ.items() if "_INJECTION64_" not in name}
    home = str(Path(__file__).absolute().parents[2])
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [env.get("PYTHONPATH"), home]))
    command = [sys.executable, *arguments]
    try:
        return subprocess.run(
            command, env=env, capture_output=True, text=True, errors="replace", timeout=_PATIENCE_S
        )
    except subprocess.TimeoutExpired:
        return subprocess.CompletedProcess(command, -9, "", f"no answer came in {_PATIENCE_S} s")


def failure(done: subprocess.CompletedProcess[str]) -> str:
    said = [line for line in done.stderr.splitlines() if not line.startswith("gpuscope: wrote")]
    return f"ended with status {done.returncode}" + "".join(f": {line}" for line in said[-1:])


def difference(found: list[Launch], expected: list[Launch]) -> str | None:
    """The first way in which `found` is not what was `expected`."""
    counts, due = (Counter(it.name for it in launches) for launches in (found, expected))
    for name in due | counts:
        if counts[name] != due[name]:
            return f"{counts[name]} launches of {name[:60]!r}, against {due[name]}"
        ours, theirs = ([it for it in side if it.name == name] for side in (found, expected))
        for one, other in zip(ours, theirs, strict=True):
            if (one.grid, one.block) != (other.grid, other.block):
                return f"{name} on {one.grid} × {one.block}, against {other.grid} × {other.block}"
        # Other work on the GPU can only make a launch longer, so the shortest is compared.
        least, due_ns = (min(it.duration_ns for it in side) for side in (ours, theirs))
        if abs(least - due_ns) > _SLACK_NS + _SLACK_SHARE * due_ns:
            return f"{name} lasting {least / 1000:,.1f} µs, against {due_ns / 1000:,.1f}"
    return None


def _read(path: Path) -> list[Launch]:
    """A trace's kernels, by way of its export, as a GPU node may have no polars."""
    export = path.with_suffix(".json")
    _core.load([(path, path, False)], None, None).write_perfetto(export, False)
    return [
        Launch(it["name"], it["args"].get("grid"), it["args"].get("block"), round(1000 * it["dur"]))
        for it in json.loads(export.read_text())["traceEvents"]
        if it.get("cat") == "kernel"
    ]


def compare(library: str) -> list[tuple[str, bool, str]]:
    """Each check's subject, whether it passed, and what was seen. `library` is a libcupti."""
    with tempfile.TemporaryDirectory(prefix="gpuscope-") as folder:
        path = Path(folder, "doctor.bin")
        output = str(path).replace("%", "%%")
        done = python("-m", "gpuscope", "record", "-o", output, "--", sys.executable, *_JOB)
        if done.returncode == CANNOT_LAUNCH:
            return [("launch", False, f"a job of a few kernels {failure(done)}")]
        if done.returncode != 0:
            return [("kernels", False, f"under the collector, a job {failure(done)}")]
        try:
            ours = _read(path)
        except GpuscopeError as error:
            return [("kernels", False, printable(str(error)))]
    if wrong := difference(ours, LAUNCHES):
        first = "kernels", False, f"the collector saw {wrong} launched"
    else:
        first = "kernels", True, f"{len(ours)} launches have the right names, grids and durations"
    return [first, ("cupti-python", *_against_cupti_python(ours, library))]


def _against_cupti_python(ours: list[Launch], library: str) -> tuple[bool, str]:
    if not find_spec("cupti"):
        return False, "not installed, so the comparison with it was left out"
    done = python(*_JOB, library)
    if done.returncode != 0:
        return False, f"under it, a job {failure(done)}"
    theirs = [Launch(*it) for it in json.loads(done.stdout.splitlines()[-1])]
    if wrong := difference(ours, theirs):
        return False, f"the collector saw {wrong} under cupti-python"
    return True, "it saw the same names, counts, grids and durations as the collector"
