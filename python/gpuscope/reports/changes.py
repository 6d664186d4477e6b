"""Sections on what changed between two runs, from the rows of `gpuscope.diff`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import polars as pl

from gpuscope import Trace
from gpuscope.reports import text
from gpuscope.reports.names import distinct_names
from gpuscope.reports.section import Row, Section

KINDS = ("run", "kernel", "copy", "range", "call_site")
MODEL_KINDS = ("module", "operator")
REAL = ~pl.col("verdict").is_in(["unchanged", "unknown"])
NOTHING = "Nothing changed by more than the noise."
OUTSIDE = "* Outside the loop, and so for the whole run."

_TOP = 20
# The iterations from which `diff` compares the same ones in both runs.
_CUT_FROM = 20
_LONGER = 1.1
_NARROW = 0.05
_METRICS = {
    "wall_ns": "wall time",
    "gpu_ns": "GPU time",
    "idle_ns": "idle time",
    "host_ns": "host time",
    "peak_bytes": "peak memory",
    "reserved_bytes": "reserved memory",
    "energy_j": "energy",
}
_NO_SHARE = {"worse": "from 0", "unchanged": "from 0", "unknown": text.UNKNOWN}
_SHORT = {"kernel": "time", "copy": "time", "call_site": "memory"}
_SHORT |= dict.fromkeys(MODEL_KINDS, "time")
_HEADING = len("change")
_FIGURES = ("by", "amount", "was", "is", "within")
_HEADINGS = {"by": "change", "was": "before", "is": "after", "within": "noise", "label": "name"}
_HEADINGS |= {"outcome": "verdict"}


def quantity(row: Row, column: str) -> str:
    """`before`, `after`, `change` or `noise`, in the unit of the row's metric."""
    value = row[column]
    if value is not None and row["metric"].endswith("bytes"):
        value = round(value)
    return "+" * (column == "change" and (value or 0) > 0) + text.cell(row["metric"], value)


def by(row: Row) -> str:
    if (share := row["change_share"]) is None or row["verdict"] == "vanished":
        return _NO_SHARE.get(row["verdict"], str(row["verdict"]))
    return f"{share + 1:,.0f}×" if share >= 9 else f"{share:+.1%}"


def within(row: Row) -> str:
    if not (row["noise"] is not None and row["before"] and row["after"]):
        return ""
    share = row["noise"] / row["before"]
    if share >= 0.995:
        return f"±{quantity(row, 'noise')}"
    return f"±{share:.1%}" if share < 0.0995 else f"±{share:.0%}"


def verdict(row: Row) -> str:
    """A change that a wide noise may hide is not called unchanged."""
    wide = row["verdict"] == "unchanged" and row["noise"] > _NARROW * row["before"]
    return "within noise" if wide else str(row["verdict"])


def what(row: Row) -> str:
    """Only the energy of a whole run is measured."""
    kind, metric = row["kind"], _METRICS[row["metric"]]
    if kind == "run":
        return metric
    metric = "≈energy" if metric == "energy" else _SHORT.get(kind, metric.removeprefix("peak "))
    return f"{kind.removeprefix('call_')} {metric}"


def subject(row: Row) -> str:
    column = {"kernel": "name", "call_site": "call_site"}.get(row["kind"], "")
    return text.shown(column, row["name"])


def from_to(row: Row) -> str:
    per = "" if row["metric"].endswith("bytes") else f" per {row['per']}"
    return f"{quantity(row, 'before')} to {quantity(row, 'after')}{per}"


def sentence(row: Row) -> str:
    of = "" if row["kind"] == "run" else f" of {subject(row)}"
    return f"the {what(row)}{of} went from {from_to(row)} ({by(row)})"


def with_words(
    found: pl.DataFrame, whole: pl.DataFrame | None = None, top: int = 0
) -> pl.DataFrame:
    """Adds the text that people read, since the rows of one column differ in their units.

    Given `top`, only that many rows get it.
    """
    looped = "iteration" in (found if whole is None else whole)["per"]

    def words(row: Row) -> tuple[str, ...]:
        outside = looped and row["per"] == "run" and not row["metric"].endswith("bytes")
        mark = "*" * outside + "/launch" * (looped and row["per"] == "launch")
        amounts = (quantity(row, column) for column in ("change", "before", "after"))
        label = row["kind"] == "kernel" and names.get(row["name"])
        label = text.printable(label) if label else subject(row)
        return by(row), *amounts, within(row), verdict(row), what(row) + mark, label

    schema = dict.fromkeys([*_FIGURES, "outcome", "what", "label"], pl.String)
    shown = found.head(top or found.height)
    kernels = shown.filter(pl.col("name").str.len_chars() <= text.LONGEST, kind="kernel")
    names = distinct_names(kernels["name"].unique(maintain_order=True))
    frame = pl.DataFrame(map(words, shown.iter_rows(named=True)), schema, orient="row")
    frame = frame.vstack(frame.clear(found.height - shown.height))
    # Text is aligned to the left, and figures belong to the right.
    figures = pl.col(_FIGURES)
    return found.hstack(
        frame.with_columns(figures.str.pad_start(figures.str.len_chars().max().clip(_HEADING)))
    )


def table(key: str, title: str, rows: pl.DataFrame, shown: str, top: int | None = None) -> Section:
    """A section of rows `with_words`. `shown` lists its columns, whose headings are aligned."""
    columns = {}
    for name in shown.split():
        width = len(rows[name][0]) if name in _FIGURES and rows.height else 0
        columns[name] = _HEADINGS.get(name, name).rjust(width)
    return Section(key, title, rows, columns, top)


