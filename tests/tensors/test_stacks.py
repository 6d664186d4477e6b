"""Stacks that the collector reads for itself, against those that Python reports."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


def other_pythons():
    """Those that GPUSCOPE_TEST_PYTHONS lists, as PATH would, and the system's own."""
    listed = filter(None, os.environ.get("GPUSCOPE_TEST_PYTHONS", "").split(os.pathsep))
    system = Path("/usr/bin/python3")
    is_usable = system.exists() and not subprocess.call(
        [system, "-c", "import ctypes, json, dataclasses"]
    )
    return [*listed, *([str(system)] if is_usable else [])]


AWKWARD_CALLS = """
    import json, sys, threading, torch
    expected = []
    def allocate():
        frames, frame = [], sys._getframe(1)
        while frame:
            frames.append([frame.f_code.co_name, frame.f_code.co_filename, frame.f_lineno])
            frame = frame.f_back
        expected.append(frames)
        torch.Tensor(len(expected))
    class Made:
        def __init__(self):
            allocate()
    def generate():
        yield allocate()
    async def wait():
        allocate()
    def größe(depth):
        return größe(depth - 1) if depth else max([1], key=lambda _: allocate() or 0)

    for _ in range(40):  # Often enough for the interpreter to specialise the calls.
        Made()
        [item for item in generate()]
    for _ in wait().__await__():
        pass
    größe(100)
    for cell in range(6):
        source = "\\n" * (cell // 2) + "def work(): allocate()\\nwork()"
        file = ["<cell 𝟙>", "<格子>", "<é>"][cell % 3]
        exec(compile(source, file, "exec"), {"allocate": allocate})
    thread = threading.Thread(target=allocate)
    thread.start()
    thread.join()
    print(json.dumps(expected))
"""  # noqa: RUF001


@pytest.mark.parametrize("python", [sys.executable, *other_pythons()])
def test_python_stacks_are_those_that_python_sees(job, python):
    run = job(AWKWARD_CALLS, python=[python])
    stacks = run.events("pytorch").filter(action="alloc")["stack"]
    for stack, expected in zip(stacks, run.json, strict=True):
        frames = [list(row) for row in run.frames(stack)["function", "file", "line"].rows()]
        assert [frame[0] for frame in frames[:4]] == ["tell", "malloc", "__init__", "allocate"]
        assert frames[4:] == expected
    assert stacks[:80].n_unique() == 2
    assert run.stderr_warnings == []


def test_a_very_deep_stack_keeps_its_innermost_frames(job):
    run = job("""
        import torch
        def dive(depth):
            return dive(depth - 1) if depth else torch.Tensor(1)
        dive(500)
    """)
    frames = run.frames(run.events("pytorch").filter(action="alloc")["stack"].item())
    assert (frames.height, frames["function"][0]) == (256, "tell")


def test_a_driver_allocation_has_the_line_that_made_it(job):
    source = """
        import gpu
        gpu.start()
        gpu.alloc(0x1000, 4096)  # first
        gpu.alloc(0x9000, 4096)  # second
    """
    run = job(source, "--no-tensors")
    lines = [run.own_lines(stack) for stack in run.events("driver")["stack"]]
    assert lines == [[run.line("first")], [run.line("second")]]
