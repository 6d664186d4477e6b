"""A stand-in for the parts of PyTorch that the hooks touch."""

from types import SimpleNamespace

from . import _C, _dispatch, autograd, cuda, nn  # noqa: F401
from ._dispatch import bfloat16, operator, undefined  # noqa: F401
from .version import __version__  # noqa: F401

compiler = SimpleNamespace(is_compiling=lambda: False)
empty = _dispatch.Shaped
autograd._record_function_with_args_enter = _dispatch.begin
autograd._record_function_with_args_exit = _dispatch.end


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
