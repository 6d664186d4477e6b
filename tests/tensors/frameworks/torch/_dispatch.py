"""Operators, whose inputs are laid out as PyTorch's `IValue`, `TensorImpl` and `ListImpl` are."""

import ctypes
import math
import os
import struct

from ._C import cpu

float32, bfloat16 = 6, 15
NONE, TENSOR, DOUBLE, INT, BOOL, STRING, LIST = 0, 1, 3, 5, 10, 12, 14
_pointer, _size = ctypes.c_void_p, ctypes.c_size_t
cpu.begin_operator.restype = _pointer
cpu.begin_operator.argtypes = [ctypes.c_char_p, ctypes.c_int, ctypes.c_int64, _pointer, _size]
cpu.end_operator.argtypes = [_pointer]


def _place(data, kept):
    kept.append(ctypes.create_string_buffer(data))
    return ctypes.addressof(kept[-1])


class Shaped:
    def __init__(self, sizes, dtype=float32, device=None, numel=None):
        self.kept = []
        packed = struct.pack(f"{len(sizes)}q", *sizes)
        inline = packed if len(sizes) <= 5 else struct.pack("P", _place(packed, self.kept))
        numel = math.prod(sizes) if numel is None else numel
        self.address = _place(struct.pack("64xq88sqH", len(sizes), inline, numel, dtype), self.kept)
        if os.environ.get("STANDIN_TORCH_LAYOUT") == "unknown":
            self.address = 8


undefined = Shaped(())
undefined.address = ctypes.addressof(
    ctypes.c_char.in_dll(cpu, "_ZN3c1019UndefinedTensorImpl10_singletonE")
)


def _box(value, kept):
    if isinstance(value, list):
        start = _box_all(value, kept)
        vector = struct.pack("16xPP", start, start + 16 * len(value))
        return struct.pack("PI4x", _place(vector, kept), LIST)
    if isinstance(value, Shaped):
        return struct.pack("PI4x", value.address, TENSOR)
    if isinstance(value, str):
        return struct.pack("PI4x", _place(value.encode(), kept), STRING)
    code, tag = {bool: ("q", BOOL), int: ("q", INT), float: ("d", DOUBLE)}.get(
        type(value), ("q", NONE)
    )
    return struct.pack(code + "I4x", value or 0, tag)


def _box_all(values, kept):
    return _place(b"".join(_box(value, kept) for value in values), kept)


def begin(name, *inputs, scope=7, sequence=-1):
    kept = [name.encode()]
    return cpu.begin_operator(kept[0], scope, sequence, _box_all(inputs, kept), len(inputs)), kept


def end(handle):
    cpu.end_operator(handle[0])


def operator(name, body=lambda: None, scope=0, inputs=(), sequence=-1):
    handle = begin(name, *inputs, scope=scope, sequence=sequence)
    body()
    end(handle)
