"""The collector's entry points, and the way that hooks fail."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from ctypes import PyDLL

VARIABLE = "GPUSCOPE_COLLECTOR"

# The actions of `gpuscope_pool_event_v1`.
ALLOC, FREE, SEGMENT_ALLOC, SEGMENT_FREE, OOM = range(5)

_library: PyDLL | None = None
_warned: set[str] = set()


def library() -> PyDLL | None:
    """The collector, once CUDA or `gpuscope.record` has loaded it."""
    global _library
    if _library is None and VARIABLE in os.environ:
        _library = _open(os.environ[VARIABLE])
    return _library


def _open(path: str) -> PyDLL | None:
    try:
        import ctypes

        # No call blocks, and keeping the interpreter's lock spares the job a switch of threads.
        found = ctypes.PyDLL(path, os.RTLD_NOLOAD)
    except (ImportError, OSError):
        return None
    flag, small, large, text = ctypes.c_bool, ctypes.c_int, ctypes.c_uint64, ctypes.c_char_p
    signatures: dict[str, tuple[type | None, list[type]]] = {
        "pool_event_v1": (None, [small, text, small, large, large, large, large]),
        "hook_metadata": (None, [text, text, small, text]),
        "hook_diagnostic": (None, [flag, text, text]),
        "hook_python_exits": (None, []),
        "torch_follow": (text, [flag]),
        "torch_adopt": (None, [small, small, large, large, large, large, large, large]),
        "torch_listed": (None, []),
        "torch_unfollow": (None, []),
        "torch_operators": (flag, [large, large]),
        "torch_check_layout": (flag, [flag]),
        "python_reads": (flag, [large, large]),
        "module_enter": (None, [large, text]),
        "module_leave": (None, [large]),
    }
    for name, (result, arguments) in signatures.items():
        function = getattr(found, "gpuscope_" + name)
        function.restype, function.argtypes = result, arguments
    return found


def encode(text: str) -> bytes:
    return text.encode("utf-8", "replace")


def metadata(key: str, value: object, *, device: int = -1, layer: str | None = None) -> None:
    found = library()
    if found is not None:
        found.gpuscope_hook_metadata(
            encode(key), encode(str(value)), device, layer and encode(layer)
        )


def note(code: str, message: str, *, is_warning: bool = False) -> None:
    """Add a row to the trace's diagnostics."""
    found = library()
    if found is not None:
        found.gpuscope_hook_diagnostic(is_warning, encode(code), encode(message))


def warn(code: str, message: str, error: Exception | None = None) -> None:
    """Count a warning in the trace, and print the first of its kind."""
    note(code, message, is_warning=True)
    if code not in _warned:
        _warned.add(code)
        cause = f" ({type(error).__name__}: {error})" if error else ""
        try:
            os.write(2, encode(f"gpuscope: {message}{cause}\n"))
        except OSError:
            return


def forget_warnings() -> None:
    _warned.clear()


def attempt(what: str, work: Callable[..., object], *arguments: object) -> None:
    """Run part of a hook. Whatever goes wrong in it, the job runs on."""
    try:
        work(*arguments)
    except Exception as error:
        if not sys.is_finalizing():
            warn("hook-failed", f"{what} failed, so the trace may lack its events.", error)
