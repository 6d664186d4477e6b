"""Results that more than one screen shows. Each function runs in a job."""

import polars as pl

from gpuscope import Trace
from gpuscope.reports import energy, headlines
from gpuscope.tui.scope import Gpu, Scope, gpus_in


def fullest(scope: Scope) -> Scope:
    return scope.on_first(gpus_in(scope.ask(headlines.by_pressure)))


def metered(scope: Scope) -> pl.DataFrame:
    """The energy summary of the GPUs that have one. With none, the error says how to get one."""
    return scope.ask(energy.summary).frame.drop_nulls("total_j")


def gpus(scope: Scope) -> list[Gpu]:
    """Every GPU that did any work, held any memory or drew any power."""
    analyses = Trace.gpu_time, Trace.memory_summary, Trace.energy_summary
    frames = [frame for each in analyses if (frame := scope.ask_if_recorded(each)) is not None]
    found = {gpu for frame in frames for gpu in gpus_in(frame) if gpu.device is not None}
    others = set(scope.trace.ranks) - {gpu.rank for gpu in found}
    return sorted([*found, *(Gpu(rank, None) for rank in others)])
