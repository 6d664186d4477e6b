"""Runs code after a module is imported, without importing it."""

from __future__ import annotations

import sys

from . import _collector

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any


class Watcher:
    """A finder that finds nothing of its own, and leaves `sys.meta_path` when it is done."""

    def __init__(self) -> None:
        self._waiting: dict[str, list[Callable[[ModuleType], None]]] = {}
        self._finding: set[str] = set()

    def on_import(self, name: str, action: Callable[[ModuleType], None]) -> None:
        module = sys.modules.get(name)
        if module is not None:
            _collector.attempt(f"Hooking {name}", action, module)
            return
        if not self._waiting:
            sys.meta_path.insert(0, self)
        self._waiting.setdefault(name, []).append(action)

    def stop(self) -> None:
        self._waiting.clear()
        # A new list, since another thread may be in the middle of the old one.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        # Another tool's finder may ask all the others too, this one included.
        if name not in self._waiting or name in self._finding:
            return None
        self._finding.add(name)
        try:
            for finder in sys.meta_path:
                spec = (
                    finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
                )
                if spec is not None:
                    if hasattr(spec.loader, "exec_module"):
                        spec.loader = _Loader(spec.loader, self._imported)  # type: ignore[assignment]
                    return spec
            return None
        finally:
            self._finding.discard(name)

    def _imported(self, module: ModuleType) -> None:
        for action in self._waiting.pop(module.__name__, []):
            _collector.attempt(f"Hooking {module.__name__}", action, module)
        if not self._waiting:
            self.stop()


class _Loader:
    """Stands in for a module's loader until the module runs."""

    def __init__(self, loader: Any, then: Callable[[ModuleType], None]) -> None:
        self._loader = loader
        self._then = then

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: ModuleType) -> None:
        if module.__spec__ is not None and module.__spec__.loader is self:  # type: ignore[comparison-overlap]
            module.__spec__.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        self._then(module)
