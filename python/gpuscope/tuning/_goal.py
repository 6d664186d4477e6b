"""What is being optimised. Times and energies here are ratios to the highest clock's."""

import math
from dataclasses import dataclass

from gpuscope._engine.arguments import check_name
from gpuscope.errors import UsageError

# The cost is energy to the first of these powers, times time to the second.
_EXPONENTS = {"energy": (1, 0), "time": (0, 1), "edp": (1, 1), "ed2p": (1, 2)}
OBJECTIVES = tuple(_EXPONENTS)


@dataclass(frozen=True)
class Goal:
    objective: str = "energy"
    max_slowdown: float | None = 0.05
    min_saving: float = 0.1

    def __post_init__(self) -> None:
        check_name("objective", self.objective, OBJECTIVES)
        if self.max_slowdown is not None and not self.max_slowdown >= 0:
            raise UsageError(f"max_slowdown must be 0 or more, not {self.max_slowdown}")
        if not 0 <= self.min_saving < 1:
            raise UsageError(f"min_saving must be from 0 to below 1, not {self.min_saving}")

    @property
    def exponents(self) -> tuple[int, int]:
        return _EXPONENTS[self.objective]

    @property
    def limit(self) -> float:
        """The most that `limited` may be."""
        if self.objective == "time":
            return 1 - self.min_saving
        return math.inf if self.max_slowdown is None else 1 + self.max_slowdown

    def limited(self, time: float, energy: float) -> float:
        """Whichever of the two has a limit."""
        return energy if self.objective == "time" else time

    def allows(self, time: float, energy: float) -> bool:
        return self.limited(time, energy) <= self.limit

    def cost(self, time: float, energy: float) -> float:
        return float(energy ** self.exponents[0] * time ** self.exponents[1])
