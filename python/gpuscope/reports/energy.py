"""Sections on where the energy went."""

import polars as pl

from gpuscope import MissingDataError, Trace
from gpuscope._common.expressions import ratio
from gpuscope.reports import operators, steps
from gpuscope.reports.section import Bars, Section, with_share
from gpuscope.reports.text import energy, power
from gpuscope.reports.time import TOP

_GPU = {"rank": "rank", "device": "device"}
_ESTIMATE = {"energy_j": "≈energy", "energy_low_j": "95% from", "energy_high_j": "to"}
# A step of this length is several of the sensor's readings.
_SHARP_NS = 100_000_000
_BASES = {
    "readings": "the readings alone",
    "work": "work in FLOPs and bytes",
    "time": "time, category and grid",
}
_OF_AN_ITERATION = {"duration_ns": "period", "gpu_ns": "GPU time", "energy_j": "energy"}
_OF_AN_ITERATION |= {"edp_js": "EDP (J s)", "peak_allocated_bytes": "peak memory"}
_WHY_NO_POWER = ["mig-instance", "sensor-stuck", "power-elsewhere", "log-not-aligned"]
_WHY_NO_POWER += ["module-counter", "sensor-absent"]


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
    columns = {**_GPU, "span_ns": "span", "total_j": "total", "kernel_j": "≈kernels"}
    columns |= {"idle_j": "≈idle", "mean_power_w": "mean", "max_power_w": "peak"}
    columns |= {"idle_power_w": "idle power", "sensor": "sensor"}
    total_j, kwh, above = (frame[name].sum() for name in ("total_j", "total_kwh", "above_idle_j"))
    note = f"Measured: {energy(float(total_j))}, or {kwh:.3g} kWh"
    if frame["above_idle_j"].is_not_null().any():
        note += f", of which about {energy(float(above))} is above the idle power"
    return Section("energy", "Energy", frame, columns, 16, (f"{note}.",))


def _how_well(frame: pl.DataFrame) -> list[str]:
    """What the estimates rest on, and then which kernels are known better together."""
    margin_j = (pl.col("energy_high_j") - pl.col("energy_low_j")) / 2
    bases = frame.group_by("basis").agg(pl.sum("share"), margin_j.sum() / pl.sum("energy_j"))
    known = {basis: rest for basis, *rest in bases.filter(pl.col("share") >= 0.005).iter_rows()}
    parts = [
        f"{known[basis][0]:.0%} on {words} (±{known[basis][1]:.0%} a kernel)"
        for basis, words in _BASES.items()
        if basis in known
    ]
    notes = [f"These estimates rest {', and '.join(parts)}."]
    groups = frame.drop_nulls("group").group_by("group", maintain_order=True)
    for (number,), members in list(groups)[:3]:
        joules, low, high = members.select("^group_energy.*$").row(0)
        notes.append(
            f"The {members.height:,} kernels of group {number} are known better together: "
            f"{energy(joules)} ({energy(low)} to {energy(high)})."
        )
    if known.get("time", [0])[0] > 0.25:
        notes.append("To narrow the intervals, record with --counters or --separate-energy.")
    return notes if parts else []


def kernels(trace: Trace) -> Section:
    purposes = trace.kernel_summary().select("name", "category")
    frame = with_share(trace.kernel_energy(), "energy_j")
    frame = frame.join(purposes, "name", "left", maintain_order="left")
    columns = {"share": "share", **_ESTIMATE, "mean_power_w": "≈power", "basis": "basis"}
    columns |= {"total_ns": "time", "group": "group", "category": "category", "name": "kernel"}
    bars = Bars("energy_j", ("name",), lambda row: f"at {power(row['mean_power_w'])}")
    notes = _how_well(frame) if frame.height else ["There are no kernels here."]
    title = "Energy by kernel (estimates, with 95% intervals)"
    return Section("kernel_energy", title, frame, columns, TOP, tuple(notes), bars=bars)


