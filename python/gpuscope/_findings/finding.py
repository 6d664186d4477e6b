"""What a rule says."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

Severity = Literal["error", "warning", "info"]
Topic = Literal["kernel", "operator", "time", "memory", "energy"]


@dataclass(frozen=True)
class Saving:
    """An estimate of what a fix would save, and the least and the most that it might."""

    unit: Literal["bytes", "ns", "j"]
    value: float
    low: float
    high: float

    @classmethod
    def of_time(cls, low_ns: float, high_ns: float) -> "Saving":
        """For a saving of which only the bounds are known. It takes their middle."""
        return cls("ns", (low_ns + high_ns) / 2, low_ns, high_ns)


class Edit(NamedTuple):
    """What a fix does to a step. `crates/core/src/analysis/predict/edits.rs` lists the kinds."""

    kind: Literal["work", "launch", "graph", "wait", "pause", "rank"]
    subject: str = ""
    nth: int | None = None
    share: float = 1.0


@dataclass(frozen=True)
class Finding:
    rule: str
    topic: Topic
    """What to look at for the evidence. The subject of a `kernel` finding is its full name."""
    subject: str
    message: str
    """The evidence, in sentences."""
    fix: str
    saving: Saving | None = None
    severity: Severity | None = None
    """By default, it follows from the saving's share of the run."""
    rank: int | None = None
    device: int | None = None
    """Where the evidence is. A rule sums savings of time and energy over all GPUs."""
    start_ns: int | None = None
    end_ns: int | None = None
    """A span that shows the evidence well."""
    scope: Literal["steps", "run", "startup"] = "steps"
    """What a saving of time was summed over: the steady state, the whole run, or the rest."""
    edits: tuple[Edit, ...] = ()
    """With these, a replay of the steps replaces the rule's own estimate of the saving."""
    needs_replay: bool = False
    """Whether it is worth showing only if that replay finds it so."""
    work_ns: float = 0
    """The GPU's work that the fix removes. The step may gain less."""
