"""Energy in steady loops, where the estimate rests on each kernel's FLOPs and bytes."""

from pathlib import Path

import numpy as np
import polars as pl
import pytest
from simulated_board import IDLE_W, Job, against_truth, readings

import gpuscope
from gpuscope.reports import energy, series, steps

ROOT = Path(__file__).parents[2]
H100 = pl.DataFrame({"device": 0, "name": "NVIDIA H100", "sm_count": 132, "power_limit_w": 700.0})
BYTES_PER_S, TENSOR_FLOPS_PER_S = 3350e9, 989e12


class Model(Job):
    """Matmuls and elementwise operators, on a chip whose line is not the one that is assumed.

    Powers lie off that line by 5.3% on average, as those of real operators did, with heavy tails.
    """

    def __init__(self, seed, names=20, scatter=0.053, tensor_w=None):
        super().__init__(seed, names)
        self.dense = np.arange(names) % 3 == 0
        self.tensor = self.dense * self.rng.uniform(0.1, 0.75, names)
        self.sides = np.cbrt(self.tensor * TENSOR_FLOPS_PER_S * self.seconds / 2).round()
        streamed = self.rng.uniform(0.3, 0.9, names) * BYTES_PER_S * self.seconds
        self.bytes = np.where(self.dense, 6 * self.sides**2, streamed)
        self.memory = self.bytes / self.seconds / BYTES_PER_S
        base, per_memory, per_tensor = [300, 130, 560] * self.rng.lognormal(0, 0.2, 3)
        line = IDLE_W + base + per_memory * self.memory + (tensor_w or per_tensor) * self.tensor
        self.watts = np.clip(line * (1 + scatter * self.rng.standard_t(4, names)) - IDLE_W, 0, 980)

    def tables(self, work):
        kernels = work.frame(device=0, grid_x=4096, block_x=256)
        kernels = kernels.with_columns(correlation=pl.int_range(1, pl.len() + 1))
        sensors = pl.concat([self.samples(work), self.counter(work)]).with_columns(device=0)
        return {"kernels": kernels, "sensors": sensors, "devices": H100}

    def with_shapes(self, work):
        tables = self.tables(work)
        square = "[[{0:.0f},{0:.0f}],[{0:.0f},{0:.0f}]]".format
        shapes = np.where(
            self.dense, [*map(square, self.sides)], [f"[[{n / 4:.0f}]]" for n in self.bytes]
        )

        def around(margin_ns, **columns):
            start = pl.col("start_ns") - 10_000
            times = {"start_ns": start - margin_ns, "end_ns": start + margin_ns}
            return tables["kernels"].select(thread=1, **times, **columns)

        calls = around(500, name=pl.lit("cudaLaunchKernel"), correlation="correlation")
        operators = around(
            1000,
            name=pl.Series(np.where(self.dense, "aten::mm", "aten::relu")[work.name]),
            shapes=pl.Series(shapes[work.name]),
            dtypes=pl.lit("bfloat16,bfloat16"),
            kind=pl.lit("operator"),
        )
        return gpuscope.from_frames(**tables, api_calls=calls, ranges=operators)

    def with_counters(self, work):
        metrics = {
            "dram__throughput.avg.pct_of_peak_sustained_elapsed": self.memory,
            "sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_elapsed": self.tensor,
        }
        rows = [
            (at, f"k{at}", metric, 100 * share)
            for metric, shares in metrics.items()
            for at, share in enumerate(shares)
        ]
        counters = pl.DataFrame(rows, ["launch", "name", "metric", "value"], orient="row")
        return gpuscope.from_frames(**self.tables(work), counters=counters)


def wrong(found):
    """The part of the energy that went to the wrong kernel."""
    return (found["error"] * found["true_j"]).sum() / found["true_j"].sum()


def steady(seed, describe):
    model = Model(seed)
    work = model.fixed(2)
    return against_truth(describe(model, work), work.truth())


def test_shapes_divide_a_steady_loop():
    found = pl.concat(steady(seed, Model.with_shapes) for seed in range(5))
    by_time = found["total_ns"] * (found["true_j"].sum() / found["total_ns"].sum())
    assert wrong(found) < 0.08
    assert wrong(found) < 0.5 * (by_time - found["true_j"]).abs().sum() / found["true_j"].sum()
    assert found["covers"].mean() >= 0.9
    assert found["margin"].median() <= 0.2
    assert set(found["basis"]) == {"work"}
    assert not found["resolved"].any()


def test_counters_serve_as_shapes_do_and_without_either_the_basis_is_time():
    shapes, counters = steady(0, Model.with_shapes), steady(0, Model.with_counters)
    neither = steady(0, lambda model, work: gpuscope.from_frames(**model.tables(work)))
    assert wrong(counters) == pytest.approx(wrong(shapes), abs=0.005)
    assert (set(counters["basis"]), set(neither["basis"])) == ({"work"}, {"time"})
    assert neither["margin"].min() > 2 * counters["margin"].median()


