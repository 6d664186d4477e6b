"""Which readings belong to a device: GPUs of a log, MIG instances and Grace modules."""

from datetime import UTC, datetime

import numpy as np
import polars as pl
import pytest
from simulated_board import EPOCH_NS, nanoseconds, readings

import gpuscope

TIMES = np.arange(0, 9, 0.1)
WORKING = (TIMES >= 2) & (TIMES < 7)
IDLE, ALWAYS = np.zeros(len(TIMES), bool), np.ones(len(TIMES), bool)
RIPPLE = np.arange(len(TIMES)) % 3 / 10


def codes(trace):
    return set(trace.diagnostics.collect()["code"])


def job(devices=(0,), visible=1, name="NVIDIA H100", uuid=None, **tables):
    """Each device is busy from 2 s to 7 s."""
    starts = np.arange(2, 7, 0.02)
    times = {"start_ns": nanoseconds(starts), "end_ns": nanoseconds(starts + 0.0199)}
    kernels = [pl.DataFrame({**times, "name": "gemm", "device": device}) for device in devices]
    described = pl.DataFrame({"device": range(visible), "name": name, "sm_count": 132})
    described = described.with_columns(uuid=pl.lit(uuid, pl.String))
    return gpuscope.from_frames(kernels=pl.concat(kernels), devices=described, **tables)


@pytest.fixture
def totals(tmp_path):
    """Each device's mean power at work, beside a log in which GPU n draws 300 + 50 n W if busy."""

    def load(trace, gpus, utilization):
        lines = ["timestamp, index, power.draw [W]" + ", utilization.gpu [%]" * utilization]
        for row, time in enumerate(TIMES):
            stamp = datetime.fromtimestamp(EPOCH_NS / 1e9 + time, UTC)
            for index, busy in enumerate(gpus):
                watts = (300 + 50 * index if busy[row] else 26) + RIPPLE[row]
                line = f"{stamp:%Y/%m/%d %H:%M:%S.%f}, {index}, {watts:.2f} W"
                lines.append(line + f", {100 * busy[row]} %" * utilization)
        (tmp_path / "power.csv").write_text("\n".join(lines) + "\n")
        trace.save(tmp_path / "job.bin")
        both = gpuscope.load([tmp_path / "job.bin", tmp_path / "power.csv"])
        start_ns, end_ns = map(int, nanoseconds([3, 6]))
        found = both.select(start_ns=start_ns, end_ns=end_ns).energy_summary().filter(rank=0)
        return [watts and round(watts, -1) for watts in found["mean_power_w"]]

    return load


@pytest.mark.parametrize("utilization", [True, False])
@pytest.mark.parametrize(
    ("devices", "visible", "gpus", "watts"),
    [
        pytest.param([0], 1, [WORKING, IDLE], [300], id="not renumbered"),
        pytest.param([0], 1, [IDLE, WORKING], [350], id="renumbered"),
        pytest.param([0], 1, [IDLE, IDLE, ALWAYS, IDLE], [400], id="job outlasts trace"),
        pytest.param([0], 1, [ALWAYS, WORKING], [350], id="busy neighbour"),
        pytest.param([0], 1, [TIMES % 3 < 1, IDLE, WORKING], [400], id="fitful neighbour"),
        pytest.param([0, 1], 2, [IDLE, IDLE, WORKING, WORKING], [400, 450], id="two of four"),
        pytest.param([0, 1], 2, [ALWAYS, WORKING, IDLE, WORKING], [350, 450], id="two and other"),
        pytest.param([0], 2, [IDLE, WORKING], [350], id="reordered"),
        pytest.param([1], 2, [ALWAYS, ALWAYS], [350], id="saw every GPU"),
        pytest.param([0], 1, [ALWAYS, ALWAYS], [None], id="cannot tell"),
        pytest.param([0], 1, [IDLE], [None], id="logged the wrong GPU"),
    ],
)
def test_a_device_gets_the_gpu_that_ran_it(devices, visible, gpus, watts, utilization, totals):
    assert totals(job(devices, visible), gpus, utilization) == watts


def test_readings_of_an_idle_gpu_give_no_energy():
    """As in a trace that was converted with the wrong GPU of a log."""
    unused = readings("sm_utilization_pct", TIMES, IDLE)
    trace = job(sensors=pl.concat([readings("power_average_w", TIMES, 26 + RIPPLE), unused]))
    assert trace.energy_summary()["total_j"].to_list() == [None]
    assert "power-elsewhere" in codes(trace)


WATTS = np.where(WORKING, 400, 100) + RIPPLE


def counter(watts):
    return readings("energy_j", TIMES, np.cumsum(watts) * 0.1).with_columns(device=0)


@pytest.mark.parametrize("sensor", ["power_sample_w", "power_instant_w", "power_average_w", None])
def test_a_grace_modules_counter_is_not_the_gpus(sensor):
    power = [readings(sensor, TIMES, WATTS).with_columns(device=0)] if sensor else []
    trace = job(name="NVIDIA GH200 480GB", sensors=pl.concat([counter(WATTS + 150), *power]))
    total_j = trace.energy_summary()["total_j"][0]
    assert total_j == (pytest.approx(np.trapezoid(WATTS, TIMES), rel=0.01) if sensor else None)
    assert "module-counter" in codes(trace)
    assert "sensors-disagree" not in codes(trace)


@pytest.mark.parametrize(
    ("name", "uuid", "fact", "known"),
    [
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", "GPU-1", "other", False),
        ("NVIDIA H100", "MIG-1", "other", False),
        ("NVIDIA H100", "GPU-1", "mig", False),
        ("NVIDIA A100-SXM4-40GB MIG 7g.40gb", "GPU-1", "mig", True),
    ],
)
def test_a_mig_instance_is_not_charged_the_board(name, uuid, fact, known, cli, tmp_path):
    metadata = pl.DataFrame({"key": [fact], "value": "1", "device": 0})
    trace = job(name=name, uuid=uuid, sensors=counter(WATTS), metadata=metadata)
    assert (trace.energy_summary()["total_j"][0] is not None) == known
    assert (trace.kernel_energy()["energy_j"][0] is not None) == known
    assert ("mig-instance" in codes(trace)) != known
    trace.save(tmp_path / "job.bin")
    assert cli("report", tmp_path / "job.bin").returncode == 0
    done = cli("energy", tmp_path / "job.bin")
    assert ("MIG" in done.stderr) != known
