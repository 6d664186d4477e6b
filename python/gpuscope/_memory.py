"""Where the memory went."""

from gpuscope._tables import Tables


class MemoryAnalyses(Tables):
    """Analyses of `memory_events`."""
