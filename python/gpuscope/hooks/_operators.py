"""Ranges for PyTorch's operators and modules."""

from __future__ import annotations

import sys
import warnings
import weakref

from . import _collector, _release

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ctypes import PyDLL
    from typing import Any


class Operators:
    """One recording of them. The collector hears of operators itself, and of modules from here."""

    def __init__(self, cuda: Any) -> None:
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
        if library is not None and self._handles:
            library.gpuscope_torch_operators(False)

    def _start(self) -> None:
        library = _collector.library()
        if library is None or self._stopped:
            return
        if not (_release.operators_are_known() and library.gpuscope_torch_operators(True)):
            message = f"Operators are not recorded: gpuscope cannot hook this {_release.name()}."
            _collector.warn("operators-unavailable", message)
            return
        self._hook_modules(library)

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
                _collector.attempt("Naming a module", self._leave, library, module)

        warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global")
        hooks = torch.nn.modules.module
        self._handles.append(hooks.register_module_forward_pre_hook(enter))
        self._handles.append(hooks.register_module_forward_hook(leave, always_call=True))

    def _enter(self, library: PyDLL, module: Any) -> None:
        if id(module) not in self._names:
            self._name_tree(module)
        library.gpuscope_module_enter(id(module))

    def _leave(self, library: PyDLL, module: Any) -> None:
        if id(module) in self._names:
            library.gpuscope_module_leave(id(module), self._names[id(module)][1])

    def _name_tree(self, root: Any) -> None:
        """Name a module by its class, and those inside it by their paths from it."""
        names = self._names
        for path, module in root.named_modules(prefix=type(root).__name__):
            key = id(module)
            # Otherwise the next module at that address would inherit the name.
            watch = weakref.ref(module, lambda _, key=key: names.pop(key, None))  # type: ignore[misc]
            names[key] = (watch, _collector.encode(path))
