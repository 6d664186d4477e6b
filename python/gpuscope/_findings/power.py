"""The rule on the energy of an idle board."""

from collections.abc import Iterator

import polars as pl

from gpuscope._common.units import duration, energy, percent, power
from gpuscope._findings import idle
from gpuscope._findings.finding import Finding, Saving
from gpuscope._findings.run import Run, total

RULES = ("idle-energy",)
CAUSES = (*idle.RULES, "copies-around-every-launch", "late-rank", "hang")
"""The rules that say why a GPU idles. Beside one of their findings, this rule would restate it."""

_IDLE_SHARE = 0.2


def find(run: Run) -> Iterator[Finding]:
    if not (run.timed and run.trace._handle.has("sensors")):
        return
    if total(run.gpu_time, "idle_ns") <= _IDLE_SHARE * run.span_ns:
        return
    gaps = run.gpu_time.select("rank", "device", "idle_ns")
    measured = run.trace.energy_summary()
    boards = measured.join(gaps, ["rank", "device"], nulls_equal=True)
    resting_j = pl.col("idle_ns") * pl.col("idle_power_w") / 1e9
    boards = boards.drop_nulls(["idle_power_w", "idle_j"]).with_columns(
        most_j=pl.col("idle_j") - pl.col("copy_j").fill_null(0)
    )
    boards = boards.with_columns(gaps_j=pl.min_horizontal(resting_j, "most_j"))
    gaps_j, whole_j = total(boards, "gaps_j"), total(measured, "total_j")
    if gaps_j <= 0 or whole_j <= 0:
        return
    idle_ns = total(boards, "idle_ns")
    finding = Finding(
        "idle-energy",
        "energy",
        "gaps between kernels",
        f"The GPU drew about {power(gaps_j / idle_ns * 1e9)} through {duration(idle_ns)} with "
        f"nothing to run: {energy(gaps_j)}, or {percent(gaps_j / whole_j)} of the run's energy.",
        "No rule explains the gaps: `gpuscope kernels --section idle` lists them. If "
        "they cannot be closed, let another job share the GPU.",
        Saving("j", gaps_j / 2, 0, gaps_j),
        "info",
    )
    yield from run.worthwhile([finding])
