"""A stand-in for cupti-python. Like the real one, it knows the layout of its own CUPTI."""

import ctypes
import os
import struct
from ctypes import CFUNCTYPE, POINTER, c_size_t, c_uint32, c_void_p
from types import SimpleNamespace

ActivityKind = SimpleNamespace(CONCURRENT_KERNEL=10)
_RECORD_BYTES = 216
_library = ctypes.CDLL("libcupti.so.13")
_kept = []

activity_enable = _library.cuptiActivityEnable
activity_disable = _library.cuptiActivityDisable
activity_flush_all = _library.cuptiActivityFlushAll


def _kernel(record):
    start, end, *shape, name = struct.unpack_from("16x qq 20x 6i 28x P", record)
    fields = [f"{part}_{axis}" for part in ("grid", "block") for axis in "xyz"]
    end += int(os.environ.get("STANDIN_CUPTI_PYTHON_ADDS_NS", "0"))
    name = ctypes.string_at(name).decode()
    return SimpleNamespace(name=name, start=start, end=end, **dict(zip(fields, shape, strict=True)))


def activity_register_callbacks(requested, completed):
    @CFUNCTYPE(None, POINTER(c_void_p), POINTER(c_size_t), POINTER(c_size_t))
    def give(address, size, most):
        size[0], most[0] = requested()
        _kept.append(ctypes.create_string_buffer(size[0]))
        address[0] = ctypes.addressof(_kept[-1])

    @CFUNCTYPE(None, c_void_p, c_uint32, c_void_p, c_size_t, c_size_t)
    def take(context, stream, address, size, used):
        starts = range(address, address + used, _RECORD_BYTES)
        completed([_kernel(ctypes.string_at(start, _RECORD_BYTES)) for start in starts])

    _kept.extend([give, take])
    _library.cuptiActivityRegisterCallbacks(give, take)
