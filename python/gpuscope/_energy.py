"""Where the energy went."""

from gpuscope._tables import Tables


class EnergyAnalyses(Tables):
    """Analyses of `sensors`."""
