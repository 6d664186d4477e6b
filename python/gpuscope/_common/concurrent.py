"""Runs analyses side by side. Most walk through time on one thread, so it takes several at once
to fill the core's pool. They still use no more threads than it has."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import TypeVar

from gpuscope._common.progress import current_watcher, watch_progress

_T = TypeVar("_T")


class _Stopped(Exception):
    """Another of the jobs failed, or the user interrupted them."""


def side_by_side(*jobs: Callable[[], _T]) -> list[_T]:
    """The results of `jobs`, which start in the order given. Their progress is added up."""
    watcher, stop = current_watcher(), threading.Event()
    progress = [(0, 0)] * len(jobs)

    def run(index: int) -> _T:
        def watch(done: int, total: int) -> None:
            if stop.is_set():
                raise _Stopped
            progress[index] = (done, total)
            if watcher:
                watcher(sum(each[0] for each in progress), sum(each[1] for each in progress))

        with watch_progress(watch):
            return jobs[index]()

    with ThreadPoolExecutor(len(jobs)) as pool:
        try:
            futures = [pool.submit(run, index) for index in range(len(jobs))]
            for future in as_completed(futures):
                future.result()
        finally:
            stop.set()
    return [future.result() for future in futures]
