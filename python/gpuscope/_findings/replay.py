"""The step after some fixes, from a replay of their edits."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import polars as pl

from gpuscope._engine.arguments import check_name
from gpuscope._findings.finding import Edit, Finding, Saving
from gpuscope._findings.run import STALLED_SHARE, WORTH_SHARE, Run, total
from gpuscope.errors import MissingDataError, UsageError

Fixes = pl.DataFrame | str | Iterable[str | Mapping[str, Any] | Sequence[Any]]

# These need no evidence, so they can be tried on a job for which their rule found nothing.
_ON_ANY_JOB = {"launch-bound": Edit("graph"), "needless-syncs": Edit("wait", "DeviceSynchronize")}
# A replay that saves time is off by about this share of the saving, at worst.
_ERROR = 0.1
# With more work than this missing from a trace, its dependencies mean little.
_UNKNOWN_SHARE = 0.1


class Left(NamedTuple):
    """The share of a step that fixes leave."""

    likely: float
    least: float
    most: float


def _scenarios(findings: Iterable[Finding]) -> list[list[tuple[object, ...]]]:
    """The edits as they are likely to turn out, at their best and at their worst."""
    found: list[list[tuple[object, ...]]] = [[], [], []]
    for one in findings:
        saving = one.saving if one.saving and one.saving.value else Saving("ns", 1, 0.5, 1)
        for edits, end in zip(found, (saving.value, saving.high, saving.low), strict=True):
            edits += [(*edit[:3], round(edit.share * end / saving.value, 6)) for edit in one.edits]
    return found


def _replay(run: Run, sets: list[list[Finding]]) -> list[Left] | None:
    if run.quick or not run.timed or not sets or not run.step_ns:
        return None
    if total(run.gpu_time, "unknown_ns") > _UNKNOWN_SHARE * run.span_ns:
        return None
    found = run.frame("what_if", [edits for each in sets for edits in _scenarios(each)])
    if found.is_empty():
        return None
    each = (found["share"][at : at + 3].to_list() for at in range(0, found.height, 3))
    error = 1 + _ERROR, 1 - _ERROR
    return [
        Left(
            it[0],
            max(min(*it, 1 - (1 - it[0]) * error[0]), min(it) / 2),
            max(*it, 1 - (1 - it[0]) * error[1]),
        )
        for it in each
    ]


def with_savings(run: Run, findings: list[Finding]) -> Iterator[Finding]:
    """The findings, with what a replay says that each saves alone."""
    edited = [one for one in findings if one.edits]
    left = dict(zip(map(id, edited), _replay(run, [[one] for one in edited]) or (), strict=False))
    for one in findings:
        if shares := left.get(id(one)):
            likely, high, low = (run.span_ns * (1 - share) for share in shares)
            one = replace(one, saving=Saving("ns", likely, low, high))
            # The step would only wait for something else, such as another rank.
            if one.topic == "time" and 1 - shares.least < WORTH_SHARE:
                continue
        if not one.needs_replay or (shares and 1 - shares.likely >= STALLED_SHARE):
            yield one


def parse(fixes: Fixes, rules: Collection[str]) -> tuple[set[str], set[tuple[str, str]]]:
    """The rules that are named, and the rule and the subject of each row."""
    names, rows = set(), set()
    given: Any = fixes.to_dicts() if isinstance(fixes, pl.DataFrame) else fixes
    for fix in (
        [given] if isinstance(given, str | Mapping) or not isinstance(given, Iterable) else given
    ):
        match fix:
            case str():
                names.add(fix)
            case {"rule": str(rule), "subject": str(subject)} | (str(rule), _, str(subject), *_):
                rows.add((rule, subject))
            case _:
                raise UsageError(f"a fix is the name of a rule or a row of findings(), not {fix!r}")
    for name in sorted(names | {rule for rule, _ in rows}):
        check_name("rule", name, rules)
    return names, rows


def together(run: Run, findings: list[Finding], unfound: set[str]) -> pl.DataFrame:
    """`unfound` are rules that were asked for, and that found nothing."""
    if not run.timed or not (step_ns := run.step_ns):
        why = "has no steps" if run.timed else "has times that its recording distorted"
        raise MissingDataError(f"{run.trace._handle.label} {why}, so no step can be predicted")
    tried = [edit for rule, edit in _ON_ANY_JOB.items() if rule in unfound]
    timed = [
        one for one in findings if one.saving and one.saving.unit == "ns" and one.scope != "startup"
    ]
    replayed = _replay(run, [[*timed, Finding("", "time", "", "", "", edits=tuple(tried))]])
    parts = replayed or []
    for one in timed:
        if one.saving and (share := run.share(one)) and not (replayed and one.edits):
            ends = one.saving.value, one.saving.high, one.saving.low
            parts = [*parts, Left(*(max(1 - share * end / ends[0], 0) for end in ends))]
    likely, least, most = (round(step_ns * math.prod(it[at] for it in parts)) for at in range(3))
    row = {"step_ns": round(step_ns), "fixed_step_ns": likely}
    return pl.DataFrame(
        [row | {"fixed_low_ns": least, "fixed_high_ns": most, "replayed": bool(replayed)}]
    )
