"""Runs the control loop beside a job."""

import atexit
import math
import os
import sys
import threading
import time
from collections.abc import Iterable, Sequence
from typing import Any

from gpuscope._common.nvml import Nvml, NvmlError
from gpuscope.errors import UsageError
from gpuscope.tuning._curve import Curve, Run
from gpuscope.tuning._goal import Goal
from gpuscope.tuning._locks import Locks
from gpuscope.tuning._nvml import Gpu
from gpuscope.tuning._search import check_strategy
from gpuscope.tuning._steps import VARIABLE, Steps, step
from gpuscope.tuning._tuner import Controller, Report, Settings

__all__ = ["Tuner", "begin", "end", "step"]

_running: "Tuner | None" = None


class _RealTime:
    def __init__(self) -> None:
        self.stop = threading.Event()

    def now(self) -> float:
        return time.monotonic()

    def wait(self, seconds: float) -> bool:
        return not self.stop.wait(seconds)


def _say(message: str) -> None:
    print(f"gpuscope: {message}", file=sys.stderr, flush=True)


class Tuner:
    """Tunes the work inside a `with` block, from a thread. Afterwards `report` has the outcome.

    It only reads, unless `apply` is true. `objective`, `max_slowdown`, `min_saving` and
    `strategy` are as for `search`. `devices` are numbers or UUIDs as `nvidia-smi -L` gives them.
    Each measurement takes `window_s`. With `runs`, predictions come from a curve fitted to those.
    """

    def __init__(
        self,
        *,
        apply: bool = False,
        objective: str = "energy",
        max_slowdown: float | None = 0.05,
        min_saving: float = 0.1,
        strategy: str = "local",
        devices: Sequence[int | str] | None = None,
        window_s: float = 5.0,
        runs: Iterable[Run] | None = None,
    ) -> None:
        check_strategy(strategy)
        if not 0 < window_s < math.inf:
            raise UsageError(f"the window must be above 0 seconds, not {window_s}")
        goal = Goal(objective, max_slowdown, min_saving)
        curve = None if runs is None else Curve.fit(runs)
        self._settings = Settings(apply, goal, strategy, window_s, curve)
        self._devices = devices
        self._active: tuple[threading.Thread, _RealTime, Steps, int] | None = None
        self.report = Report()

    def __enter__(self) -> "Tuner":
        global _running
        if _running:
            raise UsageError("a tuner is running already")
        try:
            nvml = Nvml()
            gpus = [Gpu(nvml, device) for device in nvml.choose(self._devices)]
        except NvmlError as error:
            self.report = Report(notes=[f"nothing is tuned: {error}"])
            _say(self.report.notes[0])
        else:
            timer, steps = _RealTime(), Steps()
            loop = Controller(gpus, Locks(gpus), timer, steps.latest, self._settings, _say)
            self.report, os.environ[VARIABLE] = loop.report, steps.path
            thread = threading.Thread(target=loop.run, name="gpuscope-tuner", daemon=True)
            self._active = (thread, timer, steps, os.getpid())
            thread.start()
        _running = self
        atexit.register(self.__exit__)
        return self

    def __exit__(self, *_: object) -> None:
        global _running
        active, self._active, _running = self._active, None, None
        atexit.unregister(self.__exit__)
        # A forked child has the object, but the thread and the clocks are its parent's.
        if active and active[3] == os.getpid():
            thread, timer, steps, _pid = active
            timer.stop.set()
            thread.join()
            os.environ.pop(VARIABLE, None)
            steps.close()


def begin(**options: Any) -> None:
    """Start tuning, with the options of `Tuner`."""
    Tuner(**options).__enter__()


def end() -> Report:
    """Stop the tuning that `begin` started, and restore the clocks."""
    if (tuner := _running) is None:
        raise UsageError("end() was called with no tuner running")
    tuner.__exit__()
    return tuner.report
