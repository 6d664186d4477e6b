"""Results that more than one screen shows. Each function runs in a job."""

from typing import Any

import polars as pl

from gpuscope import Trace
from gpuscope.reports import energy
from gpuscope.tui.scope import Gpu, Scope, gpus_in

ENERGY_COLUMNS = ("energy_j", "energy_low_j", "energy_high_j", "mean_power_w", "resolved")
NO_STACK = "(no stack recorded)"


def share_of(column: str) -> pl.Expr:
    values = pl.col(column).cast(pl.Float64)
    return (values / values.sum()).fill_nan(None)


def with_energy(scope: Scope, kernels: pl.DataFrame) -> pl.DataFrame:
    energy = scope.ask(Trace.kernel_energy).select("name", *ENERGY_COLUMNS)
    return kernels.join(energy, on="name", how="left", maintain_order="left")


def by_memory_pressure(scope: Scope) -> pl.DataFrame:
    """The memory summary, with a GPU that ran out first, and then the fullest."""
    order = pl.col("failures") > 0, "peak_allocated_bytes"
    summary = scope.ask(Trace.memory_summary)
    return summary.sort(order, descending=True, nulls_last=True, maintain_order=True)


def fullest(scope: Scope) -> Scope:
    return scope.on_first(gpus_in(by_memory_pressure(scope)))


def last_failure(scope: Scope) -> dict[str, Any] | None:
    """The failed allocation that matters most on a scope's one GPU."""
    if not scope.ask(Trace.memory_summary)["failures"].sum():
        return None
    failures = scope.ask(Trace.explain_oom).sort("fatal", "time_ns")
    return failures.row(-1, named=True) if failures.height else None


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
