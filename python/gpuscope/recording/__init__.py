"""Recording. It runs beside or inside the job, so it uses only the standard library."""

from gpuscope.recording._in_process import record
from gpuscope.recording._ranges import range

__all__ = ["range", "record"]
