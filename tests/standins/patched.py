"""What a test's job imports to make driver calls on the stand-in of patched.cpp."""

import ctypes
import functools
import itertools
import os
import struct
from pathlib import Path

library = ctypes.CDLL("libcuda.so.1")
READ, WRITE, PREFETCH = 1, 2, 8 | 1
PLAIN, ASYNC, BULK_LOAD, BULK_STORE, BULK_REDUCE = 3, 14, 30, 35, 37
_kept = []
_correlations = itertools.count(1)


def pointer(*values):
    """The address of bytes, or of 64-bit words."""
    data = b"".join(v if isinstance(v, bytes) else struct.pack("Q", v) for v in values)
    _kept.append(ctypes.create_string_buffer(data))
    return ctypes.addressof(_kept[-1])


def _notify(domain, number, *words):
    library.standin_notify(domain, number, ctypes.c_void_p(pointer(*words)))


def setting(name):
    return ctypes.c_size_t.in_dll(library, f"standin_{name}")


def start():
    library.cuInit(0)
    _notify(3, 3, 1, 0)


def call(number, *words, status=0, name=0, during=None):
    """A driver call, by its callback id."""
    data = (0, pointer(*words), pointer(status), name, 1, 0, 0, next(_correlations))
    _notify(1, number, 0, *data)
    if during:
        during()
    _notify(1, number, 1, *data)


def alloc(address, size):
    call(243, pointer(address), size)


def free(address):
    call(245, address)


def synchronize():
    call(17)


@functools.cache
def _kernel(name, sizes, module):
    return pointer(len(sizes), *sizes), pointer(name.encode())


@functools.cache
def _load(module):
    cubin = Path(os.environ["STANDIN_CUBIN"]).read_bytes()
    cubin = {2: cubin.replace(b"gemm", b"gemv"), 9: b"no ELF file"}.get(module, cubin)
    _notify(3, 9, 1, module, len(cubin), pointer(cubin))


def launch(name, arguments=(), accesses=(), *, stream=0, blocks=1, module=1, status=0, how=307):
    """An argument is a word, or a list of them. An access is (address, bytes, flags, ...)."""
    arguments = [each if isinstance(each, list) else [each] for each in arguments]
    handle, symbol = _kernel(name, tuple(8 * len(each) for each in arguments), module)

    def execute(address, size, flags=0, instruction=PLAIN, block=0, pc=0):
        words = (module, instruction, block, pc, address, size, flags)
        library.standin_execute(*map(ctypes.c_size_t, words))

    def run():
        if status == 0 and not (stream and stream == setting("captured").value):
            _load(module)
            launched = (1, stream, stream, module, handle, symbol, bytes(40), 0, 1)
            _notify(*((10, 4, 1, 0, 1, 0) if how == "graph" else (5, 1)), *launched)
            for access in accesses:
                execute(*access)

    sizes = struct.pack("8I", blocks, 1, 1, 32, 2, 1, 0, 0)
    listed = pointer(*(pointer(*each) for each in arguments))
    packed = [word for each in arguments for word in each]
    number, *words = {
        307: (307, handle, sizes, stream, listed, 0),
        442: (442, handle, sizes, stream, listed, 0),
        477: (477, handle, sizes, stream, listed),
        652: (652, pointer(sizes, stream), handle, listed, 0),
        "graph": (514, 1, stream),
        "packed": (
            *(307, handle, sizes, stream, 0),
            pointer(1, pointer(*packed), 2, pointer(8 * len(packed)), 0),
        ),
    }[how]
    call(number, *words, status=status, name=symbol, during=run)
