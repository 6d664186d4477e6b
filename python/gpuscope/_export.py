"""Writes a trace in other tools' formats."""

from gpuscope._tables import Tables


class Exports(Tables):
    """Ways out of gpuscope."""
