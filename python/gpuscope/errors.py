"""Failures that a user can cause. Each message names the file and the cause."""


class GpuscopeError(Exception):
    """The base of every error that gpuscope raises on purpose."""


class ReadError(GpuscopeError):
    """An input is absent, foreign, or too damaged to use."""


class WriteError(GpuscopeError):
    """An output cannot be written."""


class MissingDataError(GpuscopeError):
    """The trace lacks what an analysis needs. The message says how to record it."""


class MemoryLimitError(GpuscopeError):
    """An analysis was stopped because the process went over the limit that was set for it."""


class UsageError(GpuscopeError, ValueError):
    """An argument or a setting makes no sense."""


class DamagedTraceWarning(UserWarning):
    """Part of a trace file was unreadable. The rest was read, and `diagnostics` has the count."""


class DistortedTimingsWarning(UserWarning):
    """The trace was recorded in a way that slows the job, so its times and energy mislead."""
