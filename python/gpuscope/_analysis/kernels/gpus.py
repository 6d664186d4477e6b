"""What each GPU can hold and do: from the trace, or else from its compute capability."""

import re
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import polars as pl

WARP_THREADS = 32


class _Architecture(NamedTuple):
    """The limits of one SM, and the fused multiply-adds that it completes in a cycle."""

    threads: int
    blocks: int
    shared_kib: int
    fp64: int
    fp32: int
    fp16: int


# From the tables of technical specifications and of throughput in NVIDIA's guides to CUDA.
_ARCHITECTURES = {
    (7, 0): _Architecture(2048, 32, 96, 32, 64, 128),
    (7, 2): _Architecture(2048, 32, 96, 2, 64, 128),
    (7, 5): _Architecture(1024, 16, 64, 2, 64, 128),
    (8, 0): _Architecture(2048, 32, 164, 32, 64, 256),
    (8, 6): _Architecture(1536, 16, 100, 2, 128, 128),
    (8, 7): _Architecture(1536, 16, 164, 2, 128, 256),
    (8, 9): _Architecture(1536, 24, 100, 2, 128, 128),
    (9, 0): _Architecture(2048, 32, 228, 64, 128, 256),
    (10, 0): _Architecture(2048, 32, 228, 64, 128, 128),
    (10, 1): _Architecture(1536, 24, 228, 2, 128, 128),
    (10, 3): _Architecture(2048, 32, 228, 2, 128, 128),
    (11, 0): _Architecture(1536, 24, 228, 2, 128, 128),
    (12, 0): _Architecture(1536, 24, 100, 2, 128, 128),
    (12, 1): _Architecture(1536, 24, 100, 2, 128, 128),
}
_REGISTERS = 65536
_VOLTA = 7
# AMD's GPUs report their architecture in the same fields.
_OTHER_MAKER = re.compile("AMD|Instinct|Radeon")


@dataclass(frozen=True)
class Gpu:
    """A model of GPU. The limits are those of one SM, and what is unknown is `None`."""

    name: str | None = None
    major: int | None = None
    minor: int | None = None
    sm_count: int | None = None
    warps: int | None = None
    blocks: int | None = None
    registers: int | None = None
    shared_bytes: int | None = None
    clock_mhz: int | None = field(default=None, compare=False)
    bandwidth_bytes_per_s: int | None = field(default=None, compare=False)

    @classmethod
    def of(cls, facts: dict[str, Any]) -> "Gpu":
        """From a row of `devices`."""
        name, major, minor = facts["name"], facts["compute_major"], facts["compute_minor"]
        known = {key: value for key, value in facts.items() if isinstance(value, int) and value > 0}
        gpu = cls(
            name,
            sm_count=known.get("sm_count"),
            clock_mhz=known.get("max_sm_clock_mhz"),
            bandwidth_bytes_per_s=known.get("bandwidth_bytes_per_s"),
        )
        if _OTHER_MAKER.search(name or "") or (major or 0) < _VOLTA:
            return gpu
        usual = _ARCHITECTURES.get((major, minor))
        threads = known.get("threads_per_sm", usual.threads if usual else 0)
        shared_bytes = usual.shared_kib << 10 if usual else None
        return replace(
            gpu,
            major=major,
            minor=minor,
            warps=threads // WARP_THREADS or None,
            blocks=known.get("blocks_per_sm", usual.blocks if usual else None),
            registers=known.get("registers_per_sm", _REGISTERS),
            shared_bytes=known.get("shared_memory_per_sm_bytes", shared_bytes),
        )

    def flops_per_cycle(self, precision: str) -> int | None:
        """Of all SMs, without tensor cores."""
        usual = _ARCHITECTURES.get((self.major or 0, self.minor or 0))
        return 2 * self.sm_count * getattr(usual, precision) if usual and self.sm_count else None


class Gpus:
    """The model at each rank and device. Where one is not described, its peers stand for it."""

    def __init__(self, devices: pl.LazyFrame) -> None:
        # Several files may each say something of one GPU.
        merged = devices.group_by("rank", "device").agg(pl.all().drop_nulls().first()).collect()
        rows = merged.sort("rank", "device").iter_rows(named=True)
        self._placed = {(row["rank"], row["device"]): Gpu.of(row) for row in rows}
        self._of_rank: dict[int, set[Gpu]] = {}
        for (rank, _), gpu in self._placed.items():
            self._of_rank.setdefault(rank, set()).add(gpu)
        self.models = set(self._placed.values())

    def at(self, rank: int, device: int | None) -> Gpu:
        peers = self._of_rank.get(rank, self.models)
        return self._placed.get((rank, device)) or (next(iter(peers)) if len(peers) == 1 else Gpu())
