"""A naive caching allocator with statistics of its own, to hold a recording against."""

import ctypes
import os
from dataclasses import dataclass

MIB = 1 << 20
TOTAL = 1024 * MIB
ALLOC, FREE_REQUESTED, FREE, SEGMENT_ALLOC, SEGMENT_FREE, MAP, UNMAP, SNAPSHOT, OOM = range(9)

_folder = os.environ["STANDIN_TORCH_LIBRARIES"]
c10 = ctypes.CDLL(os.path.join(_folder, "libc10_cuda.so"))
c10.tell.argtypes = [ctypes.c_int] * 2 + [ctypes.c_size_t] * 4
c10.tell_from_autograd.argtypes = [ctypes.c_size_t] * 2
cpu = ctypes.CDLL(os.path.join(_folder, "libtorch_cpu.so"))

settings = os.environ.get("PYTORCH_ALLOC_CONF", "")
history = None


class OutOfMemoryError(RuntimeError):
    pass


@dataclass
class Block:
    address: int
    size: int
    requested: int = 0
    state: str = "inactive"


@dataclass
class Segment:
    address: int
    size: int
    stream: int
    pool: int
    is_small: bool
    is_expandable: bool
    blocks: list


def up(size, step):
    return -(-size // step) * step


class Allocator:
    def __init__(self, device):
        self.device = device
        self.segments = []
        self.fraction = 1.0
        self.count = 0
        self.next_address = (device + 1) << 40
        self.peaks = {"requested": 0, "allocated": 0, "reserved": 0}

    def tell(self, action, address, size, stream=0, pool=0):
        if history is not None:
            history.append((action, address, size))
        c10.tell(action, self.device, address, size, stream, pool)

    def blocks(self):
        return [(segment, block) for segment in self.segments for block in segment.blocks]

    def totals(self):
        blocks = [block for _, block in self.blocks()]
        return {
            "requested": sum(block.requested for block in blocks if block.state != "inactive"),
            "allocated": sum(block.size for block in blocks if block.state == "active_allocated"),
            "reserved": sum(segment.size for segment in self.segments),
        }

    def malloc(self, requested, stream, pool):
        size = up(requested, 512)
        if "roundup_power2_divisions:4" in settings and requested > 2048:
            size = up(requested, 1 << (requested.bit_length() - 3))
        kind = (stream, pool, size <= MIB)
        fitting = [
            (segment, block)
            for segment, block in self.blocks()
            if (segment.stream, segment.pool, segment.is_small) == kind
            and block.state == "inactive"
            and block.size >= size
        ]
        segment, block = (
            min(fitting, key=lambda pair: pair[1].size) if fitting else self.grow(size, *kind)
        )
        rest = block.size - size
        if rest >= 512 if segment.is_small or segment.is_expandable else rest > MIB:
            block.size = size
            segment.blocks.insert(
                segment.blocks.index(block) + 1, Block(block.address + size, rest)
            )
        block.requested, block.state = requested, "active_allocated"
        self.peaks = {name: max(now, self.peaks[name]) for name, now in self.totals().items()}
        self.count += 1
        self.tell(ALLOC, block.address, requested, stream, pool)
        return block.address

    def grow(self, size, stream, pool, is_small):
        whole = 2 * MIB if is_small else 20 * MIB if size < 10 * MIB else up(size, 2 * MIB)
        reserved = self.totals()["reserved"]
        if reserved + whole > self.fraction * TOTAL:
            self.tell(OOM, TOTAL - reserved, size, stream, pool)
            raise OutOfMemoryError
        address, is_expandable = self.next_address, "expandable_segments:True" in settings
        self.next_address += whole
        block = Block(address, whole)
        self.segments.append(
            Segment(address, whole, stream, pool, is_small, is_expandable, [block])
        )
        self.tell(MAP if is_expandable else SEGMENT_ALLOC, address, whole, stream, pool)
        return self.segments[-1], block

    def free(self, address, is_shared):
        segment, block = next(pair for pair in self.blocks() if pair[1].address == address)
        block.state = "active_pending_free"
        self.tell(FREE_REQUESTED, address, block.requested, segment.stream, segment.pool)
        if not is_shared:
            self.complete(segment, block)

    def complete(self, segment, block):
        self.tell(FREE, block.address, block.requested, segment.stream, segment.pool)
        block.state = "inactive"
        merged = []
        for each in segment.blocks:
            if merged and merged[-1].state == each.state == "inactive":
                merged[-1].size += each.size
            else:
                merged.append(each)
        segment.blocks = merged

    def empty_cache(self):
        for segment, block in self.blocks():
            if block.state == "active_pending_free":
                self.complete(segment, block)
        for segment in list(self.segments):
            if [block.state for block in segment.blocks] == ["inactive"]:
                self.segments.remove(segment)
                action = UNMAP if segment.is_expandable else SEGMENT_FREE
                self.tell(action, segment.address, segment.size, segment.stream, segment.pool)


allocators = [Allocator(0), Allocator(1)]


def _cuda_getAllocatorBackend():
    return "cudaMallocAsync" if "cudaMallocAsync" in settings else "native"


def _cuda_getDeviceCount():
    return len(allocators)


def _cuda_getDevice():
    return 0


def _cuda_hasPrimaryContext(device):
    return True


def _cuda_memoryStats(device):
    return {
        "reserved_bytes": {"all": {"current": allocators[device].totals()["reserved"]}},
        "allocation": {"all": {"allocated": allocators[device].count}},
    }


def _cuda_isHistoryEnabled():
    return history is not None


def _cuda_getMemoryFraction(device):
    return allocators[device].fraction


def _cuda_setMemoryFraction(fraction, device):
    allocators[device].fraction = fraction


def _accelerator_setAllocatorSettingsDict(changes):
    pass


def _accelerator_setAllocatorSettings(env):
    global settings
    settings = env
