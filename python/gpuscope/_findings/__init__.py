"""Turns analyses into ranked advice. `docs/reference/findings.md` describes every rule.

A module of rules has `RULES`, their names, and `find(run)`, which yields `Finding`s. Where the
trace lacks what it needs, it yields nothing or raises `MissingDataError`.
"""

from contextlib import suppress

import polars as pl

from gpuscope._findings import (
    copies,
    idle,
    kernels,
    memory,
    operators,
    power,
    ranks,
    replay,
    throttling,
    waste,
)
from gpuscope._findings.finding import Finding
from gpuscope._findings.run import WARNING_SHARE
from gpuscope._findings.run import Run as Run
from gpuscope.errors import MissingDataError, UsageError

_MODULES = (memory, waste, copies, idle, ranks, operators, kernels, throttling, power)

RULES = tuple(rule for module in _MODULES for rule in module.RULES)
SEVERITIES = ("error", "warning", "info")

_UNITS = {"bytes": pl.Int64(), "ns": pl.Int64(), "j": pl.Float64()}
_SCHEMA = pl.Schema(
    {
        **dict.fromkeys(["rule", "severity", "subject", "message"], pl.String()),
        **{f"saving_{unit}": kind for unit, kind in _UNITS.items()},
        **{f"saving_{end}_{u}": kind for u, kind in _UNITS.items() for end in ("low", "high")},
        "saving_share": pl.Float64(),
        **dict.fromkeys(["fix", "topic"], pl.String()),
        **dict.fromkeys(["rank", "device", "start_ns", "end_ns"], pl.Int64()),
        **dict.fromkeys(["step_ns", "fixed_step_ns"], pl.Int64()),
    }
)
_AFTER = ", after the main loop"


def findings(run: Run) -> pl.DataFrame:
    rows = [_row(run, one) for one in replay.with_savings(run, _found(run))]
    if run.timed and (rest := run.after_steps):
        known, later = {row["rule"] for row in rows}, (_row(rest, one) for one in idle.find(rest))
        rows += [
            row | {"subject": f"{row['subject']}{_AFTER}"}
            for row in later
            if row["rule"] not in known
        ]
    if any(row["rule"] in power.CAUSES for row in rows):
        rows = [row for row in rows if row["rule"] not in power.RULES]
    # Where a rank is a guess, its number alone does not say which process is meant.
    guessed = run.trace.known_diagnostics().filter(code="rank-assigned")
    files = dict(guessed.select("rank", "message").iter_rows())
    for row in rows:
        if row["rank"] in files:
            row["message"] = f"{row['message']} {files[row['rank']]}."
    rows.sort(key=_importance)
    return pl.DataFrame(
        [[row.get(name) for name in _SCHEMA] for row in rows], _SCHEMA, orient="row"
    )


def _found(run: Run) -> list[Finding]:
    found: list[Finding] = []
    for module in _MODULES:
        with suppress(MissingDataError):
            found += module.find(run)
    if not run.quick:
        # Rows that `what_if` is given come from these, whatever their roofs were.
        run.trace._handle.results["findings"] = found
    return found


def what_if(run: Run, fixes: replay.Fixes) -> pl.DataFrame:
    names, rows = replay.parse(fixes, RULES)
    found = run.trace._handle.results.get("findings") or _found(run)
    chosen = [one for one in found if (one.rule, one.subject) in rows or one.rule in names]
    for rule, subject in sorted(rows - {(one.rule, one.subject) for one in chosen}):
        if not subject.endswith(_AFTER):
            raise UsageError(f"{run.trace._handle.label} has no finding {rule} on {subject}")
    return replay.together(run, chosen, names - {one.rule for one in chosen})


def _row(run: Run, finding: Finding) -> dict[str, object]:
    share = run.share(finding)
    row = vars(finding) | {"saving_share": share}
    if (saving := finding.saving) is None:
        # What has no saving comes last, and the order is by severity.
        return row | {"severity": "error" if finding.severity == "error" else "info"}
    if saving.value < 0.8 * finding.work_ns:
        row["message"] = f"{finding.message} The step gains less, as it waits for other things too."
    for part, value in (("", saving.value), ("low_", saving.low), ("high_", saving.high)):
        value /= run.gpus if saving.unit == "ns" else 1
        number = float(value) if saving.unit == "j" else min(round(value), 2**63 - 1)
        row[f"saving_{part}{saving.unit}"] = number
    if (
        saving.unit == "ns"
        and share is not None
        and finding.scope != "startup"
        and (step_ns := run.step_ns)
    ):
        row |= {"step_ns": round(step_ns), "fixed_step_ns": round(step_ns * (1 - share))}
    usual = "warning" if (share or 0) >= WARNING_SHARE else "info"
    return row | {"severity": finding.severity or usual}


def _importance(row: dict[str, object]) -> tuple[int, bool, float]:
    share = row["saving_share"]
    known = share if isinstance(share, float) and row["scope"] != "startup" else 0.0
    return SEVERITIES.index(row["severity"]), row["saving"] is None, -known
