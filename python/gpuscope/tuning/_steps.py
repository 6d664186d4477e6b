"""Carries `step()` calls from a job to its tuner, which may be in another process."""

import os
import struct
import tempfile
import time
from contextlib import suppress

VARIABLE = "GPUSCOPE_TUNE_STEPS"
# The amount of work so far, and when the last of it was done.
_RECORD = struct.Struct("dd")

_done = 0.0


def step(amount: float = 1.0) -> None:
    """Say that the job has done this much more work. It does nothing when no tuner runs.

    This is optional. It gives the tuner an exact measure of progress, which matters most when
    the job is aperiodic. In a job of several processes, call it from one.
    """
    global _done
    if path := os.environ.get(VARIABLE):
        _done += amount
        with suppress(OSError), open(path, "r+b", buffering=0) as file:
            file.write(_RECORD.pack(_done, time.monotonic()))


class Steps:
    """The tuner's end. `path` goes into the job's environment."""

    def __init__(self) -> None:
        self._descriptor, self.path = tempfile.mkstemp(prefix="gpuscope-steps-")

    def latest(self) -> tuple[float, float] | None:
        record = os.pread(self._descriptor, _RECORD.size, 0)
        return _RECORD.unpack(record) if len(record) == _RECORD.size else None

    def close(self) -> None:
        os.close(self._descriptor)
        with suppress(OSError):
            os.unlink(self.path)
