"""What a test's job imports to use the stand-in GPU."""

import ctypes

_driver = ctypes.CDLL("libcuda.so.1")
_strdup = ctypes.CDLL(None).strdup
_strdup.restype = ctypes.c_void_p

PINNED, DEVICE, STATIC = 2, 3, 6


def _call(name, *numbers):
    getattr(_driver, name)(*map(ctypes.c_int64, numbers))


def init():
    """Start the driver and use no GPU, as a launcher that counts them does."""
    _call("cuInit", 0)


def start():
    _call("gpu_start")


def launch(name="kernel", count=1, *, ns=1000, device=0, runtime=True, graph=0):
    _call("gpu_launch", _strdup(name.encode()), count, ns, device, runtime, graph)


def grid(width):
    """Set the width of the grids that follow."""
    _call("gpu_grid", width)


def stream():
    _call("gpu_stream")


def capture(on):
    _call("gpu_capture", on)


def add_node():
    _call("gpu_add_node")


def instantiate_graph(flags):
    _call("gpu_instantiate", flags)


def call(domain, number):
    _call("gpu_call", domain, number)


def copy(size, *, direction=1, pinned=False):
    _call("gpu_transfer", 22 if direction == 10 else 1, direction, PINNED if pinned else 1, size)


def memset(size):
    _call("gpu_transfer", 2, 0, 0, size)


def alloc(address, size, *, kind=DEVICE, pool_bytes=0):
    _call("gpu_memory", 1, address, size, kind, pool_bytes)


def free(address, size, *, kind=DEVICE, pool_bytes=0):
    _call("gpu_memory", 2, address, size, kind, pool_bytes)


def trim_pool(size):
    _call("gpu_trim_pool", size)


def synchronize():
    _call("gpu_synchronize")
