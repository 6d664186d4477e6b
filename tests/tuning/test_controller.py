"""The control loop, on a simulated GPU in simulated time."""

import math
import random

import pytest

from gpuscope.tuning import Curve
from gpuscope.tuning._goal import Goal
from gpuscope.tuning._locks import MEMORY, SM
from gpuscope.tuning._tuner import Controller, Settings

BY_MEMORY = Curve(2000, 3000, seconds=0.3, watts=600, compute=0.03, memory=1)
BY_COMPUTE = Curve(2000, 3000, seconds=0.4, watts=700, compute=1, core_power=0.6)


class Machine:
    """The GPU, its locks and the timer in one. `jobs` gives the curve at each time."""

    def __init__(self, jobs, seconds, swing=0.15, memory_pct=0, steps=False):
        self.jobs, self.seconds, self.swing = jobs, seconds, swing
        self.memory_pct, self.steps = memory_pct, steps
        self.locked, self.history = {SM: None, MEMORY: None}, []
        self.time = self.work = self.energy = 0.0
        self.ring, self.step, self.rng = [], None, random.Random(0)

    def clocks(self):
        return self.locked[SM] or 2000, self.locked[MEMORY] or 3000

    def wait(self, seconds):
        for _ in range(math.ceil(seconds / 0.02)):
            period, joules = self.jobs(self.time).predict(*self.clocks())
            self.time, before = self.time + 0.02, self.work
            self.work += 0.02 / period
            wave = self.swing * math.sin(math.tau * self.work) + self.rng.gauss(0, 0.02)
            self.ring.append((self.time, joules / period * (1 + wave)))
            self.energy += 0.02 * self.ring[-1][1]
            if self.steps and int(self.work) > int(before):
                self.step = (int(self.work), self.time - self.work % 1 * period)
        return self.time < self.seconds

    def new_samples(self):
        samples, self.ring = self.ring, []
        return samples

    def utilization(self):
        curve = self.jobs(self.time)
        rate = curve.seconds / curve.predict(*self.clocks())[0] * 3000 / self.clocks()[1]
        return 100, round(self.memory_pct * rate)

    def watts(self):
        return self.ring[-1][1]

    def joules(self):
        return self.energy

    def now(self):
        return self.time

    def memory_clocks(self):
        return [2400, 3000]

    def sm_clocks(self, _):
        return list(range(215, 2001, 15))

    def set(self, domain, mhz):
        self.locked[domain] = mhz
        self.history.append(mhz)

    def check(self):
        pass

    def close(self):
        self.last, self.locked = self.clocks(), {SM: None, MEMORY: None}

    def tune(self, goal=None):
        settings = Settings(True, goal or Goal(), "local", 5.0, None)
        loop = Controller([self], self, self, lambda: self.step, settings, lambda _: None)
        loop.run()
        return loop.report


def ratios(curve, clocks):
    return [a / b for a, b in zip(curve.predict(*clocks), curve.predict(2000), strict=True)]


@pytest.mark.parametrize(
    ("progress", "options"),
    [
        ("period", {}),
        ("steps", {"swing": 0, "steps": True}),
        ("memory traffic", {"swing": 0, "memory_pct": 80}),
    ],
)
def test_ends_near_the_best_clock_by_any_measure_of_progress(progress, options):
    machine = Machine(lambda _: BY_MEMORY, 90, **options)
    report = machine.tune()
    time, energy = ratios(BY_MEMORY, machine.last)
    curve = [ratios(BY_MEMORY, (sm, 3000)) for sm in machine.sm_clocks(0)]
    assert (report.progress, report.searches) == (progress, 1)
    assert time <= 1.06
    assert energy <= 1.02 * min(e for t, e in curve if t <= 1.05)


def test_lowers_the_memory_clock_of_a_job_that_does_not_need_it():
    machine = Machine(lambda _: BY_COMPUTE, 90)
    assert machine.tune().applied.memory_clock_mhz == machine.last[1] == 2400


def test_searches_again_when_the_job_changes():
    machine = Machine(lambda time: BY_COMPUTE if time < 80 else BY_MEMORY, 180)
    assert machine.tune().searches == 2
    assert ratios(BY_MEMORY, machine.last)[0] <= 1.06
    assert machine.last[0] < 1500


def test_leaves_the_clocks_alone_when_speed_cannot_be_measured():
    machine = Machine(lambda _: BY_MEMORY, 40, swing=0)
    report = machine.tune()
    assert (machine.history, report.applied) == ([], None)
    assert "tuning.step()" in report.notes[0]
    assert report.recommended
