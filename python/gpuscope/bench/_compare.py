"""Results side by side."""

import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING

from gpuscope.bench._result import Measurement, Result, field_types, read
from gpuscope.errors import UsageError

if TYPE_CHECKING:
    import polars as pl

Source = Result | str | os.PathLike[str]


def read_all(sources: Source | Iterable[Source]) -> list[Result]:
    """Results whose labels all differ: a file's name, or a number, is added where they did not."""
    given = [sources] if isinstance(sources, Result | str | os.PathLike) else list(sources)
    if not given:
        raise UsageError("no result was given")
    results = [each if isinstance(each, Result) else read(each) for each in given]
    uses = Counter(result.machine.label for result in results)
    labels: list[str] = []
    for source, result in zip(given, results, strict=True):
        label = result.machine.label
        if uses[label] > 1 and not isinstance(source, Result):
            label = f"{label} ({Path(source).stem})"
        while label in labels:
            label = f"{label} #{len(labels) + 1}"
        labels.append(label)
    pairs = zip(results, labels, strict=True)
    return [replace(one, machine=replace(one.machine, label=label)) for one, label in pairs]


def compare(results: Source | Iterable[Source]) -> "pl.DataFrame":
    """A row for each job, case and machine, with the fields of a `Measurement`.

    `results` are paths or `Result`s, and the first is the baseline. `speedup` is its median time
    over this one's, and `energy_ratio` is this one's energy over its.
    """
    import polars as pl

    from gpuscope._common.expressions import ratio

    found = read_all(results)
    rows = [
        {"machine": result.machine.label, **asdict(one)}
        for result in found
        for one in result.measurements
    ]
    frame = pl.DataFrame(rows, schema={"machine": str, **field_types(Measurement)})

    def of_baseline(column: str) -> pl.Expr:
        own = pl.col(column).filter(pl.col("machine") == found[0].machine.label)
        return own.first().over("job", "case")

    first_row = pl.int_range(pl.len()).alias("row")
    order = [pl.col("row").min().over(keys) for keys in (["job"], ["job", "case"])]
    return (
        frame.with_columns(
            first_row,
            speedup=ratio(of_baseline("median_ns"), pl.col("median_ns")),
            energy_ratio=ratio(pl.col("energy_j"), of_baseline("energy_j")),
        )
        .sort(*order, "row")
        .drop("row")
    )
