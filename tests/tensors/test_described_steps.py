"""Ranges for PyTorch's operators and modules."""

import os
import platform
import sys

import polars as pl
import pytest

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86-64")

MODEL = """
    import contextlib, threading, torch
    class Layer(torch.nn.Module):
        def forward(self):
            torch.operator("aten::linear", lambda: torch.operator("aten::addmm"))
            raise ValueError
    class Net(torch.nn.Module):
        def forward(self):
            with contextlib.suppress(ValueError):
                self.head()
    def train():
        kept = torch.Tensor(1)
        net = Net()
        net.head = Layer()
        torch.operator("step", net, scope=7)
        torch.operator("unwanted", scope=3)
        thread = threading.Thread(target=torch.operator, args=["MmBackward0"], kwargs={"scope": 1})
        thread.start()
        thread.join()
"""


def ranges_of(run, **where):
    return run.trace.ranges.filter(True, **where).sort("start_ns", "depth").collect()


@pytest.mark.parametrize("flags", [[], ["--operators"]])
def test_operators_and_modules_nest_on_their_threads(job, flags):
    ranges = ranges_of(job(MODEL + "\n    train()", *flags))
    assert ranges["sampled"].to_list() == [None] + [None if flags else True] * 5
    assert ranges["name", "kind", "depth"].rows() == [
        ("step", "annotation", 0),
        ("Net", "module", 1),
        ("Net.head", "module", 2),
        ("aten::linear", "operator", 3),
        ("aten::addmm", "operator", 4),
        ("MmBackward0", "operator", 0),
    ]
    assert ranges["end_ns"][:5].is_sorted(descending=True)
    assert ranges["thread"].n_unique() == 2


def test_they_can_be_left_out(job):
    run = job(MODEL + "\n    train(); print(torch._C.cpu.count_callbacks())", "--no-operators")
    assert (run.json, run.trace.ranges.collect().height) == (0, 0)


@pytest.mark.parametrize("every_step", [False, True])
def test_a_recording_from_inside_takes_its_hooks_out(job, tmp_path, every_step):
    source = f"""
    import gpuscope
    with gpuscope.record({str(tmp_path / "inside.bin")!r}, operators={every_step}):
        train()
    print(torch._C.cpu.count_callbacks() + len(torch.nn.modules.module.before))
    """
    run = job(MODEL + source, recorded=False).with_trace(tmp_path / "inside.bin")
    assert (run.json, run.trace.ranges.collect().height) == (0, 6)


INPUTS = """
    import torch
    kept = torch.Tensor(1)
    x, seven = torch.empty((8, 1024), torch.bfloat16), torch.empty((1, 2, 3, 4, 5, 6, 7))
    torch.operator("plain", inputs=[x, None, torch.empty(()), seven, torch.undefined], sequence=4)
    torch.operator("scalars", inputs=[-3, 0.25, False, [1, 1], [True, False], "hunter2", [0] * 99])
    torch.operator("lists", inputs=[[x, x], [None, seven], [x] * 2000, []])
    torch.operator("nested", inputs=[x, torch.empty((0,), numel=12)])
    node = lambda: torch.operator("MmBackward0", scope=1, sequence=4)
    torch.operator("autograd::engine::evaluate_function: MmBackward0", node)  # engine
"""


def test_inputs_are_described_without_values_or_strings(job):
    run = job(INPUTS)
    ranges = ranges_of(run)
    assert ranges["shapes", "dtypes", "arguments", "sequence"].rows() == [
        ("[[8,1024],[],[],[1,2,3,4,5,6,7],[]]", "bfloat16,,float32,float32,", "||||", 4),
        ("[[],[],[],[],[],[],[]]", ",,,,,,", "-3|0.25|False|[1,1]|[True,False]||", None),
        (
            "[[[8,1024],[8,1024]],[[],[1,2,3,4,5,6,7]],[],[]]",
            "bfloat16,float32,bfloat16,",
            "|||[]",
            None,
        ),
        (None, None, None, None),
        (None, None, None, 4),
        (None, None, None, 4),
    ]
    assert run.own_lines(ranges["stack"][4]) == [run.line("engine")]


