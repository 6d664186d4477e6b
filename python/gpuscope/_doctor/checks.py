"""Checks of what this machine can record. They run on a GPU node, so they need no polars."""

from typing import NamedTuple

from gpuscope._doctor.comparison import compare, failure, python
from gpuscope.errors import GpuscopeError
from gpuscope.recording import _library

_PROBE = "from gpuscope.recording import _library; print(_library.probe(), end='')"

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
    "launch": "The first visible GPU may be full, or held by another job in exclusive mode.",
    "kernels": (
        "Upgrade gpuscope, or name an older libcupti in GPUSCOPE_CUPTI. "
        "Until then, --sensors-only records power and energy."
    ),
    "cupti-python": (
        "Recording does not need it. It is NVIDIA's own reader of the same records, "
        'and `pip install "gpuscope[doctor]"` brings the release for CUDA 13.'
    ),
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
    found += _probe()
    if _can_trace(found):
        [library] = (it.detail.partition(" at ")[2] for it in found if it.subject == "cupti")
        found += [_check(*result) for result in compare(library)]
    return found


def _probe() -> list[Check]:
    done = python("-c", _PROBE)
    if done.returncode != 0:
        return [_check("probe", False, f"asking the driver {failure(done)}")]
    rows = [line.split("\t", 2) for line in done.stdout.splitlines() if line.count("\t") >= 2]
    return [_check(subject, state == "ok", detail) for subject, state, detail in rows]


def _can_trace(found: list[Check]) -> bool:
    ok = {check.subject: check.ok for check in found}
    return all([ok.get("driver"), ok.get("cupti"), "other profiler" not in ok])


def verdict(found: list[Check]) -> str:
    failed = {check.subject for check in found if not check.ok}
    energy = any(check.ok and check.subject == "sensors" for check in found)
    if "kernels" in failed:
        return "This machine's kernels are not recorded rightly. Do not trust traces made here."
    if _can_trace(found):
        what = "kernels, memory and energy" if energy else "kernels and memory, but not energy"
        untested = " No kernel could be launched to test that." * ("launch" in failed)
        return f"This machine can record {what}.{untested}"
    if energy:
        return "This machine can record only power and energy, with --sensors-only."
    return "This machine cannot record. It can still analyse traces made elsewhere."
