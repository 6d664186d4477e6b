"""Describes the machine that the suite runs on."""

import os
import platform
import re
from contextlib import suppress
from datetime import datetime, timezone
from importlib import metadata
from pathlib import Path
from typing import Any

from gpuscope import __version__
from gpuscope._common.nvml import Gpu, Nvml
from gpuscope.bench._result import Machine


def _cpu() -> str | None:
    with suppress(OSError):
        if found := re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.M):
            return found[1]
    return platform.processor() or platform.machine() or None


def describe(nvml: Nvml | None, gpus: list[Gpu], label: str | None, host: str | None) -> Machine:
    host = platform.node() if host is None else host
    facts: dict[str, Any] = {}
    if nvml:
        first = gpus[0]
        memory, load = first.memory_bytes(), first.utilization()
        facts = {
            "gpu": first.name(),
            "gpu_count": len(gpus),
            "memory_bytes": memory and memory[1],
            "power_limit_w": first.limit_watts(),
            "prior_load_pct": load and float(load[0]),
            "driver_version": nvml.text("nvmlSystemGetDriverVersion"),
        }
    with suppress(metadata.PackageNotFoundError):
        facts["torch_version"] = metadata.version("torch")
    names = [(facts.get("gpu") or "").removeprefix("NVIDIA "), host.partition(".")[0]]
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return Machine(
        label=label or " on ".join(filter(None, names)) or "unnamed",
        host=host or None,
        date=datetime.now(timezone.utc).isoformat(timespec="seconds"),
        cpu=_cpu(),
        cpu_count=usable,
        python_version=platform.python_version(),
        gpuscope_version=__version__,
        **facts,
    )
