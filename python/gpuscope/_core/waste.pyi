from . import Frame, Trace

__all__ = ["findings", "heatmap", "needed"]

def findings(
    trace: Trace,
    thresholds: list[tuple[str, float]],
    layer: str | None,
    stretch_bytes: int,
    by_object: bool,
) -> Frame: ...
def needed(
    trace: Trace, thresholds: list[tuple[str, float]], layer: str | None, stretch_bytes: int
) -> Frame: ...
def heatmap(
    trace: Trace, address: int, time_ns: int, buckets: int, steps: int, layer: str | None
) -> Frame: ...
