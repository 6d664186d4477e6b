"""Sections on where the energy went."""

import polars as pl

from gpuscope import MissingDataError, Trace
from gpuscope.reports.section import Section
from gpuscope.reports.text import energy, percent

_PLACE = {"rank": "rank", "device": "device"}
_ESTIMATE = {"energy_j": "energy", "energy_low_j": "from", "energy_high_j": "to"}
_WHY_NO_POWER = [
    "mig-instance",
    "sensor-stuck",
    "power-elsewhere",
    "log-not-aligned",
    "module-counter",
    "sensor-absent",
]


def _known(frame: pl.DataFrame, columns: dict[str, str]) -> dict[str, str]:
    """The columns that have any value."""
    return {name: title for name, title in columns.items() if frame[name].is_not_null().any()}


def _no_power(trace: Trace) -> MissingDataError:
    found = trace.known_diagnostics()
    for code in _WHY_NO_POWER:
        for message in found.filter(code=code)["message"]:
            lead = "" if code == "sensor-absent" else "The energy is unknown. "
            return MissingDataError(f"{lead}{message}.")
    return MissingDataError(
        "There are no power readings here. To get them, run the job with `gpuscope record`."
    )


def summary(trace: Trace) -> Section:
    frame = trace.energy_summary()
    if frame["total_j"].is_null().all():
        raise _no_power(trace)
    frame = frame.with_columns(span_ns=pl.col("end_ns") - pl.col("start_ns"))
    columns = {**_PLACE, "span_ns": "span", "total_j": "total", "kernel_j": "kernels"}
    columns |= {"idle_j": "idle", "mean_power_w": "mean", "max_power_w": "peak"}
    total_j, kwh, above = (frame[name].sum() for name in ("total_j", "total_kwh", "above_idle_j"))
    note = f"Measured: {energy(float(total_j))}, or {kwh:.3g} kWh"
    if frame["above_idle_j"].is_not_null().any():
        note += f", of which about {energy(float(above))} is above the idle power"
    return Section("energy", "Energy", frame, _known(frame, columns), 16, (f"{note}.",))


def _separation_notes(frame: pl.DataFrame) -> list[str]:
    notes = []
    groups = frame.drop_nulls("group").group_by("group", maintain_order=True)
    for (number,), members in list(groups)[:3]:
        joules, low, high = members.select("^group_energy.*$").row(0)
        notes.append(
            f"The {members.height:,} kernels of group {number} cannot be told apart. "
            f"Together they used {energy(joules)} ({energy(low)} to {energy(high)})."
        )
    unresolved = float(frame.filter(~pl.col("resolved"))["share"].sum())
    if unresolved > 0.25:
        notes.append(
            f"{percent(unresolved)} of this energy is not resolved, and rests partly on a prior. "
            "To resolve a steady loop, record it with --separate-energy."
        )
    return notes


def kernels(trace: Trace, top: int) -> Section:
    share = (pl.col("energy_j") / pl.col("energy_j").sum()).fill_nan(None)
    frame = trace.kernel_energy().with_columns(share=share)
    columns = {**_ESTIMATE, "share": "share", "mean_power_w": "power", "resolved": "resolved"}
    columns = _known(frame, {**columns, "group": "group", "name": "kernel"})
    notes = _separation_notes(frame) if frame.height else ["There are no kernels here."]
    title = "Energy by kernel (estimates, with 95% intervals)"
    return Section("kernel_energy", title, frame, columns, top, tuple(notes))


def ranges(trace: Trace, top: int) -> Section:
    frame = trace.range_summary().drop_nulls("energy_j").sort("energy_j", descending=True)
    columns = {**_ESTIMATE, "count": "count", "gpu_ns": "GPU time", "name": "range"}
    notes = () if frame.height else ("No range here launched work whose energy is known.",)
    title = "Energy by range (estimates, with 95% intervals)"
    return Section("range_energy", title, frame, columns, top, notes)


def iterations(trace: Trace, top: int) -> list[Section]:
    """The usual iteration of each rank and device, and then every one."""
    every = trace.iterations()
    usual = every.group_by("rank", "device", maintain_order=True).agg(
        pl.col("duration_ns", "gpu_ns", "energy_j", "edp_js").median(),
        pl.col("peak_allocated_bytes").max(),
        count=pl.len(),
    )
    columns = {"duration_ns": "period", "gpu_ns": "GPU time", "energy_j": "energy"}
    columns |= {"edp_js": "EDP (J s)", "peak_allocated_bytes": "peak memory"}
    aperiodic = trace.known_diagnostics().filter(code="aperiodic")["message"].unique().sort()
    notes = tuple(f"{message}." for message in aperiodic[:3])
    medians = _known(usual, {**_PLACE, "count": "count", **columns})
    rows = _known(every, {**_PLACE, "iteration": "iteration", **columns})
    return [
        Section("period", "Iterations (medians)", usual, medians, 16, notes),
        Section("iterations", "Iterations", every, rows, top),
    ]


def sensors(trace: Trace, top: int) -> Section:
    frame = trace.sensor_summary().with_columns(span_ns=pl.col("end_ns") - pl.col("start_ns"))
    columns = {**_PLACE, "span_ns": "span", "energy_j": "energy", "above_idle_j": "above idle"}
    columns |= {"min_power_w": "min", "mean_power_w": "mean", "max_power_w": "max"}
    columns |= {"mean_sm_utilization_pct": "busy", "mean_sm_clock_mhz": "clock", "mark": "mark"}
    return Section("sensors", "Sensors", frame, _known(frame, columns), top)


def overview(trace: Trace) -> list[Section]:
    """The totals, and the kernels that used the most energy."""
    totals = summary(trace)
    if totals.frame["kernel_j"].is_null().all():
        return [totals]
    return [totals, kernels(trace, 8)]
