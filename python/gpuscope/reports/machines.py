"""Sections that compare machines, by their results of `gpuscope bench`."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict

import polars as pl

from gpuscope.bench import Result
from gpuscope.reports.section import Section

_KEYS = ["job", "case"]
_RATIOS = ("speedup", "energy_ratio")
_TABLES = {
    "time": (
        "Time of a repeat (median)",
        {"median_ns": "", "spread_share": "spread", "speedup": "speed-up"},
    ),
    "energy": ("Energy of a repeat", {"energy_j": "", "energy_ratio": "ratio"}),
    "memory": ("Peak memory", {"peak_bytes": ""}),
}


def _machines(results: Sequence[Result]) -> Section:
    rows = [asdict(result.machine) | asdict(result.roofs) for result in results]
    columns = {"label": "machine", "gpu": "GPU", "driver_version": "driver"}
    columns |= {"torch_version": "PyTorch", "bandwidth_bytes_per_s": "bandwidth"}
    columns |= {"fp32_flops_per_s": "float32", "fp64_flops_per_s": "float64"}
    if all((one.machine.gpu or "").removeprefix("NVIDIA ") in one.machine.label for one in results):
        del columns["gpu"]
    notes = tuple(
        f"{machine.label} was {machine.prior_load_pct:g}% busy with other work."
        for machine in (result.machine for result in results)
        if machine.shared
    )
    frame = pl.DataFrame(rows, infer_schema_length=None)
    return Section("machines", "Machines", frame, columns, notes=notes)


def _unlike_commands(frame: pl.DataFrame) -> Iterator[str]:
    unlike = frame.filter(pl.col("command").drop_nulls().n_unique().over(_KEYS) > 1)
    for job in unlike["job"].unique(maintain_order=True):
        yield f"The machines ran different commands as {job}."


def _side_by_side(
    frame: pl.DataFrame, labels: Sequence[str], figures: dict[str, str]
) -> tuple[pl.DataFrame, dict[str, str]]:
    """A row for each case. The first figure is headed by each machine's name."""
    table = frame.select(_KEYS).unique(maintain_order=True)
    columns = {key: key for key in _KEYS if (table[key] != "").any()}
    for index, label in enumerate(labels):
        # A column's unit is at the end of its name, and the baseline has no ratio.
        names = {name: f"{index}_{name}" for name in figures if index or name not in _RATIOS}
        own = frame.filter(machine=label).select(*_KEYS, *names).rename(names)
        table = table.join(own, on=_KEYS, how="left", maintain_order="left")
        columns |= {column: figures[name] or label for name, column in names.items()}
    return table, columns


def sections(results: Sequence[Result], frame: pl.DataFrame, *, wide: bool) -> list[Section]:
    """`frame` is `compare(results)`. People get a column for each machine, and scripts a row."""
    labels = [result.machine.label for result in results]
    found = [_machines(results)]
    if not wide:
        return [Section("measurements", "Measurements", frame), *found]
    done = frame.filter(status="ok").with_columns(
        spread_share=(pl.col("stddev_ns") / pl.col("median_ns")).fill_nan(None)
    )
    for key, (title, figures) in _TABLES.items():
        known = done.drop_nulls(next(iter(figures)))
        notes = list(_unlike_commands(done)) if key == "time" else []
        if known.is_empty():
            notes.append(f"No machine has measured {key}.")
        table, columns = _side_by_side(known, labels, figures)
        found.append(Section(key, title, table, columns, notes=tuple(notes)))
    columns = {name: name for name in ("machine", *_KEYS, "status")}
    missing = frame.filter(pl.col("status") != "ok").with_columns(pl.col("message").fill_null(""))
    return [*found, Section("missing", "Not measured", missing, columns, prose={"message": "why"})]
