"""Polars expressions that rules and reports share."""

import polars as pl

_PLACE = pl.concat_str("file", "line", separator=":", ignore_nulls=True).replace("", None)
CALL_SITE = pl.coalesce(pl.format("{} ({})", _PLACE, "function"), _PLACE, "function")
"""The columns `file`, `line` and `function` as one, such as `train.py:18 (step)`."""
