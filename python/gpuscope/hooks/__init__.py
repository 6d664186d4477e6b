"""Hooks that run inside a recorded Python process. They are not public.

That process may be any Python from 3.8 on, with no gpuscope installed. So this package uses only
the standard library, imports little until a framework does, and imports itself relatively.
"""

from __future__ import annotations

import atexit
import os
import sys

from . import _collector
from ._imports import Watcher

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping
    from types import ModuleType

_STARTUP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")
EXIT_AFTER_STEPS = "GPUSCOPE_EXIT_AFTER_STEPS"
# A prediction of memory reads no more of a recording than this.
MOST_ALLOCATIONS = 100_000

# What `uninstall` has to do, last first.
_undo: list[Callable[[], object]] = []


def wanted(env: Mapping[str, str]) -> dict[str, bool]:
    """The keywords of `install`, from the options in an environment."""
    return {
        "tensors": env.get("GPUSCOPE_TENSORS") != "False",
        "operators": env.get("GPUSCOPE_OPERATORS") == "True",
        "sample_operators": env.get("GPUSCOPE_SAMPLE_OPERATORS") != "False",
    }


def environment(env: Mapping[str, str], collector: str | os.PathLike[str]) -> dict[str, str]:
    """A copy of `env` under which every Python that is started installs the hooks it asks for."""
    result = {name: value for name, value in env.items() if name != "GPUSCOPE_HOOKS"}
    result[_collector.VARIABLE] = os.path.abspath(collector)
    if any(wanted(env).values()):
        result["GPUSCOPE_HOOKS"] = os.path.join(_STARTUP, "_gpuscope_start.py")
        # An empty entry would put the current folder on the job's path.
        result["PYTHONPATH"] = os.pathsep.join(filter(None, [_STARTUP, env.get("PYTHONPATH")]))
    return result


def install(
    collector: str | os.PathLike[str],
    *,
    tensors: bool = True,
    operators: bool = False,
    sample_operators: bool = True,
) -> None:
    """Hook PyTorch and CuPy: now if they are imported, and otherwise when they are."""
    uninstall()
    if _collector.VARIABLE not in os.environ:
        # `gpuscope.pool` and `gpuscope.h` find the collector by it.
        os.environ[_collector.VARIABLE] = os.path.abspath(collector)
        _undo.append(lambda: os.environ.pop(_collector.VARIABLE, None))
    watcher = Watcher()
    if tensors:
        watcher.on_import("torch.cuda", _follow_torch)
        watcher.on_import("cupy", _follow_cupy)
    if operators or sample_operators:
        watcher.on_import("torch.cuda", lambda cuda: _follow_operators(cuda, operators))
    if steps := int(os.environ.get(EXIT_AFTER_STEPS, 0)):
        from . import _early_exit

        watcher.on_import("torch.optim.optimizer", lambda it: _early_exit.after_steps(it, steps))
        watcher.on_import("torch.cuda", _early_exit.after_allocations)
    atexit.register(_at_exit)
    _undo.extend([watcher.stop, lambda: atexit.unregister(_at_exit)])
    # An error that leaves `with gpuscope.record()` ends that recording. The block may itself lie
    # in the handler of an earlier one.
    earlier = sys.exc_info()[1]
    _undo.append(lambda: _note_error(sys.exc_info()[1], earlier))


def uninstall() -> None:
    """Take out all that `install` put in."""
    while _undo:
        _collector.attempt("Removing a hook", _undo.pop())
    _collector.forget_warnings()


def _follow_torch(cuda: ModuleType) -> None:
    from . import _torch

    _undo.append(_torch.Tensors(cuda).stop)


def _follow_operators(cuda: ModuleType, every_step: bool) -> None:
    from . import _operators

    _undo.append(_operators.Operators(cuda, every_step).stop)


def _follow_cupy(cupy: ModuleType) -> None:
    from . import _cupy

    _undo.append(_cupy.follow(cupy))


def _note_error(error: BaseException | None, unless: BaseException | None = None) -> None:
    if isinstance(error, Exception) and error is not unless:
        _collector.metadata("fatal_error", type(error).__name__)


def _at_exit() -> None:
    # Python keeps an uncaught error here, so the job's own `sys.excepthook` can stay. A prompt
    # keeps them too, and runs on.
    if not hasattr(sys, "ps1"):
        _note_error(getattr(sys, "last_value", None))
    library = _collector.library()
    if library is not None:
        # PyTorch's list of callbacks may be destroyed before the collector's threads end.
        library.gpuscope_torch_operators(0, 0)
        library.gpuscope_hook_python_exits()
