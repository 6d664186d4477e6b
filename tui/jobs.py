"""Analyses as Textual workers, so that no key waits for one."""

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

from textual.dom import DOMNode
from textual.worker import Worker, WorkerCancelled

from gpuscope import GpuscopeError, watch_progress

T = TypeVar("T")

faults: list[BaseException] = []
"""Errors that are ours, not the user's. Each costs only the panel that it was for."""


def start(
    node: DOMNode,
    work: Callable[[], T],
    done: Callable[[T], object],
    failed: Callable[[GpuscopeError], object],
    group: str = "job",
) -> None:
    """Run `work` on a thread, in place of the node's earlier job, and then `done` or `failed`."""

    def watch(done_bytes: int, total_bytes: int) -> None:
        if worker.is_cancelled:
            raise WorkerCancelled
        worker.update(done_bytes - worker.completed_steps, total_bytes)

    async def run() -> None:
        try:
            with watch_progress(watch):
                result = await asyncio.to_thread(work)
        except GpuscopeError as error:
            failed(error)
        except Exception as error:
            faults.append(error)
            failed(GpuscopeError(f"A bug in gpuscope, shown on exit: {error!r}"))
        else:
            done(result)

    worker: Worker[None] = node.run_worker(run, "job", group, exclusive=True)


def running(under: DOMNode) -> set[Worker[Any]]:
    """The jobs of a node and of all that it holds."""
    jobs = (each for each in under.workers if each.name == "job" and not each.is_cancelled)
    return {job for job in jobs if under in job.node.ancestors_with_self}
