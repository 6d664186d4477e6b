"""Times a suite of jobs on a machine, and compares machines. Only `compare` needs polars."""

from gpuscope.bench._compare import compare
from gpuscope.bench._result import Machine, Measurement, Result, Roofs, read
from gpuscope.bench._runner import run

__all__ = ["Machine", "Measurement", "Result", "Roofs", "compare", "read", "run"]
