"""What `check --fail-on` and `diff --fail-on` share: 0 is a pass, 1 a failure, and 2 no verdict."""

import sys
from collections.abc import Iterable, Mapping

import polars as pl

import gpuscope
from gpuscope._common.sanitize import say
from gpuscope.cli import BAD_INPUT

_FAILED = 1
# Beside every error, these diagnostics mean that part of the run is missing.
_LOSSES = (
    *("unfinished", "torn-tail", "truncated", "bad-gzip", "bad-zstd", "bad-json", "unknown-table"),
    *("cupti-dropped", "cupti-unread", "queue-full", "pool-events-dropped", "stepped-aside"),
    *("no-cupti", "subscriber-taken", "unread-work", "untimed-launches", "device-graphs"),
)


def lost_data(trace: gpuscope.Trace) -> str | None:
    """What the trace has lost, in words. The fault that a gate looks for may have been there."""
    lost = pl.col("code").is_in(_LOSSES) | (pl.col("severity") == "error")
    return next(iter(trace.known_diagnostics().filter(lost)["message"]), None)


def status(failures: Iterable[str | None], obstacles: Mapping[str, str | None]) -> int:
    """Print what failed, and why any gate could not judge. A failure that was seen stands."""
    failed = [words for words in failures if words]
    unjudged = [f"cannot check {gate}: {why}" for gate, why in obstacles.items() if why]
    sys.stdout.flush()
    for words in failed or unjudged:
        say(words)
    return _FAILED if failed else BAD_INPUT if unjudged else 0
