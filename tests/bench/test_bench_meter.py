"""Power and memory from each kind of sensor, on a made-up clock."""

from types import SimpleNamespace

import pytest

from gpuscope.bench import _meter


def watts_at(seconds):
    return 400 if 2 < seconds <= 5 else 100


def joules_at(seconds):
    return 100 * seconds + 300 * min(max(seconds - 2, 0), 3)


@pytest.mark.parametrize("sensor", ["samples", "counter", "average", "none"])
def test_only_the_timed_span_counts(monkeypatch, sensor):
    """The GPU draws 400 W from 2 s to 5 s, and 100 W otherwise."""
    now = 0.0
    monkeypatch.setattr(_meter, "time", SimpleNamespace(time=lambda: now))
    gpu = SimpleNamespace(
        new_samples=lambda: [(now, watts_at(now))] * (sensor == "samples"),
        joules=lambda: joules_at(int(now * 10 + 1e-6) / 10) if sensor == "counter" else None,
        watts=lambda: None if sensor == "none" else joules_at(now) - joules_at(now - 1),
        memory_bytes=lambda: (900 if now == 3 else 200, 1000),
    )
    meter = _meter.Meter(gpu)
    for tick in range(140):
        now = tick / 20
        meter._poll()
    assert meter.watts(2.01, 5) == (None if sensor == "none" else pytest.approx(400))
    assert meter.watts(3.01, 3.09) is None
    assert meter.added_bytes() == 700
