from collections.abc import Sequence
from pathlib import Path

from . import Part, Trace

__all__ = ["is_report", "load", "recall", "stage_report"]

def load(
    inputs: Sequence[Part | tuple[Path, Path, bool]],
    timezone: str | None,
    interval_ms: float | None,
) -> Trace: ...
def is_report(path: Path) -> bool: ...
def recall(path: Path) -> Part | None: ...
def stage_report(path: Path, name: Path, folder: Path) -> Path: ...
