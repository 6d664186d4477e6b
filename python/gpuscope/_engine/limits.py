"""Control over the core's long work: its threads and its memory."""

import mmap
import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from gpuscope import _core
from gpuscope._common.progress import current_watcher
from gpuscope.errors import MemoryLimitError, UsageError

# A login node has many cores and many users, so take only a few unless asked.
_POLITE_THREADS = 8
_MOST_THREADS = 1024
_SPARE_FILES = 256
# What Python and polars hold, and the chunks that one thread has in hand.
_BASE_BYTES = 128 << 20
_THREAD_BYTES = 128 << 20


_threads: int | None = None
_memory_bytes: int | None = None


def set_limits(*, threads: int | None = None, memory_bytes: int | None = None) -> None:
    """Set how many threads analyses use, and how much memory this process may hold during one.

    By default they use the CPUs that affinity and cgroups allow, up to 8, and fewer if the
    memory limit or the cgroup's calls for it. An analysis that finds the process over
    `memory_bytes` all the same stops with `MemoryLimitError`.
    """
    global _threads, _memory_bytes
    if threads is not None and not 1 <= threads <= _MOST_THREADS:
        raise UsageError(f"the number of threads must be from 1 to {_MOST_THREADS}, not {threads}")
    if memory_bytes is not None and memory_bytes < _BASE_BYTES:
        raise UsageError(f"a memory limit must be {_BASE_BYTES >> 20} MiB or more")
    _threads, _memory_bytes = threads, memory_bytes
    _core.set_threads(thread_count())


def thread_count() -> int:
    if _threads:
        return _threads
    limits = [limit for limit in (_memory_bytes, *cgroup_memory_limits()) if limit]
    fitting = ((limit - _BASE_BYTES) // _THREAD_BYTES for limit in limits)
    return max(1, min(_POLITE_THREADS, _core.available_cpus(), *fitting))


def cgroup_memory_limits(root: Path = Path("/")) -> Iterator[int]:
    """The limits of this process's cgroup and of those above it, in either version of cgroups."""
    with suppress(OSError, ValueError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers and "memory" not in controllers.split(","):
                continue
            mount = root / "sys/fs/cgroup" / controllers
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            inner = Path(group.lstrip("/"))
            for folder in (inner, *inner.parents):
                with suppress(OSError, ValueError):
                    yield int((mount / folder / name).read_text())


def allow_open_files(count: int) -> None:
    """A trace keeps its files open, and a job may have more ranks than the usual limit of 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count + _SPARE_FILES:
        wanted = min(count + soft, hard) if hard > 0 else count + soft
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _held_bytes() -> int:
    """Resident memory that no file backs. It is 0 where the system does not say."""
    with suppress(OSError):
        _, resident, shared, *_ = map(int, Path("/proc/self/statm").read_text().split())
        return (resident - shared) * mmap.PAGESIZE
    return 0


def report(done: int, total: int) -> None:
    """The extension calls this during long work, and stops the work if it raises."""
    if _memory_bytes and _held_bytes() > _memory_bytes:
        raise MemoryLimitError(
            f"this needs more than the memory limit of {_memory_bytes >> 20:,} MiB. "
            "Raise the limit, use fewer threads, or choose fewer ranks or a shorter time"
        )
    if watcher := current_watcher():
        watcher(done, total)


set_limits()
