"""A trace reduced to what a screen can show."""

from gpuscope._tables import Tables


class Views(Tables):
    """Results whose size depends on the screen, and not on the trace."""
