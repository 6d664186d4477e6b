import ctypes
import threading
from types import SimpleNamespace

from .. import _C
from . import memory  # noqa: F401

_initialization_lock = threading.Lock()
_queued_calls = [(lambda: None, [])]
_initialized = False


def is_initialized():
    return _initialized


def _lazy_call(work):
    with _initialization_lock:
        if _initialized:
            work()
        else:
            _queued_calls.append((work, []))


def init():
    global _initialized
    with _initialization_lock:
        if not _initialized:
            ctypes.CDLL("libcuda.so.1").cuInit(0)
            is_initialized()
            for work, _ in _queued_calls:
                work()
            _initialized = True


def get_device_properties(device):
    return SimpleNamespace(total_memory=_C.TOTAL)


def set_per_process_memory_fraction(fraction, device=0):
    init()
    _C._cuda_setMemoryFraction(fraction, device)


def empty_cache():
    for allocator in _C.allocators:
        allocator.empty_cache()


def synchronize():
    init()
