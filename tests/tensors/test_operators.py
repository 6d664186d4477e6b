"""Ranges for PyTorch's operators and modules."""

import platform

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


def test_operators_and_modules_nest_on_their_threads(job):
    ranges = job(MODEL + "\n    train()", "--operators").trace.ranges.sort("start_ns").collect()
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


def test_they_are_off_by_default(job):
    run = job(MODEL + "\n    train(); print(torch._C.cpu.count_callbacks())")
    assert (run.json, run.trace.ranges.collect().height) == (0, 0)


def test_a_recording_from_inside_takes_its_hooks_out(job, tmp_path):
    source = f"""
    import gpuscope
    with gpuscope.record({str(tmp_path / "inside.bin")!r}, operators=True):
        train()
    print(torch._C.cpu.count_callbacks() + len(torch.nn.modules.module.before))
    """
    run = job(MODEL + source, recorded=False).with_trace(tmp_path / "inside.bin")
    assert (run.json, run.trace.ranges.collect().height) == (0, 6)
