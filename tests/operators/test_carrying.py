"""Work goes to its operator and module, whether it was seen, carried over or captured."""

import random

import polars as pl
import pytest
from described_job import GELU, GEMM, US, WIDTH, Job, forward_flops, step_flops
from polars.testing import assert_frame_equal


def tables(trace):
    operators, modules = trace.operator_summary(), trace.module_summary(fold=False)
    return operators.drop("seen_share"), modules.drop("seen_share")


def assert_same(found, expected):
    for one, other in zip(tables(found), tables(expected), strict=True):
        assert_frame_equal(one, other, check_row_order=False)


def by_module(trace, **options):
    return trace.module_summary(**options).rows_by_key("module", named=True, unique=True)


def test_a_step_has_its_flops_and_mfu():
    trace = Job().steps(5).trace()
    step = trace.step_summary().row(0, named=True)
    assert step["flops"] == step_flops()
    assert step["mfu"] == step["hfu"]
    assert step["mfu"] == pytest.approx(step_flops() / 989e12 / (step["mean_ns"] / 1e9))
    assert step["modelled_share"] == pytest.approx(1 - 9 * US / step["gpu_ns"])


def test_an_unknown_gpu_has_flops_but_no_mfu():
    trace = Job().steps(3).trace({"device": 0, "name": "NVIDIA H100 80GB HBM3 MIG 1g.10gb"})
    assert trace.step_summary().select("flops", "mfu").row(0) == (step_flops(), None)
    assert trace.operator_summary()["peak_share"].is_null().all()


def test_the_backward_pass_goes_to_the_module_that_ran_the_forward():
    modules = by_module(Job().steps(2).trace())
    assert list(modules) == [
        *["Net", "Net.layers", "Net.layers.*", "Net.layers.*.norm", "Net.layers.*.linear"],
        "Net.head",
    ]
    linear = modules["Net.layers.*.linear"]
    assert (linear["count"], linear["forward_ns"]) == (12, 12 * 30 * US)
    assert linear["backward_ns"] == 12 * 63 * US
    assert modules["Net.layers.*"]["self_ns"] == 12 * 4 * US
    assert (modules["Net"]["count"], modules["Net"]["flops"]) == (2, 2 * step_flops())
    assert modules["Net.layers.*.norm"]["flops"] is None


def test_recomputation_counts_towards_hfu_only():
    job = Job()
    trace = job.steps(3, work=lambda _: job.train(checkpointed=True)).trace()
    flops, mfu, hfu = trace.step_summary().select("flops", "mfu", "hfu").row(0)
    assert flops == step_flops()
    assert hfu / mfu == pytest.approx(1 + 6 * 2 * 512 * WIDTH * WIDTH / flops)
    modules = by_module(trace, fold=False)
    assert {modules[f"Net.layers.{n}.linear"]["backward_ns"] for n in range(6)} == {3 * 93 * US}


def test_recomputation_is_found_without_modules():
    job = Job()
    job.steps(3, work=lambda _: job.train(checkpointed=True))
    job.tables["ranges"] = [row for row in job.tables["ranges"] if row["kind"] != "module"]
    assert job.trace().step_summary()["flops"].item() == step_flops()


def test_the_forward_pass_in_an_optimizers_closure_is_the_models():
    def work(_):
        with job.range("Optimizer.step#LBFGS.step"):
            job.layer(0, 512)
            job.matmul(8)

    job = Job()
    trace = job.steps(3, work=work).trace()
    assert trace.step_summary()["flops"].item() == 2 * 512 * WIDTH * WIDTH
    categories = trace.operator_summary().filter(name="aten::mm")["category"]
    assert sorted(categories) == ["matmul", "optimizer"]


@pytest.mark.parametrize("seen", [{0}, {3}, {2, 3, 9}])
def test_carrying_gives_what_describing_every_step_gives(seen):
    carried, described = Job().steps(10, seen).trace(), Job().steps(10).trace()
    assert_same(carried, described)
    assert_frame_equal(carried.step_summary(), described.step_summary())
    shares = carried.operator_summary()["seen_share"].drop_nulls()
    assert shares.to_list() == pytest.approx([len(seen) / 10] * len(shares))


