"""A stand-in for the parts of PyTorch that the hooks touch."""

import ctypes
from types import SimpleNamespace

from . import _C, autograd, cuda, nn  # noqa: F401
from .version import __version__  # noqa: F401

compiler = SimpleNamespace(is_compiling=lambda: False)


class Tensor:
    def __init__(self, size, device=0, stream=0, pool=0):
        cuda.init()
        self.allocator = _C.allocators[device]
        self.address = None
        self.address = self.allocator.malloc(size, stream, pool)
        self.is_shared = False

    def record_stream(self):
        self.is_shared = True

    def __del__(self):
        if self.address is not None:
            self.allocator.free(self.address, self.is_shared)


def operator(name, body=lambda: None, scope=0):
    _C.cpu.run_operator(name.encode(), scope, ctypes.CFUNCTYPE(None)(body))
