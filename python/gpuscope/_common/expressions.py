"""Polars expressions that rules and reports share."""

import polars as pl

_PLACE = pl.concat_str("file", "line", separator=":", ignore_nulls=True).replace("", None)
CALL_SITE = pl.coalesce(pl.format("{} ({})", _PLACE, "function"), _PLACE, "function")
"""The columns `file`, `line` and `function` as one, such as `train.py:18 (step)`."""


def ratio(above: pl.Expr, below: pl.Expr) -> pl.Expr:
    return pl.when(below > 0).then(above / below)


def known_total(values: pl.Expr) -> pl.Expr:
    """The sum of a column, or null if none of its values is known."""
    return pl.when(values.count() > 0).then(values.sum())


def has_rows(table: pl.LazyFrame) -> bool:
    """Whether one of a trace's tables has any row. It reads only one."""
    return not table.select("rank").head(1).collect().is_empty()
