"""Call sites as people read them."""

import re

import polars as pl

_PLACE = pl.concat_str("file", "line", separator=":", ignore_nulls=True).replace("", None)
CALL_SITE = pl.coalesce(pl.format("{} ({})", _PLACE, "function"), _PLACE, "function")
"""The columns `file`, `line` and `function` as one, such as `train.py:18 (step)`."""
_FOLDERS = re.compile(r"^[^(]*[/\\]")


def short_site(call_site: str) -> str:
    """A call site without the folders of its file."""
    return _FOLDERS.sub("", call_site)
