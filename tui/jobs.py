"""Work that runs beside the interface, so that no key waits for it."""

import asyncio
import threading
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import gpuscope

T = TypeVar("T")

_PARTING_S = 2.0
_PATIENT_POLLS = 10


class _Cancelled(Exception):
    """Raised inside an analysis to stop it."""


@dataclass
class _Job:
    work: Callable[[], Any]
    done: Callable[[Any], object]
    failed: Callable[[gpuscope.GpuscopeError], object]
    cancelled: bool = False
    progress: tuple[int, int] = (0, 0)
    since: float = field(default_factory=time.monotonic)
    thread: threading.Thread | None = None
    polls_unstarted: int = 0
    """How many times in a row the core has said that it has not begun."""

    def watch(self, done: int, total: int) -> None:
        if self.cancelled:
            raise _Cancelled
        self.progress = done, total
        self.polls_unstarted = 0 if total else self.polls_unstarted + 1


class Jobs:
    """Runs one job at a time under each key. A newer job cancels the one before it.

    `deliver` must run a function on the interface's thread. All methods belong to that thread.
    """

    def __init__(self, deliver: Callable[[Callable[[], None]], object]) -> None:
        self._deliver = deliver
        self._running: dict[Hashable, _Job] = {}
        self._waiting: dict[Hashable, _Job] = {}
        self._finished = asyncio.Event()
        self.faults: list[BaseException] = []
        """Errors that are ours, not the user's. Each costs only the panel that it was for."""

    @property
    def idle(self) -> bool:
        return not self._running

    async def until_idle(self) -> None:
        while not self.idle:
            self._finished.clear()
            await self._finished.wait()

    def start(
        self,
        key: Hashable,
        work: Callable[[], T],
        done: Callable[[T], object],
        failed: Callable[[gpuscope.GpuscopeError], object],
    ) -> None:
        job = _Job(work, done, failed)
        if key in self._running:
            self._running[key].cancelled = True
            self._waiting[key] = job
        else:
            self._launch(key, job)

    def cancel(self, key: Hashable) -> None:
        self._waiting.pop(key, None)
        if key in self._running:
            self._running[key].cancelled = True

    def keys(self, *, starved: bool = False) -> list[Hashable]:
        """The keys with work to do, or only those whose work is held up by other jobs."""
        least = _PATIENT_POLLS * starved
        wanted = (key for key, job in self._running.items() if job.polls_unstarted >= least)
        return [key for key in wanted if key in self._waiting or not self._running[key].cancelled]

    def cancel_all(self) -> None:
        for key in self._running:
            self.cancel(key)

    def close(self) -> None:
        """Cancel everything, and give the threads a moment to leave the extension."""
        self.cancel_all()
        deadline = time.monotonic() + _PARTING_S
        for job in self._running.values():
            if job.thread:
                job.thread.join(max(0, deadline - time.monotonic()))

    def progress(self, after_s: float) -> float | None:
        """The share done of the jobs that have run this long, or `None` if there are none."""
        now = time.monotonic()
        slow = [job.progress for job in self._running.values() if now - job.since >= after_s]
        if not slow:
            return None
        return min(1, sum(done for done, _ in slow) / max(1, sum(total for _, total in slow)))

    def _launch(self, key: Hashable, job: _Job) -> None:
        self._running[key] = job
        job.thread = threading.Thread(target=self._run, args=(key, job), daemon=True)
        job.thread.start()

    def _run(self, key: Hashable, job: _Job) -> None:
        result, error = None, None
        try:
            with gpuscope.watch_progress(job.watch):
                result = job.work()
        except BaseException as raised:
            error = raised
        self._deliver(lambda: self._finish(key, job, result, error))

    def _finish(self, key: Hashable, job: _Job, result: Any, error: BaseException | None) -> None:
        del self._running[key]
        self._finished.set()
        if key in self._waiting:
            self._launch(key, self._waiting.pop(key))
        if job.cancelled:
            return
        if error is None:
            job.done(result)
        elif isinstance(error, gpuscope.GpuscopeError):
            job.failed(error)
        else:
            self.faults.append(error)
            job.failed(gpuscope.GpuscopeError(f"A bug in gpuscope, shown on exit: {error!r}"))
