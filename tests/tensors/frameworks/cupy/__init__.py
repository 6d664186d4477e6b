"""A stand-in for CuPy's pool and its memory hooks, which are kept by thread."""

import ctypes
import itertools
import threading
from types import SimpleNamespace

_local = threading.local()
_addresses = itertools.count(1 << 40, 1 << 30)


def _hooks():
    return _local.__dict__.setdefault("hooks", {})


class MemoryHook:
    name = "MemoryHook"

    def __enter__(self):
        if self.name in _hooks():
            raise KeyError(self.name)
        _hooks()[self.name] = self
        return self

    def __exit__(self, *_):
        del _hooks()[self.name]

    def malloc_postprocess(self, **_):
        pass

    def free_preprocess(self, **_):
        pass


class Pool:
    used = 0
    limit = 0

    def used_bytes(self):
        return self.used

    def get_limit(self):
        return self.limit


_pool = Pool()
stream = SimpleNamespace(ptr=0)
cuda = SimpleNamespace(MemoryHook=MemoryHook, get_current_stream=lambda: stream)


def get_default_memory_pool():
    return _pool


class ndarray:
    def __init__(self, size):
        ctypes.CDLL("libcuda.so.1").cuInit(0)
        self.size = -(-size // 512) * 512
        fails = 0 < _pool.limit < _pool.used + self.size
        self.address = 0 if fails or size == 0 else next(_addresses)
        _pool.used += 0 if fails else self.size
        for hook in _hooks().values():
            hook.malloc_postprocess(
                device_id=0, size=size, mem_size=self.size, mem_ptr=self.address, pmem_id=id(self)
            )
        if fails:
            raise MemoryError

    def __del__(self, hooks=_hooks, pool=_pool):
        if self.address:
            for hook in hooks().values():
                hook.free_preprocess(
                    device_id=0, mem_size=self.size, mem_ptr=self.address, pmem_id=id(self)
                )
            pool.used -= self.size
