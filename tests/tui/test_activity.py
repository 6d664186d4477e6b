"""The chart of SM, tensor and DRAM activity."""

import polars as pl

import gpuscope
from gpuscope.reports.html import charts

LEVELS = {"power_sample_w": 300.0, "sm_active_pct": 90.0, "tensor_active_pct": 37.0}


def recording(*sensors):
    rows = [(at * 200_000_000, name, LEVELS[name]) for at in range(11) for name in sensors]
    return gpuscope.from_frames(
        kernels=pl.DataFrame({"start_ns": 0, "end_ns": 2 * 10**9, "name": "gemm"}),
        sensors=pl.DataFrame(rows, ["time_ns", "sensor", "value"], orient="row"),
    )


async def test_the_timeline_has_activity_only_if_it_was_recorded(explore):
    async with explore(recording(*LEVELS), (120, 30)) as user:
        await user.press("2")
        assert all(part in user.line_with("Active units") for part in ("37", "90"))
    async with explore(recording("power_sample_w"), (120, 30)) as user:
        await user.press("2")
        assert "Active units" not in user.screen


def test_the_page_has_activity():
    [gpu] = charts.data(recording(*LEVELS))["gpus"]
    [chart] = (chart for chart in gpu["charts"] if chart["title"] == "Active units")
    found = {curve["label"]: set(curve["values"]) for curve in chart["curves"]}
    assert found == {"tensor cores": {0.37}, "SMs": {0.9}}
