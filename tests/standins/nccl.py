"""A stand-in for NCCL 2.28, as NVTX's tool sees it: ranges with payloads, and kernels."""

import ctypes
import os
import struct
from ctypes import CFUNCTYPE, addressof, c_int, c_uint, c_uint64, c_void_p

import gpu

_INT, _UINT64, _SIZE = 5, 18, 22
_HASH = ("NCCL communicator ID", _UINT64)
_INIT = [_HASH, ("No. of ranks", _INT), ("Rank", _INT), ("CUDA device", _INT)]
_MESSAGE = [_HASH, ("Message size [bytes]", _SIZE)]
_SCHEMAS = {
    "CommDestroy": (2, _INIT),
    "AllGather": (4, _MESSAGE),
    "AllReduce": (5, _MESSAGE),
    "Send": (9, [*_MESSAGE, ("Peer rank", _INT)]),
    "Recv": (10, [*_MESSAGE, ("Peer rank", _INT)]),
    "CommInitRankConfig": (11, _INIT),
    "CommSplit": (13, [_HASH, ("Parent NCCL communicator ID", _UINT64), *_INIT[1:]]),
}
_kept = []


def _address(data):
    _kept.append(ctypes.create_string_buffer(data))
    return addressof(_kept[-1])


def _call(slots, slot, *arguments):
    return CFUNCTYPE(c_uint64, *[c_uint64] * len(arguments))(slots[slot])(*arguments)


_tool = ctypes.CDLL(os.environ["NVTX_INJECTION64_PATH"])
_domains, _payloads = (c_uint64 * 16)(), (c_uint64 * 63)()
_table = _address(struct.pack("16Q", *range(addressof(_domains), addressof(_domains) + 128, 8)))


@CFUNCTYPE(c_int, c_int, ctypes.POINTER(c_uint64), ctypes.POINTER(c_uint))
def _table_of(module, table, size):
    table[0], size[0] = _table, 16
    return module == 5


_callbacks = _address(struct.pack("2Q", 16, ctypes.cast(_table_of, c_void_p).value))
_tool.InitializeInjectionNvtx2(CFUNCTYPE(c_uint64, c_uint)(lambda _: _callbacks))
_segment = _address(struct.pack("3Q", 0, 63, addressof(_payloads)))
_tool.InitializeInjectionNvtxExtension(struct.pack("4H4Q", 3, 40, 2, 0x103, 1, _segment, 0, 0))
_domain = _call(_domains, 12, _address(b"NCCL"))


def _payload(function, *values):
    number, fields = _SCHEMAS[function]
    number, entries, data = number + (1 << 24), b"", b""
    for (name, kind), value in zip(fields, values, strict=True):
        entries += struct.pack("8Q", 0, kind, _address(name.encode()), 0, 0, len(data), 0, 0)
        data += struct.pack("i" if kind == _INT else "Q", value)
    schema = struct.pack("10Q", 0, 0, 1, 0, _address(entries), len(fields), len(data), 0, number, 0)
    _call(_payloads, 0, _domain, _address(schema))
    return _address(struct.pack("3Q", number, len(data), _address(data)))


def _push(function, payload=0):
    name = _address(f"nccl{function}".encode())
    kind = 0xDFBD0009 if payload else 0
    _call(
        _domains,
        4,
        _domain,
        _address(struct.pack("2H5IQiQ", 3, 48, 0, 0, 0, kind, 1, payload, 1, name)),
    )


def create(function, *values):
    """Its payload comes as the range ends."""
    _push(function)
    _call(_payloads, 4, _domain, _payload(function, *values), 1)


def init(communicator, size, position, device=0):
    create("CommInitRankConfig", communicator, size, position, device)


def call(function, *values, ns=1000):
    _push(function, _payload(function, *values))
    if ns:
        gpu.launch(
            "ncclDevKernel_" + ("SendRecv" if len(values) == 3 else function), ns=ns, runtime=False
        )
    _call(_domains, 5, _domain)
