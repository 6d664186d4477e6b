"""Checks of what this machine can record."""

import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from gpuscope.errors import GpuscopeError
from gpuscope.recording import _library

_PATIENCE_S = 60
_PROBE = """
import sys
sys.path.insert(0, sys.argv[1])
from gpuscope.recording import _library
print(_library.probe(), end="")
"""

_ADVICE = {
    "collector": "Install gpuscope on this machine from its source, with Rust.",
    "driver": (
        "Record on a machine with an NVIDIA GPU; traces can be analysed here. In a container, "
        "pass --gpus all. On a cluster, ask for a GPU node. Check CUDA_VISIBLE_DEVICES."
    ),
    "nvml": (
        "Kernels and memory can be recorded without it, but not energy. It comes with the "
        "driver; a container needs `utility` in NVIDIA_DRIVER_CAPABILITIES."
    ),
    "sensors": "Kernels and memory can be recorded on this GPU, but not energy.",
    "cupti": "Until then, --sensors-only records power and energy. A job may bring its own CUPTI.",
    "counters": "Only --counters needs them. Occupancy in theory, and most findings, do not.",
    "sanitizer": "Only --accesses objects and addresses need it.",
    "other profiler": "Leave that profiler, or unset CUDA_INJECTION64_PATH.",
    "probe": "Check that nvidia-smi works. GPUSCOPE_CUPTI can name another libcupti.",
}


class Check(NamedTuple):
    subject: str
    ok: bool
    detail: str
    advice: str | None


def _check(subject: str, ok: bool, detail: str) -> Check:
    return Check(subject, ok, detail, None if ok else _ADVICE[subject])


def checks() -> list[Check]:
    try:
        _library.load()
        found = [_check("collector", True, str(_library.path()))]
    except GpuscopeError as error:
        return [_check("collector", False, str(error))]
    if tool := _library.other_tool():
        found.append(_check("other profiler", False, f"{tool} is injected into every job"))
    return found + _probe()


def _probe() -> list[Check]:
    """Ask in another process, because a broken driver may crash or hang whoever asks."""
    command = [sys.executable, "-c", _PROBE, str(Path(__file__).absolute().parents[2])]
    env = {name: value for name, value in os.environ.items() if "_INJECTION64_" not in name}
    try:
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=_PATIENCE_S)
    except subprocess.TimeoutExpired:
        return [_check("probe", False, f"the driver did not answer in {_PATIENCE_S} s")]
    if done.returncode != 0:
        return [_check("probe", False, f"asking the driver ended with status {done.returncode}")]
    rows = [line.split("\t", 2) for line in done.stdout.splitlines() if line.count("\t") >= 2]
    return [_check(subject, state == "ok", detail) for subject, state, detail in rows]


def verdict(found: list[Check]) -> str:
    working = {check.subject for check in found if check.ok}
    blocked = any(check.subject == "other profiler" for check in found)
    kernels = {"driver", "cupti"} <= working and not blocked
    if kernels and "sensors" in working:
        return "This machine can record kernels, memory and energy."
    if kernels:
        return "This machine can record kernels and memory, but not energy."
    if "sensors" in working:
        return "This machine can record only power and energy, with --sensors-only."
    return "This machine cannot record. It can still analyse traces made elsewhere."
