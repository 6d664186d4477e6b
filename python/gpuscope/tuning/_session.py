"""Runs the control loop beside a job."""

import atexit
import math
import os
import threading
from collections.abc import Iterable, Sequence
from typing import Any

from gpuscope._common.nvml import Nvml, NvmlError
from gpuscope._common.sanitize import say
from gpuscope._engine.arguments import check_name
from gpuscope.errors import UsageError
from gpuscope.tuning._curve import Curve, Run
from gpuscope.tuning._goal import Goal
from gpuscope.tuning._locks import Gpu, Locks
from gpuscope.tuning._search import STRATEGIES
from gpuscope.tuning._steps import VARIABLE, Steps
from gpuscope.tuning._tuner import Controller, Report, Settings
from gpuscope.tuning._watch import Timer

_running: "Tuner | None" = None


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
        check_name("strategy", strategy, STRATEGIES)
        if not 0 < window_s < math.inf:
            raise UsageError(f"the window must be above 0 seconds, not {window_s}")
        goal = Goal(objective, max_slowdown, min_saving)
        curve = None if runs is None else Curve.fit(runs)
        self._settings = Settings(apply, goal, strategy, window_s, curve)
        self._devices = devices
        self._active: tuple[threading.Thread, Timer, Steps, int] | None = None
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
            say(self.report.notes[0])
        else:
            timer, steps = Timer(), Steps()
            loop = Controller(gpus, Locks(gpus), timer, steps.latest, self._settings, say)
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
