"""Finds the same kernel under another tool's spelling."""

from collections.abc import Collection

import polars as pl

# Where demanglers disagree, and what each is read as.
_SPELLINGS = (
    (r"^void |\(anonymous namespace\)::|<unnamed>::|\[abi:\w+\]|\bconst\b", ""),
    (r"\{lambda\([^{}]*?\)#(\d+)\}|\[lambda\([^\]\[]*?\) \(instance (\d+)\)\]", "λ${1}${2}"),
    (r"\([\w: ]+\)(-?\d)", "${1}"),
    (r"(\d)(?:ul{0,2}|ll?)\b", "${1}"),
    (r"\btrue\b", "1"),
    (r"\bfalse\b", "0"),
    (r"\s+", ""),
)
_LONGEST = 8192


def _without_parameters(name: str) -> str:
    """Some tools write a template's parameters as `T1`, and some leave them out."""
    at = len(name) if name.endswith(")") else 0
    while (at := name.rfind("(", 0, at)) > 0:
        if name.count("(", at) == name.count(")", at):
            return name[:at]
    return name


def _keys(names: pl.Series) -> list[pl.Series]:
    """Ever looser forms of each name. The last is the function's name alone."""
    standard = names.str.head(_LONGEST)
    for pattern, replacement in _SPELLINGS:
        standard = standard.str.replace_all(pattern, replacement)
    bare = pl.Series(map(_without_parameters, standard), dtype=pl.String)
    function = standard.str.extract(r"^(?:\w+::)*(\w+)(?:[<(]|$)").fill_null(names)
    return [standard, bare, bare.str.replace_all(r"\b\w+::", ""), function]


def same_kernels(before: Collection[str], after: Collection[str]) -> dict[str, str]:
    """The name in `after` of each kernel of `before` that has another there.

    Ever looser keys pair what is left, where only one fits.
    """
    old, new = {*before} - {*after}, {*after} - {*before}
    if not (old and new):
        return {}
    names = pl.Series([*old, *new])
    keys, renamed = _keys(names), dict[str, str]()
    for key in keys:
        is_old = pl.int_range(pl.len()) < len(old)
        rows = pl.DataFrame({"name": names, "key": key}).with_columns(old=is_old)
        left = rows.filter(~pl.col("name").is_in([*renamed, *renamed.values()]))
        alone = left.unique(["key", "old"], keep="none")
        pairs = alone.filter("old").join(alone.filter(~pl.col("old")), on="key")
        for first, second in pairs.select("name", "name_right").rows():
            # A function's name says too little, unless it is all that one of the tools gives.
            if key is not keys[-1] or "<" not in first or "<" not in second:
                renamed[first] = second
    return renamed
