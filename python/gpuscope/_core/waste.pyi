from . import Frame, Trace

__all__ = ["findings", "heatmap", "needed"]

def findings(
    trace: Trace, thresholds: list[tuple[str, float]], by_object: bool, layer: str | None
) -> Frame: ...
def needed(trace: Trace, thresholds: list[tuple[str, float]], layer: str | None) -> Frame: ...
def heatmap(
    trace: Trace, address: int, time_ns: int, buckets: int, steps: int, layer: str | None
) -> Frame: ...
