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


class _DataSheet(NamedTuple):
    """A product's dense peaks in TFLOP/s, with tensor cores where it has them, and its GB/s."""

    fp64: float | None
    fp32: float
    tf32: float | None
    fp16: float
    fp8: float | None
    bandwidth: int


# The first pattern that is found in a GPU's name decides. Sums are in FP32, as in PyTorch.
_DATA_SHEETS = {
    r"GB200": _DataSheet(40, 80, 1250, 2500, 5000, 8000),
    r"B200": _DataSheet(37, 75, 1125, 2250, 4500, 7700),
    r"GH200": _DataSheet(67, 67, 494.5, 989, 1979, 4000),
    r"H200 NVL": _DataSheet(60, 60, 417.5, 835.5, 1670.5, 4800),
    r"H200": _DataSheet(67, 67, 494.5, 989, 1979, 4800),
    r"H100 NVL": _DataSheet(60, 60, 417.5, 835.5, 1670.5, 3900),
    r"H[18]00.PCIe": _DataSheet(51, 51, 378, 756, 1513, 2000),
    r"H100": _DataSheet(67, 67, 494.5, 989, 1979, 3350),
    r"H800": _DataSheet(1, 67, 494.5, 989, 1979, 3350),
    r"H20": _DataSheet(1, 44, 74, 148, 296, 4000),
    r"A[18]00.SXM4.80GB": _DataSheet(19.5, 19.5, 156, 312, None, 2039),
    r"A[18]00.80GB": _DataSheet(19.5, 19.5, 156, 312, None, 1935),
    r"A[18]00": _DataSheet(19.5, 19.5, 156, 312, None, 1555),
    r"A40": _DataSheet(None, 37.4, 74.8, 149.7, None, 696),
    r"A30": _DataSheet(10.3, 10.3, 82, 165, None, 933),
    r"A10G": _DataSheet(None, 35, 35, 70, None, 600),
    r"A10": _DataSheet(None, 31.2, 62.5, 125, None, 600),
    r"L40S": _DataSheet(None, 91.6, 183, 362, 733, 864),
    r"L40": _DataSheet(None, 90.5, 90.5, 181, 362, 864),
    r"L4": _DataSheet(None, 30.3, 60, 121, 242, 300),
    r"V100.PCIE": _DataSheet(7, 14, None, 112, None, 900),
    r"V100.SXM2": _DataSheet(7.8, 15.7, None, 125, None, 900),
    r"T4": _DataSheet(None, 8.1, None, 65, None, 320),
    r"RTX A6000": _DataSheet(None, 38.7, 77.4, 154.8, None, 768),
    r"RTX 5090$": _DataSheet(None, 104.8, 104.8, 209.5, 419, 1792),
    r"RTX 4090$": _DataSheet(None, 82.6, 82.6, 165.2, 330.3, 1008),
    r"RTX 3090$": _DataSheet(None, 35.6, 35.6, 71, None, 936),
    r"MI300X": _DataSheet(163.4, 163.4, 653.7, 1307.4, 2614.9, 5300),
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

    @property
    def _data_sheet(self) -> _DataSheet | None:
        # A MIG instance has only a part of the board.
        name = "" if self.name is None or "MIG" in self.name else self.name
        found = (row for model, row in _DATA_SHEETS.items() if re.search(rf"\b{model}\b", name))
        return next(found, None)

    def peak_flops_per_s(self, precision: str | None) -> float | None:
        """The dense peak for `fp64`, `fp32`, `tf32`, `fp16` (or bfloat16), `fp8` or `int8`."""
        sheet = self._data_sheet
        peaks = sheet._asdict() | {"int8": 2 * sheet.fp16} if sheet else {}
        peak = peaks.get(precision or "")
        return peak and peak * 1e12

    @property
    def peak_bytes_per_s(self) -> float | None:
        sheet = self._data_sheet
        stated = self.bandwidth_bytes_per_s
        return float(stated) if stated else sheet.bandwidth * 1e9 if sheet else None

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