@pytest.mark.parametrize(
    ("env", "code", "rows"),
    [
        ({"STANDIN_TORCH_LAYOUT": "unknown"}, "shapes-unavailable", 6),
        ({"STANDIN_TORCH_VERSION": "3.0.0"}, "operators-unavailable", 0),
    ],
)
def test_an_unknown_pytorch_gives_nulls_and_one_diagnostic(job, env, code, rows):
    run = job("    import gpu; gpu.start()" + INPUTS, "--no-tensors", env=env)
    ranges = ranges_of(run)
    assert ranges.height == ranges["shapes"].null_count() == ranges["sequence"].null_count() == rows
    assert run.trace.diagnostics.filter(code=code).collect()["count"].to_list() == [1]
    assert not run.stderr_warnings


LOOP = """
    import gpu, os, time, torch
    kept = torch.Tensor(1)
    class Layer(torch.nn.Module):
        def forward(self):
            torch.operator("aten::mm", gpu.launch)
    class Net(torch.nn.Module):
        def forward(self):
            self.first(), self.second()
    def network():
        net = Net()
        net.first, net.absent, net.second = Layer(), None, Layer()
        return net
    net = network()
    def step():
        net()
        torch.operator("autograd::engine::evaluate_function: MmBackward0")
        torch.operator("Optimizer.step#SGD.step", lambda: torch.operator("aten::add_"), scope=7)
    def is_describing():
        return torch._C.cpu.count_callbacks() == 2
    def until(wanted, work):
        while is_describing() != wanted:
            work(), time.sleep(0.005)
"""


def test_windows_hold_two_whole_steps_and_every_step_has_its_mark(job):
    source = """
    for _ in range(3):
        until(True, step), until(False, step)
    """
    run = job(LOOP + source)
    marks, rest = ranges_of(run, kind="annotation"), ranges_of(run, sampled=True)
    assert 2 * marks.height == run.trace.kernels.collect().height > 12
    steps = rest.group_by(step=marks["end_ns"].search_sorted(rest["start_ns"])).len().sort("step")
    assert steps["len"].to_list() == [7] * 6
    assert steps["step"][0] == 0
    assert steps["step"].diff()[1::2].to_list() == [1, 1, 1]


@pytest.mark.parametrize(
    "python", [sys.executable, *filter(None, os.getenv("GPUSCOPE_TEST_PYTHONS", "").split(":"))]
)
def test_a_loop_with_no_optimizer_is_described_until_it_repeats(job, python):
    run = job(LOOP + "    until(False, net), until(True, net), until(False, net)", python=[python])
    names = ranges_of(run)["name"].to_list()
    assert names[:15] == ["Net", "Net.first", "aten::mm", "Net.second", "aten::mm"] * 3
    assert names.count("aten::mm") == 12 < run.trace.kernels.collect().height


def test_new_work_opens_a_window_until_the_budget_is_spent(job):
    source = """
    for _ in range(3):
        until(True, step), until(False, step)
    def wait_for_new_work(width):
        gpu.grid(width)
        deadline = time.monotonic() + 2
        while not is_describing() and time.monotonic() < deadline:
            step(), time.sleep(0.005)
        return is_describing()
    opened = wait_for_new_work(2)
    torch.operator("aten::split", lambda: [torch.operator("aten::view") for _ in range(100_000)])
    until(False, step)
    print(int(opened and not wait_for_new_work(3)))
    """
    assert job(LOOP + source).json == 1


def test_the_first_steps_are_described_even_if_start_up_spent_the_budget(job):
    source = """
    torch.operator("aten::split", lambda: [torch.operator("aten::view") for _ in range(80_000)])
    until(False, net)
    for _ in range(5):
        step()
    """
    assert ranges_of(job(LOOP + source), name="aten::add_").height == 2


