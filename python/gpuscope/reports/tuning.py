"""Sections on what a tuner predicted and did."""

from dataclasses import asdict

import polars as pl

from gpuscope.reports.section import Section
from gpuscope.reports.text import duration, energy
from gpuscope.tuning import Report

_CLOCKS = {"sm_clock_mhz": "SM clock", "memory_clock_mhz": "memory clock"}
_RATIOS = {"time_ratio": "time", "energy_ratio": "energy"}
_SHOWN_PREDICTIONS = 60


def _choice(report: Report, from_runs: bool) -> Section:
    chosen = report.applied or report.recommended
    assert chosen
    basis = "measured" if report.applied else "prediction"
    facts = {"basis": basis, "run_s": report.seconds or None, "run_j": report.joules or None}
    frame = pl.DataFrame([asdict(chosen) | facts | {"period_s": report.period_s}])
    change = f"{chosen.time_ratio - 1:+.1%} time and {chosen.energy_ratio - 1:+.1%} energy"
    if report.applied:
        note = f"Measured, by {report.progress}: {change}. The clocks have been restored."
    elif from_runs:
        note = f"A prediction from the measured runs: {change}."
    else:
        note = f"A prediction from the job's utilisation and power: {change}. --apply measures it."
    notes = [note]
    if report.seconds:
        period = f", with a period of {duration(report.period_s * 1e9)}" if report.period_s else ""
        notes.append(f"The job used {energy(report.joules)} in {report.seconds:.1f} s{period}.")
    title = "Chosen clocks" if report.applied else "Recommended clocks (a prediction)"
    return Section("choice", title, frame, _CLOCKS | _RATIOS, notes=tuple(notes))


def sections(report: Report, *, from_runs: bool) -> list[Section]:
    """Times and energies are ratios to those at the highest clocks."""
    found = [_choice(report, from_runs)]
    if report.probes:
        probes = pl.DataFrame(report.probes).select(
            pl.col(*_CLOCKS).cast(pl.Int64),
            time_ratio="seconds",
            energy_ratio=pl.col("joules") / pl.col("joules").first(),
        )
        found.append(Section("probes", "Measurements", probes, _CLOCKS | _RATIOS))
    if report.predictions:
        # The table shows the first rows, so those are the ones that span the clocks.
        stride = max(1, min(len(report.predictions), _SHOWN_PREDICTIONS) // 10)
        spread = sorted(enumerate(report.predictions), key=lambda row: row[0] % stride > 0)
        frame = pl.DataFrame([prediction for _, prediction in spread])
        found.append(Section("predictions", "Predictions", frame, _CLOCKS | _RATIOS, top=10))
    return found
