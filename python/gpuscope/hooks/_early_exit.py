"""Ends a job after its first steps, for `gpuscope fit --sizes` alone."""

from __future__ import annotations

import os
import sys
import threading
import time
from collections import Counter

from . import MOST_ALLOCATIONS, _release

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def _exit() -> None:
    """No handler of the job's runs, since one might save a checkpoint over a real one."""
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(0)


def after_steps(optimizer_module: Any, steps: int) -> None:
    counts: Counter[int] = Counter()

    def stepped(optimizer: object, *_: object) -> None:
        counts[id(optimizer)] += 1
        cuda = sys.modules["torch.cuda"]
        if min(counts.values()) >= steps and cuda.is_initialized():
            # Other ranks may still need this one's collectives.
            cuda.synchronize()
            _exit()

    optimizer_module.register_optimizer_step_post_hook(stepped)


def after_allocations(cuda: Any) -> None:
    """For a job that has no optimizer."""

    def watch() -> None:
        c = sys.modules["torch._C"]
        count = 0
        while count < MOST_ALLOCATIONS:
            time.sleep(0.5)
            stats = map(c._cuda_memoryStats, range(c._cuda_getDeviceCount()))
            count = max(each["allocation"]["all"]["allocated"] for each in stats)
        _exit()

    thread = threading.Thread(target=watch, daemon=True)
    _release.when_cuda_starts(cuda, "Counting allocations", thread.start)