def _facts(trace: Trace) -> dict[str, str]:
    devices = trace.devices.select("name").drop_nulls().collect()["name"]
    metadata = trace.metadata.drop_nulls("value").collect()
    sources, hosts = (set(metadata.filter(key=key)["value"]) for key in ("source", "host"))
    return {
        "GPUs": ", ".join(sorted(set(devices))),
        "hosts": hosts.pop() if len(hosts) == 1 else "",
        "numbers of ranks": str(len(trace.ranks)),
        "recorders, whose own costs differ": ", ".join(sorted(sources)),
    }


def _unknowns(found: pl.DataFrame) -> Iterator[str]:
    judged = found.filter(pl.col("verdict") != "unknown").unique(["kind", "metric"])
    known = set(map(what, judged.iter_rows(named=True)))
    unknown = found.filter(verdict="unknown").unique(["kind", "metric"], maintain_order=True)
    lacking = [name for row in unknown.iter_rows(named=True) if (name := what(row)) not in known]
    if lacking:
        yield f"Not known in both runs: {', '.join(lacking).replace('≈', '')}."


def _unlike_lengths(found: pl.DataFrame) -> Iterator[str]:
    counts = ["before_count", "after_count"]
    kernels = found.filter(kind="kernel", metric="gpu_ns").drop_nulls(counts)
    if set(kernels["per"]) == {"run"} and "iteration" not in found["per"]:
        before, after = kernels.select(counts).sum().row(0)
        if max(before, after) > _LONGER * min(before, after):
            yield (
                f"The kernels of both runs were launched {before:,.0f} times, then {after:,.0f}. "
                "If one run is merely longer, compare them with --per launch."
            )


def basis(found: pl.DataFrame) -> str:
    """What the figures are of."""
    if "launch" in found["per"] and "iteration" not in found["per"]:
        return "Times are those of the mean launch."
    counts = found.filter(kind="run", per="iteration").select("before_count", "after_count")
    if counts.drop_nulls().is_empty():
        return "Figures are those of the whole runs."
    lengths = counts.drop_nulls().row(0)
    before, after = (f"{count:,.1f}".removesuffix(".0") for count in lengths)
    cut = " The longer run is cut to the shorter." * (before != after and min(lengths) >= _CUT_FROM)
    return f"Time and energy are per iteration, of {before} before and {after} after.{cut}"


def caveats(found: pl.DataFrame, before: Trace, after: Trace) -> list[str]:
    """What else differs between the runs, and what could not be compared."""
    old, new = _facts(before), _facts(after)
    unlike = (key for key in old if old[key] and new[key] and old[key] != new[key])
    notes = [f"The runs had different {key}: {old[key]}, then {new[key]}." for key in unlike]
    return [*notes, *_unlike_lengths(found), *_unknowns(found)]


def _totals(found: pl.DataFrame) -> pl.DataFrame:
    order = pl.col("metric").cast(pl.Enum(list(_METRICS)))
    return found.filter(kind="run").sort(order)


def _one_sided(found: pl.DataFrame, side: str) -> pl.DataFrame:
    return found.filter(verdict=side).unique(["kind", "name"], keep="first", maintain_order=True)


def _innermost(rows: pl.DataFrame) -> pl.DataFrame:
    """Leaves out a module whose change is nearly all that of one module in it."""
    change = dict(rows.filter(kind="module")["name", "change"].rows())
    parents = {name: name.rpartition(".")[0] for name in change}
    outer = [
        parent
        for name, parent in parents.items()
        if change.get(parent) and 0.9 < change[name] / change[parent] < 1.1
    ]
    return rows.filter(~pl.col("name").is_in(outer))


def for_scripts(found: pl.DataFrame) -> list[Section]:
    parts = {"changes": found, "totals": _totals(found)}
    parts |= {f"{kind}s": found.filter(kind=kind) for kind in MODEL_KINDS}
    parts |= {side: _one_sided(found, side) for side in ("appeared", "vanished")}
    return [Section(key, key.capitalize(), frame) for key, frame in parts.items()]


def for_people(
    found: pl.DataFrame, notes: Sequence[str], *, everything: bool, top: int | None, sides: bool
) -> list[Section]:
    """What appeared or vanished is among the changes. `sides` also gives each a table."""
    totals = table("totals", "Totals", with_words(_totals(found)), "what was is by within outcome")
    remarks = [basis(found), *notes]
    if not totals.frame.is_empty():
        totals, remarks = replace(totals, notes=tuple(remarks)), []

    sections, unchanged = [totals], found.filter(REAL).is_empty()
    for kind in MODEL_KINDS:
        rows = found.filter(kind=kind) if everything else _innermost(found.filter(REAL, kind=kind))
        rows = with_words(rows, found)
        shown = f"by amount was within {'outcome' * everything} label"
        sections.append(table(f"{kind}s", f"Time by {kind}", rows, shown, _TOP // 2))
    # The totals have been shown. Of them, only idle time can be a cause with no row of its own.
    total = (pl.col("kind") == "run") & (pl.col("metric") != "idle_ns")
    found = found.filter(~pl.col("kind").is_in(MODEL_KINDS))
    causes = found.filter(~total, everything | REAL)
    rows = with_words(causes, found, _TOP if top is None else top)
    shown = f"by amount was within {'outcome' * everything} what label"
    ranked = table("changes", "Changes, causes first", rows, shown, _TOP)
    remarks += [NOTHING] * unchanged
    remarks += [OUTSIDE] * rows["what"].str.ends_with("*").any()
    sections.append(replace(ranked, notes=tuple(remarks)))
    for side, figure in (("appeared", "is"), ("vanished", "was")) * sides:
        rows = with_words(_one_sided(found, side), found, _TOP // 2 if top is None else top)
        sections.append(table(side, side.title(), rows, f"{figure} what label", _TOP // 2))
    return sections