def test_a_module_at_a_dead_ones_address_gets_its_own_name(job):
    source = """
    net()
    addresses = {id(net.first), id(net.second)}
    del net
    next(layer for layer in [Layer() for _ in range(100)] if id(layer) in addresses)()
    """
    names = ranges_of(job(LOOP + source), kind="module")["name"].to_list()
    assert names == ["Net", "Net.first", "Net.second", "Layer"]


def test_a_recomputed_module_ends_before_the_backward_node_goes_on(job):
    source = """
    import functools
    begin = functools.partial(torch._C.cpu.begin_operator, b"node", 0, -1, None, 0)
    # Both operators begin at one place in the Python code, as if the first had called the second.
    outer, _, inner = [call() for call in (begin, net, begin)]
    torch._C.cpu.end_operator(inner), torch._C.cpu.end_operator(outer)
    """
    ranges = ranges_of(job(LOOP + source))
    assert ranges["name", "depth"].row(-1) == ("node", 1)


def test_what_the_compiler_runs_is_left_out(job):
    run = job(
        LOOP + "    def compile_inner(): net()\n    compile_inner(), torch.operator('aten::t')"
    )
    assert ranges_of(run)["name"].to_list() == ["aten::t"]


def test_a_forked_worker_leaves_the_window(job):
    source = """
    net()
    if not os.fork():
        net(), os._exit(torch._C.cpu.count_callbacks())
    print(os.wait()[1])
    """
    assert job(LOOP + source).json == 0


def test_a_graphs_kernels_lead_to_the_operators_that_captured_them(job):
    source = """
    until(False, step)
    gpu.capture(True)
    for name in ("aten::mm", "aten::relu"):
        torch.operator(name, gpu.add_node)
    gpu.capture(False), gpu.instantiate_graph(0)
    for name in ["gemm", "relu"] * 2:
        gpu.launch(name, graph=9)
    """
    run = job(LOOP + source)
    kernels = run.trace.kernels.filter(pl.col("node").is_not_null())
    captured = pl.col("time_ns").is_between("start_ns_operator", "end_ns_operator")
    joined = (
        kernels.join(run.trace.graph_nodes, on="node")
        .join(run.trace.ranges, on="thread", suffix="_operator")
        .filter(captured)
        .sort("start_ns")
        .collect()
    )
    assert (
        joined["name", "name_operator"].rows() == [("gemm", "aten::mm"), ("relu", "aten::relu")] * 2
    )


def test_marks_from_before_a_capture_do_not_hide_the_replays(job):
    source = """
    def work(graph=0):
        for name in ("gemm", "relu", "gemm", "adam"):
            gpu.launch(name, graph=graph)
    for _ in range(3):
        work(), torch.operator("Optimizer.step#Adam.step", scope=7), time.sleep(0.002)
    for _ in range(30):
        work(graph=9), time.sleep(0.002)
    """
    assert job(LOOP + source).trace.iterations().height == 33


def test_an_optimizer_inside_the_backward_pass_marks_no_step(job):
    source = """
    import ctypes, threading
    def backward():
        ctypes.CDLL(None).prctl(15, b"pt_autograd_0")
        step()
    threading.Thread(target=backward).start()
    """
    assert set(ranges_of(job(LOOP + source))["kind"]) == {"module", "operator"}


def test_a_continuous_recording_describes_steps_only_in_its_windows(job):
    trace = job(LOOP + "    for _ in range(40): step(), time.sleep(0.005)", "--continuous").trace
    assert trace.iterations()["kernel_count"].to_list() == [2] * 8
    assert trace.progress.collect()["step"].max() == 40
    assert trace.operator_summary()["name", "count"].rows() == [("aten::mm", 16)]
    described = trace.ranges.filter(name="aten::mm").collect().height
    assert 4 <= described <= 8
