from pathlib import Path

from . import Frame, Trace

__all__ = ["time_stacks", "write_perfetto"]

def write_perfetto(trace: Trace, path: Path, objects: bool) -> None: ...
def time_stacks(trace: Trace) -> Frame: ...
