"""The calls to the CUDA driver that the sweeps and `doctor` need. The driver compiles their PTX."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p

from gpuscope.bench._timing import Failure

BLOCK_THREADS = 256


class Cuda:
    """The first visible GPU, with a module loaded. Every parameter of its kernels has 64 bits."""

    def __init__(self, ptx: str) -> None:
        try:
            self._driver = ctypes.CDLL("libcuda.so.1")
        except OSError:
            raise Failure("libcuda.so.1 was not found: is there an NVIDIA driver?") from None
        device, context, self._module = c_int(), c_void_p(), c_void_p()
        self._call("cuInit", 0)
        self._call("cuDeviceGet", byref(device), 0)
        self._call("cuDevicePrimaryCtxRetain", byref(context), device)
        self._call("cuCtxSetCurrent", context)
        self._call("cuModuleLoadData", byref(self._module), ptx.encode())

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._driver, name)(*arguments):
            cause = c_char_p(b"an unknown error")
            self._driver.cuGetErrorString(status, byref(cause))
            raise RuntimeError(f"{name} failed: {(cause.value or b'').decode()} ({status})")

    @contextmanager
    def allocated(self, size_bytes: int) -> Iterator[int]:
        address = c_uint64()
        self._call("cuMemAlloc_v2", byref(address), c_size_t(size_bytes))
        try:
            yield address.value
        finally:
            self._driver.cuMemFree_v2(address)

    def run(
        self, kernel: str, threads: int, *arguments: int, times: int = 1, wait: bool = True
    ) -> None:
        function, values = c_void_p(), list(map(c_uint64, arguments))
        pointers = (c_void_p * len(values))(*map(ctypes.addressof, values))
        self._call("cuModuleGetFunction", byref(function), self._module, kernel.encode())
        shape = (threads // BLOCK_THREADS, 1, 1, BLOCK_THREADS, 1, 1)
        for _ in range(times):
            self._call("cuLaunchKernel", function, *shape, 0, None, pointers, None)
        if wait:
            self.synchronize()

    def synchronize(self) -> None:
        self._call("cuCtxSynchronize")