def categories(trace: Trace) -> Section:
    """The energy of each kind of work in a step of each phase, and in a token."""
    frame = operators.per_step(trace, trace.category_energy(steady=True), "gpu_ns", *_ESTIMATE)
    phases = steps.phases(trace)
    tokens = {row["phase"]: row["tokens"] for row in phases if row["tokens"]}
    count = pl.Series([tokens.get(phase) for phase in frame["phase"]], dtype=pl.Float64)
    frame = frame.with_columns(
        share=(pl.col("energy_j") / pl.sum("energy_j").over("phase")).fill_nan(None),
        mean_power_w=ratio(pl.col("energy_j"), pl.col("gpu_ns")) * 1e9,
        token_energy_j=pl.col("step_energy_j") / count,
    )
    columns = operators.phase_column(frame) | {"share": "share"}
    columns |= {f"step_{name}": heading for name, heading in _ESTIMATE.items()}
    columns |= {"token_energy_j": "≈a token", "mean_power_w": "≈power", "basis": "basis"}
    columns |= {"step_gpu_ns": "time", "category": "category"}
    notes = tuple(
        f"A {row['phase']} step".replace(" None", "")
        + f" draws {energy(row['energy_j'])} as measured, with the time that it waits"
        + (f", or {energy(row['token_energy_j'])} a token." if row["token_energy_j"] else ".")
        for row in phases
        if row["energy_j"] is not None
    )
    if len(notes) > 1 and min(row["mean_ns"] for row in phases) < _SHARP_NS:
        notes += ("The sensor blurs short steps into their neighbours of another phase.",)
    title = "Energy by category" + " in a step" * bool(phases)
    bars = Bars("step_energy_j", ("category",), lambda row: f"at {power(row['mean_power_w'])}")
    return Section("category_energy", title, frame, columns, 2 * TOP, notes, bars=bars)


def ranges(trace: Trace) -> Section:
    frame = trace.range_summary().drop_nulls("energy_j").sort("energy_j", descending=True)
    columns = {**_ESTIMATE, "count": "count", "gpu_ns": "GPU time", "name": "range"}
    notes = () if frame.height else ("No range here launched work whose energy is known.",)
    title = "Energy by range (estimates, with 95% intervals)"
    return Section("range_energy", title, frame, columns, TOP, notes)


def iterations(trace: Trace) -> Section:
    frame = trace.iterations()
    columns = {**_GPU, "iteration": "iteration", "phase": "phase", **_OF_AN_ITERATION}
    aperiodic = trace.known_diagnostics().filter(code="aperiodic")["message"].unique().sort()
    notes = tuple(f"{message}." for message in aperiodic[:3])
    return Section("iterations", "Iterations", frame, columns, TOP, notes)


def period(trace: Trace) -> Section:
    """The median iteration of each rank and device."""
    every = iterations(trace)
    frame = every.frame.group_by("rank", "device", maintain_order=True).agg(
        pl.col("duration_ns", "gpu_ns", "energy_j", "edp_js").median(),
        pl.col("peak_allocated_bytes").max(),
        count=pl.len(),
    )
    columns = {**_GPU, "count": "count", **_OF_AN_ITERATION}
    return Section("period", "Iterations (medians)", frame, columns, 16, every.notes)


def sensors(trace: Trace) -> Section:
    frame = trace.sensor_summary().with_columns(span_ns=pl.col("end_ns") - pl.col("start_ns"))
    columns = {**_GPU, "span_ns": "span", "energy_j": "energy", "above_idle_j": "above idle"}
    columns |= {"min_power_w": "min", "mean_power_w": "mean", "max_power_w": "max"}
    columns |= {"mean_sm_utilization_pct": "busy", "mean_sm_clock_mhz": "clock", "mark": "mark"}
    return Section("sensors", "Sensors", frame, columns, TOP)
