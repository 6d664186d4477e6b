"""The hooks reach a job without changing it."""

import subprocess
import sys
import types

import pytest

from gpuscope import hooks
from gpuscope.hooks import _release


def python(source, env, *flags):
    env = hooks.environment(env, "/no/such/collector.so")
    done = subprocess.run(
        [sys.executable, *flags, "-c", source], env=env, capture_output=True, text=True, check=True
    )
    return done.stdout.strip(), done.stderr


def test_a_program_without_a_framework_gets_no_costly_import():
    costly = "{'torch', 'cupy', 'ctypes', 'typing', 'threading', 're', 'gpuscope', 'numpy'}"
    source = (
        f"import sys; print('_gpuscope_hooks' in sys.modules, sorted({costly} & set(sys.modules)))"
    )
    plain = subprocess.check_output([sys.executable, "-c", source], env={}, text=True)
    assert python(source, {}) == (plain.strip().replace("False", "True"), "")


def test_the_path_is_as_it_would_be(tmp_path):
    source = "import sys; print(sys.path)"
    for env in ({}, {"PYTHONPATH": ""}, {"PYTHONPATH": str(tmp_path)}):
        plain = subprocess.check_output([sys.executable, "-c", source], env=env, text=True)
        assert python(source, env)[0] == plain.strip()


def test_the_users_sitecustomize_runs_once_and_is_the_one_imported(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('ran'); mark = 'theirs'")
    source = "import sitecustomize; print(sitecustomize.mark)"
    assert python(source, {"PYTHONPATH": str(tmp_path)}) == ("ran\ntheirs", "")


def test_an_error_in_the_users_sitecustomize_is_still_reported(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import no_such_module")
    output, errors = python("print('ran')", {"PYTHONPATH": str(tmp_path)})
    assert output == "ran"
    assert "No module named 'no_such_module'" in errors


def test_a_hooked_module_keeps_its_own_loader_and_a_missing_one_stays_missing(tmp_path):
    source = "import importlib.util; print(importlib.util.find_spec('cupy'))"
    assert python(source, {}, "-s")[0] == "None"
    (tmp_path / "cupy.py").write_text("")
    source = (
        "import cupy; print(type(cupy.__loader__).__name__, type(cupy.__spec__.loader).__name__)"
    )
    output, errors = python(source, {"PYTHONPATH": str(tmp_path)})
    assert output == "SourceFileLoader SourceFileLoader"
    assert errors.startswith("gpuscope: Hooking cupy failed")
    assert errors.count("\n") == 1


@pytest.mark.parametrize("flag", ["-I", "-S"])
def test_a_python_that_ignores_the_path_is_still_followed(job, frameworks, flag):
    source = f"""
        import sys; sys.path.append({str(frameworks)!r})
        import torch
        assert "_gpuscope_hooks" not in sys.modules
        kept = torch.Tensor(100)  # first
    """
    run = job(source, python=[sys.executable, flag])
    stack = run.events("pytorch").filter(action="alloc")["stack"].item()
    assert run.own_lines(stack) == [run.line("first")]


HEADER = """
struct TraceEntry {
  enum Action { ALLOC, FREE_REQUESTED, FREE_COMPLETED, SEGMENT_ALLOC, SEGMENT_FREE, // why
    SEGMENT_MAP, SEGMENT_UNMAP, SNAPSHOT, OOM, NEW };
  TraceEntry(Action action) : action_(action) {}
  Action action_; c10::DeviceIndex device_; size_t addr_; /* what */
  std::shared_ptr<GatheredContext> context_; void* stream_{}; size_t size_; MempoolId_t mempool_;
};
"""


@pytest.mark.parametrize(
    ("old", "new", "is_known"),
    [
        ("", "", True),
        ("size_t size_;", "int flag_; size_t size_;", False),
        ("{ ALLOC", "{ NEW, ALLOC", False),
    ],
)
def test_a_later_release_is_trusted_only_if_its_header_agrees(
    tmp_path, monkeypatch, old, new, is_known
):
    header = tmp_path / "include/c10/core/CachingDeviceAllocator.h"
    header.parent.mkdir(parents=True)
    header.write_text(HEADER.replace(old, new))
    monkeypatch.setitem(
        sys.modules, "torch", types.SimpleNamespace(__file__=f"{tmp_path}/__init__.py")
    )
    monkeypatch.setitem(sys.modules, "torch.version", types.SimpleNamespace(__version__="2.99.0"))
    assert _release.allocator_is_known() == is_known
