"""The tables' columns as polars sees them. The extension holds the one list of them."""

import polars as pl

from gpuscope import _core

_TYPES = {"int": pl.Int64(), "float": pl.Float64(), "bool": pl.Boolean(), "str": pl.String()}

SCHEMAS = {
    table: pl.Schema({name: _TYPES[kind] for name, kind, _ in columns} | {"rank": pl.Int64()})
    for table, columns in _core.tables()
}

NEVER_NULL = {
    table: [name for name, _, required in columns if required] for table, columns in _core.tables()
}
