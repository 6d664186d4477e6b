"""Ranges for PyTorch's operators and modules."""

from __future__ import annotations

import contextlib
import sys
import warnings
import weakref

from . import _collector, _release

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ctypes import PyDLL
    from typing import Any

# The modes of `gpuscope_torch_operators`.
_OFF, _SAMPLED, _ALL = range(3)

_kept: set[object] = set()


class Operators:
    """One recording of them. The collector hears of operators itself.

    For every step it hears of modules from hooks. For a few steps it reads them from the frames.
    """

    def __init__(self, cuda: Any, every_step: bool) -> None:
        self._every_step = every_step
        self._stopped = False
        self._handles: list[Any] = []
        # By `id`, since a module may define equality as it likes.
        self._names: dict[int, tuple[weakref.ref[Any], bytes]] = {}
        _release.when_cuda_starts(cuda, "Following PyTorch's operators", self._start)

    def stop(self) -> None:
        self._stopped = True
        for handle in self._handles:
            handle.remove()
        library = _collector.library()
        if library is not None:
            library.gpuscope_torch_operators(_OFF, 0)

    def _start(self) -> None:
        library = _collector.library()
        if library is None or self._stopped:
            return
        tell = _collector.warn if self._every_step else _collector.note
        if not (_release.operators_are_known() and library.gpuscope_torch_operators(_OFF, 0)):
            message = f"Operators are not recorded: gpuscope cannot hook this {_release.name()}."
            tell("operators-unavailable", message)
            return
        if not _check_layout(library):
            message = f"Operators have no shapes: gpuscope cannot read them in {_release.name()}."
            tell("shapes-unavailable", message)
        if self._every_step:
            library.gpuscope_torch_operators(_ALL, 0)
            self._hook_modules(library)
            return
        module_call = _module_call(library)
        if not module_call:
            message = "Modules are not recorded: gpuscope cannot find them in the job's frames."
            tell("modules-unavailable", f"{message} --operators records them.")
        library.gpuscope_torch_operators(_SAMPLED, module_call)

    def _hook_modules(self, library: PyDLL) -> None:
        torch: Any = sys.modules["torch"]
        # The compiler traces hooks along with the module. These then do nothing, and so neither
        # break its graph nor appear in it.
        is_compiling = getattr(torch.compiler, "is_compiling", None) or torch._utils.is_compiling

        def enter(module: Any, _inputs: object) -> None:
            if not is_compiling():
                _collector.attempt("Naming a module", self._enter, library, module)

        def leave(module: Any, _inputs: object, _output: object) -> None:
            if not is_compiling():
                library.gpuscope_module_leave(id(module))

        warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global")
        hooks = torch.nn.modules.module
        self._handles.append(hooks.register_module_forward_pre_hook(enter))
        self._handles.append(hooks.register_module_forward_hook(leave, always_call=True))

    def _enter(self, library: PyDLL, module: Any) -> None:
        if id(module) not in self._names:
            self._name_tree(module)
        library.gpuscope_module_enter(id(module), self._names[id(module)][1])

    def _name_tree(self, root: Any) -> None:
        """Name a module by its class, and those inside it by their paths from it."""
        names = self._names
        for path, module in root.named_modules(prefix=type(root).__name__):
            key = id(module)
            # Otherwise the next module at that address would inherit the name.
            watch = weakref.ref(module, lambda _, key=key: names.pop(key, None))  # type: ignore[misc]
            names[key] = (watch, _collector.encode(path))


def _check_layout(library: PyDLL) -> bool:
    """Show the collector a call with known arguments, from which it learns where they are kept."""
    torch: Any = sys.modules["torch"]
    if not library.gpuscope_torch_check_layout(True):
        with contextlib.suppress(Exception):
            tensor = torch.empty((3, 5, 7), dtype=torch.bfloat16, device="cpu")
            enter = torch.autograd._record_function_with_args_enter
            handle = enter("gpuscope", tensor, [11, 13], 17, 0.5, True)
            torch.autograd._record_function_with_args_exit(handle)
    return bool(library.gpuscope_torch_check_layout(False))


def _module_call(library: PyDLL) -> int:
    """The address of the code that calls every module, if its `self` can be read, or else 0."""
    call = getattr(sys.modules["torch"].nn.Module, "_wrapped_call_impl", None)
    code = getattr(call, "__code__", None)
    if code is None or code.co_varnames[:1] != ("self",) or "self" in code.co_cellvars:
        return 0
    # If the job replaces the method, no other code must get its address.
    _kept.add(code)
    return id(code) if library.gpuscope_python_reads(id(_module_call.__code__), id(library)) else 0
