"""Sections on where the memory went."""

from gpuscope import Trace
from gpuscope.reports.memory import instant, replay, run
from gpuscope.reports.section import Section

__all__ = ["instant", "overview", "replay", "run"]


def overview(trace: Trace) -> list[Section]:
    """The peak of each device, any failure, and what held the most."""
    sections = [run.summary(trace), replay.failures(trace, top=3)]
    return [*sections, instant.call_sites(instant.Focus.on(trace), top=5)]
