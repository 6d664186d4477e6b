"""Fits an analysis within `ulimit -v`, `-d`, `-u` and `-n`, or says which one is too low."""

import functools
import os
import re
import resource
import threading
from contextlib import suppress

from gpuscope import UsageError

_MEMORY = {resource.RLIMIT_AS: "-v", resource.RLIMIT_DATA: "-d"}
_THREADS = {resource.RLIMIT_NPROC: "-u"}
_FILES = {resource.RLIMIT_NOFILE: "-n"}
# Python and polars map this much, and each worker thread adds its stacks and the chunks in hand.
_BASE_BYTES, _WORKER_BYTES = 256 << 20, 96 << 20
# polars has three pools of the size of ours, and a few threads besides.
_BASE_THREADS, _WORKER_THREADS, _MOST_PROBED = 11, 4, 48
_FEWEST_FILES = 16
_M_ARENA_MAX = -8
_SYMPTOMS = {
    "Too many open files": _FILES,
    "MemoryError|annot allocate memory|out of memory|failed to map segment": _MEMORY,
    "start new thread|spawn.* thread|temporarily unavailable|LazyLock.*poisoned": _MEMORY
    | _THREADS,
}


def _finite(limits: dict[int, str]) -> dict[str, int]:
    values = {flag: resource.getrlimit(which)[0] for which, flag in limits.items()}
    return {flag: value for flag, value in values.items() if value != resource.RLIM_INFINITY}


def _too_low(limits: dict[int, str]) -> str | None:
    named = " or ".join(
        f"`ulimit {flag}` ({value >> 10 if flag in _MEMORY.values() else value})"
        for flag, value in _finite(limits).items()
    )
    return f"{named} is too low for this: raise it" if named else None


def explain(error: BaseException) -> str | None:
    """The limit that this error comes from, in words, if it comes from one."""
    text = f"{type(error).__name__}: {error}"
    return next((_too_low(of) for words, of in _SYMPTOMS.items() if re.search(words, text)), None)


def _startable_threads() -> int:
    """`ulimit -u` counts all of a user's processes, so only trying shows what is left."""
    release, started = threading.Event(), []
    usual = threading.stack_size(256 << 10)
    try:
        with suppress(RuntimeError):
            for _ in range(_MOST_PROBED):
                (thread := threading.Thread(target=release.wait)).start()
                started.append(thread)
    finally:
        threading.stack_size(usual)
        release.set()
    for thread in started:
        thread.join()
    return len(started)


@functools.cache
def fit() -> int | None:
    """Prepare for the limits, before polars loads. The result is the most workers they allow."""
    import ctypes

    from gpuscope import _core

    # jemalloc, in polars, retries for ever if it cannot start these threads.
    os.environ.setdefault("_RJEM_MALLOC_CONF", "background_thread:false")
    if any(count < _FEWEST_FILES for count in _finite(_FILES).values()):
        raise UsageError(_too_low(_FILES))
    workers = {}
    if message := _too_low(_MEMORY):
        limit_bytes = min(_finite(_MEMORY).values())
        workers[message] = (limit_bytes - _BASE_BYTES) // _WORKER_BYTES
        # glibc would reserve 64 MiB for each thread. Allow one such arena for each GiB.
        with suppress(AttributeError):
            ctypes.CDLL(None).mallopt(_M_ARENA_MAX, min(1 + (limit_bytes >> 30), 64))
        # Rust aborts when an allocation fails.
        _core.exit_on_abort(f"gpuscope: {message}\n")
    if (count := _startable_threads()) < _MOST_PROBED:
        message = _too_low(_THREADS) or "the system's limit on threads is too low for this"
        workers[message] = (count - _BASE_THREADS) // _WORKER_THREADS
    for message, count in workers.items():
        if count < 1:
            raise UsageError(message)
    return min(workers.values(), default=None)
