"""`search` and `Curve`, on known curves and on measured sweeps."""

from statistics import fmean

import pytest
from sweeps import clock_sweeps, drive, flat_and_bumpy, sweep_errors

from gpuscope import UsageError
from gpuscope.tuning import Curve, search

CLOCKS = range(210, 2000, 15)
CURVE = Curve(1995, compute=0.25, core_power=0.65, knee=0.6)


def check(sweeps):
    found = [drive(sweep, "local", seed) for seed, sweep in enumerate(sweeps)]
    assert max(outcome.probes for outcome in found) <= 8
    assert not any(outcome.measured_over for outcome in found)
    assert fmean(outcome.excess for outcome in found) <= 0.02


def test_copes_with_many_clocks_on_a_flat_bumpy_curve():
    check([flat_and_bumpy(seed) for seed in range(40)])


def test_comes_near_the_best_energy_on_measured_sweeps(shared):
    for sweeps in clock_sweeps(shared / "data/public/power/sweeps").values():
        check(sweeps * max(1, 40 // len(sweeps)))


def test_three_points_predict_a_measured_sweep(shared):
    for sweeps in clock_sweeps(shared / "data/public/power/sweeps").values():
        errors = [sweep_errors(sweep, 3) for sweep in sweeps[::4]]
        assert all(fmean(column) < 0.03 for column in zip(*errors, strict=True))


@pytest.mark.parametrize("strategy", ["local", "odpp"])
@pytest.mark.parametrize(("objective", "exponent"), [("energy", 0), ("edp", 1), ("ed2p", 2)])
def test_each_objective_is_minimised(objective, exponent, strategy):
    def cost(clock):
        seconds, joules = CURVE.predict(clock)
        return joules * seconds**exponent

    options = {"objective": objective, "strategy": strategy, "max_slowdown": None}
    assert cost(search(CLOCKS, CURVE.predict, **options)) <= 1.02 * min(map(cost, CLOCKS))


@pytest.mark.parametrize("strategy", ["local", "odpp", "bisection"])
def test_time_is_the_fastest_clock_that_saves_enough(strategy):
    chosen = search(CLOCKS, CURVE.predict, objective="time", min_saving=0.15, strategy=strategy)
    assert 0.82 <= CURVE.predict(chosen)[1] <= 0.852
    assert (
        search(CLOCKS, CURVE.predict, objective="time", min_saving=0.9, strategy=strategy) == 1995
    )


@pytest.mark.parametrize("strategy", ["local", "odpp", "bisection"])
def test_the_baseline_stands_when_nothing_else_will_do(strategy):
    assert search([900], lambda _: (1, 1), strategy=strategy) == 900
    assert search([500, 1000, 500], lambda mhz: (1 / mhz, mhz), strategy=strategy) == 1000


@pytest.mark.parametrize(
    ("clocks", "result", "options"),
    [
        ([], (1, 1), {}),
        ([0, 900], (1, 1), {}),
        ([900], (0, 1), {}),
        ([900], (1, float("nan")), {}),
        ([900], (1, 1), {"objective": "speed"}),
        ([900], (1, 1), {"strategy": "guess"}),
        ([900], (1, 1), {"max_slowdown": -0.1}),
    ],
)
def test_nonsense_is_refused(clocks, result, options):
    with pytest.raises(UsageError):
        search(clocks, lambda _: result, **options)