def test_carrying_needs_no_steps_and_serves_a_selection():
    def made(seen):
        job = Job().steps(10, seen)
        job.tables["ranges"] = [row for row in job.tables["ranges"] if row["kind"] != "annotation"]
        return job.trace().select(start_ns=job.now * 55 // 100)

    assert_same(made({1}), made(None))
    assert made({1}).operator_summary()["seen_share"].max() == 0


@pytest.mark.parametrize("seed", range(3))
def test_other_work_between_launches_gets_no_operator_and_moves_none(seed):
    def made(seen):
        job, rng = Job(), random.Random(seed)
        launch = job.launch

        def work(step):
            job.launch = launch
            job.train()
            # It has the name of a kernel of the model's.
            for _ in range(rng.randrange(3) * (step > 1)):
                job.launch("log_metrics", US)
                job.launch(GELU, US, 1)

        job.steps(12, seen, work)
        for _ in range(20):
            row = rng.choice(job.tables["kernels"][100:])
            job.tables["kernels"].append(row | {"name": "prefetch", "correlation": None})
        return job.trace()

    assert_same(made({1}), made(None))


def test_changed_shapes_inherit_the_layer_but_no_flops():
    def made(seen):
        job = Job()
        return job.steps(9, seen, lambda step: job.train(512 + 8 * (step % 3))).trace()

    carried, described = made({0, 1}), made(None)
    times = ["module", "count", "forward_ns", "backward_ns"]
    assert_frame_equal(*(t.module_summary(fold=False)[times] for t in (carried, described)))
    matmuls = carried.operator_summary().filter(name="aten::mm")
    shaped = matmuls.drop_nulls("shapes").select("shapes", "count", "flops")
    assert set(shaped.rows()) == {
        row
        for row in described.operator_summary().select(shaped.columns).rows()
        if row[0] and row[0].startswith(("[[512,1024],[1024", "[[520,1024],[1024"))
    }
    assert matmuls.filter(pl.col("shapes").is_null()).select("count", "flops").rows() == [
        (57, None)
    ]
    step = carried.step_summary().row(0, named=True)
    assert step["flops"] == step_flops(516)
    assert step["modelled_share"] < 2 / 3
    assert by_module(carried)["Net"]["flops"] is None


def test_matmuls_that_keep_their_grid_but_not_their_time_lose_their_shapes():
    def work(step):
        for _ in range(5):
            with job.range("aten::mm", shapes=[[64 << step, 64], [64, 64]]):
                job.launch(GEMM, 50 * US << step)

    job = Job()
    found = job.steps(3, {0}, work).trace().operator_summary()
    assert found.select("shapes", "count").rows() == [(None, 10), ("[[64,64],[64,64]]", 5)]


def test_a_graphs_nodes_belong_to_the_operators_that_captured_them():
    job = Job()
    job.captured, job.described = [], "sampled"
    job.train()
    replayed = job.steps(4, set(), lambda _: job.call("cudaGraphLaunch", job.captured)).trace()
    assert_same(replayed, Job().steps(4).trace())
    assert replayed.step_summary()["flops"].item() == step_flops()
    assert replayed.kernel_summary().filter(name=GEMM)["operator"].item() == "aten::mm"


def test_totals_by_range_leave_out_what_only_some_steps_have():
    trace = Job().steps(6, {2}).trace()
    assert trace.range_summary().select("name", "count").rows() == [
        ("step", 6),
        ("Optimizer.step#SGD.step", 6),
    ]


def test_a_kernel_takes_its_operators_category():
    trace = Job().steps(3, {0}).trace()
    found = trace.kernel_summary().filter(pl.col("name").str.contains("Add|Gelu"))
    assert found.select("category", "operator").rows() == [
        ("elementwise", "aten::gelu"),
        ("optimizer", "aten::add_"),
    ]
    assert trace.step_breakdown().filter(name="optimizer")["time_ns"].item() == 2 * US


def test_a_job_with_no_operators_has_categories_and_nulls():
    trace = Job().steps(3, set()).trace()
    found = trace.operator_summary()
    assert found.select("name", "category", "count").row(0) == (None, "matmul", 57)
    assert found["gpu_ns"].sum() == trace.kernel_summary()["total_ns"].sum()
    assert found["flops"].is_null().all()
    assert trace.module_summary().is_empty()
    assert (
        trace.step_summary().select("flops", "mfu", "hfu", "modelled_share").row(0) == (None,) * 4
    )


@pytest.mark.parametrize(
    "shapes", [None, "[]", "[[3],[4,5,6]]", "[[2,3],[4,5]]", "[[-1,4],[4,4]]", "[[" * 999, "no"]
)
def test_missing_or_odd_shapes_give_nulls_and_one_diagnostic(shapes):
    job = Job().steps(3)
    for row in job.tables["ranges"]:
        row["shapes"] = shapes if row["name"] == "aten::mm" else row.get("shapes")
    trace = job.trace()
    assert trace.operator_summary().filter(name="aten::mm")["flops"].to_list() == [None]
    assert trace.step_summary().select("flops", "mfu").row(0) == (None, None)
    assert trace.diagnostics.filter(code="operator-shapes").collect().height == 1


def test_the_steady_state_leaves_out_start_up():
    job = Job()
    job.matmul(8)
    trace = job.steps(3).trace()
    assert trace.operator_summary().filter(name="aten::mm")["count"].sum() == 58
    steady = trace.operator_summary(steady=True).filter(name="aten::mm")
    assert (steady["count"].sum(), steady["phase"].unique().item()) == (57, "train")
    assert by_module(trace, steady=True)["Net.head"]["flops"] == 3 * forward_flops(layers=0)


@pytest.mark.parametrize(
    ("queries", "expected"),
    [
        ([50, 1, 1], [("prefill", 400), ("decode", 8), ("decode", 8)]),
        ([50] * 3, [(None, None)] * 3),
    ],
)
def test_the_shapes_of_attention_tell_prefill_from_decode(queries, expected):
    def work(step):
        shapes = [[8, 4, queries[step], 64], *[[8, 4, 50 + step, 64]] * 2]
        with job.range("aten::scaled_dot_product_attention", shapes=shapes):
            job.launch("flash_fwd_kernel")

    job = Job()
    assert job.steps(3, work=work).trace().iterations()["phase", "tokens"].rows() == expected


def test_shapes_that_change_on_the_same_grids_are_not_carried():
    def work(step):
        for layer in range(12):
            job.layer(layer, 8)
            shapes = [[8, 4, 1, 64], *[[8, 4, 500 + step, 64]] * 2]
            with job.range("aten::scaled_dot_product_attention", shapes=shapes):
                job.launch("flash_fwd_kernel")

    job = Job()
    found = job.steps(9, {0, 1}, work).trace().operator_summary()
    attention = found.filter(category="attention")
    assert attention.select(pl.col("shapes").is_null(), "count").rows() == [
        (True, 84),
        *[(False, 12)] * 2,
    ]
    assert found.filter(name="aten::mm")["flops"].item() == 9 * 12 * 2 * 8 * WIDTH * WIDTH
