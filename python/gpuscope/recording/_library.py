"""The native collector, as Python calls it."""

import ctypes
import functools
import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path

from gpuscope.errors import GpuscopeError
from gpuscope.recording._options import variables

_REPLY_BYTES = 1 << 16


def path() -> Path:
    """The collector that came with this package."""
    found = Path(__file__).absolute().parent.parent / "libgpuscope_collector.so"
    if sys.platform != "linux":
        raise GpuscopeError("recording needs Linux; traces can be analysed anywhere")
    if not found.is_file():
        raise GpuscopeError(f"{found}: the collector is missing, so install gpuscope again")
    return found


@functools.cache
def load() -> ctypes.CDLL:
    # Under `gpuscope record`, the launcher's copy is the one that is recording.
    file = os.environ.get("GPUSCOPE_COLLECTOR") if is_launched() else None
    try:
        library = ctypes.CDLL(file or str(path()))
    except OSError as error:
        raise GpuscopeError(f"the collector cannot be loaded: {error}") from None
    text, size, time = ctypes.c_char_p, ctypes.c_size_t, ctypes.c_int64
    for name, result, arguments in [
        ("start", ctypes.c_bool, [ctypes.POINTER(text), ctypes.c_bool, text, size]),
        ("stop", ctypes.c_bool, []),
        ("probe", None, [ctypes.POINTER(text), text, size]),
        ("range_push", None, [text]),
        ("range_pop", None, []),
        ("span", None, [text, time, time]),
        ("fact", None, [text, text]),
    ]:
        function = getattr(library, f"gpuscope_{name}")
        function.restype, function.argtypes = result, arguments
    return library


def is_launched() -> bool:
    """Whether this process runs under `gpuscope record`, with the collector injected."""
    return "GPUSCOPE_OUTPUT" in os.environ


def is_loaded() -> bool:
    return load.cache_info().currsize > 0


def other_tool() -> str | None:
    """The library of another profiler under which this process runs."""
    injected = os.environ.get("CUDA_INJECTION64_PATH", "")
    return injected if injected and "gpuscope_collector" not in Path(injected).name else None


def warn(message: str) -> None:
    """Say something on stderr, which the job or its terminal may have closed."""
    with suppress(OSError):
        os.write(2, os.fsencode(f"gpuscope: {message}\n"))


def packages(program: str | None = None) -> str:
    """The folders that may hold NVIDIA's wheels: the job's own first, then ours."""
    found = shutil.which(program) if program else None
    prefixes = [Path(found).absolute().parent.parent] if found else []
    prefixes += [Path(p) for name in ("VIRTUAL_ENV", "CONDA_PREFIX") if (p := os.environ.get(name))]
    folders = [folder for prefix in prefixes for folder in prefix.glob("lib/python3*/*-packages")]
    ours = [Path(entry) for entry in sys.path if os.path.isabs(entry)]
    folders = folders + ours if program else ours + folders
    usable = (str(folder) for folder in folders if os.path.isdir(folder / "nvidia"))
    return os.pathsep.join(dict.fromkeys(usable))


def _array(settings: dict[str, object]) -> "ctypes.Array[ctypes.c_char_p]":
    entries = [os.fsencode(f"{name}={value}") for name, value in variables(settings).items()]
    return (ctypes.c_char_p * (len(entries) + 1))(*entries)


def start(settings: dict[str, object]) -> str | None:
    """Start recording in this process, or return the reason why not."""
    reply = ctypes.create_string_buffer(_REPLY_BYTES)
    started = load().gpuscope_start(_array(settings), "sensors_only" in settings, reply, len(reply))
    return None if started else os.fsdecode(reply.value)


def stop() -> None:
    if not load().gpuscope_stop():
        warn("gave up waiting for the disk or the driver; the trace may lack its end")


def probe() -> str:
    """What this machine can record. It starts CUDA, so it needs a process of its own."""
    reply = ctypes.create_string_buffer(_REPLY_BYTES)
    load().gpuscope_probe(_array({"packages": packages()}), reply, len(reply))
    return reply.value.decode(errors="replace")