def test_the_phases_of_a_step_correct_the_line():
    """This chip's tensor cores draw a quarter of what is assumed. No one kernel can be seen."""
    model = Model(1, names=30, tensor_w=150)
    dense, rest = np.flatnonzero(model.dense), np.flatnonzero(~model.dense)
    step = np.concatenate([np.tile(dense, 40), np.tile(rest, 20)])
    found = {
        name: against_truth(model.with_shapes(work), work.truth())
        for name, work in {"phases": model.run(np.tile(step, 25)), "mixed": model.fixed(2)}.items()
    }
    assert wrong(found["phases"]) < min(0.07, 0.6 * wrong(found["mixed"]))
    assert not found["phases"]["resolved"].any()


def test_intervals_widen_where_the_readings_contradict_the_line():
    """Twelve kernels run in a varied mix, and the other eight only in a loop."""
    margins = []
    for scatter in (0.03, 0.25):
        model = Model(2, scatter=scatter)
        order = model.varied(5).name
        work = model.run(np.concatenate([order[order < 12], np.tile(np.arange(12, 20), 500)]))
        found = against_truth(model.with_shapes(work), work.truth())
        margins.append(found.filter(basis="work")["margin"].median())
    assert margins[1] > 1.5 * margins[0]


def test_the_example_tells_a_matmul_from_a_cast_and_adds_up():
    trace = gpuscope.load(ROOT / "examples/gpt2-train.bin")
    kernels, categories = trace.kernel_energy(), trace.category_energy()

    def watts(part, end):
        row = kernels.filter(pl.col("name").str.contains(part)).row(0, named=True)
        return row[f"energy_{end}_j"] / row["total_ns"] * 1e9

    assert watts("nvjet", "low") > watts("direct_copy", "high")
    assert kernels.filter(basis="time")["energy_j"].sum() < 0.05 * kernels["energy_j"].sum()
    work_j = sum(trace.energy_summary()["kernel_j", "copy_j"].row(0))
    assert categories["energy_j"].sum() == pytest.approx(work_j, rel=0.002)
    assert trace.operator_summary()["energy_j"].sum() == pytest.approx(work_j, rel=0.002)
    # The errors of a module's kernels partly cancel.
    whole = trace.module_summary().row(0, named=True)
    assert whole["basis"] == "readings"
    assert whole["energy_high_j"] < 1.1 * whole["energy_j"]


def test_a_stalled_kernel_is_expected_to_draw_little():
    model = Model(3, names=8)
    model.bytes[1], model.watts[1] = 4096, 30
    work = model.fixed(2)
    found = against_truth(model.with_shapes(work), work.truth())
    stalled = found.filter(name="k1").row(0, named=True)
    assert stalled["covers"]
    assert stalled["mean_power_w"] < 0.5 * found["mean_power_w"].median()


def test_a_server_has_joules_for_a_token_in_each_phase():
    model = Model(4, names=2)
    model.seconds[:], model.watts[:] = 1e-3, (580, 180)
    lengths = np.tile([400] + [20] * 30, 4)
    work = model.run(np.concatenate([np.full(length, length == 20, int) for length in lengths]))
    tables, ends = model.tables(work), np.cumsum(lengths)
    labels = np.where(lengths == 20, "step[DECODE bs=8]", "step[EXTEND bs=1 toks=4000]")
    starts_ns, ends_ns = tables["kernels"]["start_ns", "end_ns"]
    marks = {"start_ns": starts_ns[ends - lengths], "end_ns": ends_ns[ends - 1], "name": labels}
    trace = gpuscope.from_frames(**tables, ranges=pl.DataFrame(marks))
    due = {"prefill": 0.4 * 700 / 4000, "decode": 0.02 * 300 / 8}
    for frame in (trace.step_summary(), energy.categories(trace).frame):
        assert dict(frame["phase", "token_energy_j"].rows()) == pytest.approx(due, rel=0.05)
    assert "blurs" in energy.categories(trace).notes[-1]
    assert "mJ a token" in steps.summary(trace).summary[0]


def test_a_reading_of_activity_stands_for_the_time_before_it():
    times = [0, 0.2, 0.4, 0.6]
    sensors = [
        readings("tensor_active_pct", times, [0, 50, 10, 80]),
        readings("energy_j", [1], [5]),
    ]
    found = series.activity(gpuscope.from_frames(sensors=pl.concat(sensors)), 10)
    assert found["mean_tensor_share"].to_list() == [0, 0.5, 0.1, 0.1, 0.8, 0.8]
    assert series.ACTIVITY.distinct(found) == {"mean_tensor_share": "tensor cores"}
