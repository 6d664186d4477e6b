"""Finds the GPU clock that saves a job the most energy. It does not import polars."""

from gpuscope.tuning._curve import Curve, Run
from gpuscope.tuning._search import search
from gpuscope.tuning._session import Tuner, begin, end
from gpuscope.tuning._steps import step
from gpuscope.tuning._tuner import Report

__all__ = ["Curve", "Report", "Run", "Tuner", "begin", "end", "search", "step"]
