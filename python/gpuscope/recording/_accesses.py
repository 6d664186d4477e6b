"""What `--accesses` asks of the collector."""

from dataclasses import dataclass

from gpuscope.errors import UsageError

LEVELS = ("args", "objects", "addresses")
VARIABLES = (
    "GPUSCOPE_ACCESSES",
    "GPUSCOPE_ACCESSES_KERNELS",
    "GPUSCOPE_EVERY_LAUNCH",
    "GPUSCOPE_EVERY_BLOCK",
)
_MOST = 10**9


@dataclass(frozen=True)
class Accesses:
    level: str | None = None
    kernels: tuple[str, ...] = ()
    every_launch: int = 1
    every_block: int = 1

    def __post_init__(self) -> None:
        if self.kernels and self.level not in ("objects", "addresses"):
            raise UsageError("--kernel needs --accesses objects or addresses")
        if (self.every_launch, self.every_block) != (1, 1) and self.level != "addresses":
            raise UsageError("--every-launch and --every-block need --accesses addresses")
        if not all(1 <= every <= _MOST for every in (self.every_launch, self.every_block)):
            raise UsageError(f"--every-launch and --every-block take a number from 1 to {_MOST:,}")
        if not all(name and name.isprintable() for name in self.kernels):
            raise UsageError("--kernel takes a part of a kernel's name")

    def settings(self) -> dict[str, str]:
        values = (self.level, "\n".join(self.kernels), self.every_launch, self.every_block)
        return dict(zip(VARIABLES, map(str, values), strict=True)) if self.level else {}
