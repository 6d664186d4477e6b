"""The jobs that a suite is made of."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class BuiltIn:
    """The function of this name in `module` sets up a case, from its arguments."""

    name: str
    summary: str
    module: str
    needs: tuple[str, ...]
    cases: Mapping[str, tuple[str | int, ...]]


@dataclass(frozen=True)
class Command:
    """A user's job. The shell runs `command` if it is one string."""

    name: str
    command: str | list[str]
    folder: Path
    env: Mapping[str, str] = field(default_factory=dict)
    warmup: int = 1
    repeats: int = 5
    timeout_s: float = 3600.0

    @property
    def line(self) -> str:
        return self.command if isinstance(self.command, str) else shlex.join(self.command)


_PRECISIONS = ("float32", "float64")

# Results are matched by job and case, so a case that changes its work must change its name.
BUILT_IN = {
    job.name: job
    for job in (
        BuiltIn(
            "bandwidth",
            "the stream triad on 1.5 GiB, by the number of threads",
            "_sweeps",
            (),
            {f"{2**n} threads": (2**n,) for n in (12, 14, 16, 18, 20, 25)},
        ),
        BuiltIn(
            "fma",
            "fused multiply-adds, by precision and the number of threads",
            "_sweeps",
            (),
            {f"{p}, {2**n} threads": (p, 2**n) for p in _PRECISIONS for n in range(12, 23, 2)},
        ),
        BuiltIn(
            "kinematics",
            "forward kinematics of an arm with seven joints, by precision and batch size",
            "_models",
            ("torch",),
            {f"{p}, batch {10**n}": (p, 10**n) for p in _PRECISIONS for n in range(6)},
        ),
        BuiltIn(
            "transformer",
            "a training step of 12 layers on 8 × 512 tokens, in mixed precision",
            "_models",
            ("torch",),
            {"training": ()},
        ),
        BuiltIn(
            "mask_rcnn",
            "Mask R-CNN (ResNet-50 FPN) on two images of 800 × 1088",
            "_models",
            ("torch", "torchvision"),
            {"training": ("training",), "inference": ("inference",)},
        ),
    )
}
