"""A section on what to fix."""

from collections.abc import Iterator

import polars as pl

from gpuscope import Trace
from gpuscope.reports import steps, text
from gpuscope.reports.section import Row, Section
from gpuscope.reports.time import is_distorted


def _saving(row: Row) -> tuple[str, str, str]:
    """A finding's estimated saving: for scripts, for people, and the interval of the latter."""
    if not (
        unit := next((u for u in ("bytes", "ns", "j") if row[f"saving_{u}"] is not None), None)
    ):
        return text.UNKNOWN, text.UNKNOWN, ""
    likely, low, high = values = [row[f"saving_{end}{unit}"] for end in ("", "low_", "high_")]
    effect, least, most = (text.cell(f"saving_{unit}", value) for value in values)
    interval = text.pair(least, "to", most) * (least != most)
    in_full = effect + f" ({least} to {most})" * (least != most)
    if (fixed_ns := row["fixed_step_ns"]) is not None and likely:
        step_ns = row["step_ns"]
        ends = (step_ns - (step_ns - fixed_ns) * end / likely for end in (high, low))
        best, worst = (text.duration(max(end_ns, 0)) for end_ns in ends)
        effect = "step " + text.pair(text.duration(step_ns), "->", text.duration(fixed_ns))
        interval = text.pair(best, "to", worst) * (best != worst)
    return in_full, effect, interval


def _together(trace: Trace, shown: pl.DataFrame) -> Iterator[str]:
    timed = shown.filter(pl.col("fixed_step_ns") < pl.col("step_ns"))
    if timed.height > 1:
        row = trace.what_if(timed).row(0, named=True)
        step, fixed, low, high = (
            text.duration(row[f"{name}_ns"])
            for name in ("step", "fixed_step", "fixed_low", "fixed_high")
        )
        which = "Both" if timed.height == 2 else f"All {timed.height}"
        which += " that save time" * (timed.height < shown.height)
        yield (
            f"{which} together: step {text.pair(step, '->', fixed)}, an estimate "
            f"({text.pair(low, 'to', high)})."
        )


def _unchecked(trace: Trace, found: pl.DataFrame) -> Iterator[str]:
    """What the rules could not look at or do not explain, where that matters."""
    if is_distorted(trace):
        yield "The rules on time and energy were left out, since --accesses distorts timings."
        return
    if not (shares := steps.shares(trace)):
        if found.is_empty():
            yield "There is no timeline of kernels here, so the rules on waiting could not run."
        return

    waiting = {name: share for name, share in shares.items() if name.startswith("waiting")}
    if sum(waiting.values()) + shares.get("copy", 0) + shares.get("communication", 0) < 0.5:
        if trace.devices.select(pl.max("sm_count")).collect().item() is None:
            yield "The trace does not describe its GPU, so launch shapes were not checked."
        if trace.roofline().is_empty() and "operator" not in found["topic"]:
            yield "Kernels take most of the time. To see what limits each, record with --counters."
    elif "time" in found["topic"]:
        return
    elif shares.get("copy", 0) > 0.5:
        yield "Copies take most of the time. `gpuscope kernels --section copies` lists them."
    elif sum(waiting.values()) > 0.5:
        unknown = next(iter(waiting)).endswith("(unknown)")
        why = "the trace does not show why" if unknown else "no rule explains it"
        yield f"The GPU was mostly idle, but {why}. `gpuscope kernels --section idle` has more."


def ranked(trace: Trace, top: int = 20, *, roofs: str | None = None) -> Section:
    frame = trace.findings(roofs=roofs)
    schema = dict.fromkeys(["saving", "estimate", "interval"], pl.String)
    savings = pl.DataFrame(map(_saving, frame.iter_rows(named=True)), schema, orient="row")
    columns = {"severity": "severity", "rule": "rule", "estimate": "est. saving"}
    columns |= {"saving_share": "share", "interval": "interval", "subject": "subject"}
    notes = [*_together(trace, frame.head(top)), *_unchecked(trace, frame)]
    if frame.head(top)["step_ns"].count() and len(steps.phases(trace)) > 1:
        notes.append("A step here is the mean over all phases.")
    if frame.is_empty():
        shares = [*steps.shares(trace).items()][:3]
        largest = ", ".join(f"{share:.0%} {name}" for name, share in shares if share >= 0.01)
        notes.insert(
            0, "No rule found a known problem." + f" The time goes to: {largest}." * bool(largest)
        )
    prose = {"message": "evidence", "fix": "fix"}
    frame = frame.hstack(savings)
    return Section("findings", "Fix first", frame, columns, top, tuple(notes), prose=prose)
