"""Points the collector at PyTorch's allocator, and tells it what the events do not say."""

from __future__ import annotations

import functools
import os
import re
import sys

from . import _collector, _release

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from ctypes import PyDLL
    from typing import Any

LAYER = "pytorch"

# PyTorch's own numbers for the actions.
_ALLOC, _FREE_REQUESTED, _SEGMENT_ALLOC, _SEGMENT_MAP = 0, 1, 3, 5

_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
_SETTERS = (
    "_accelerator_setAllocatorSettings",
    "_cuda_cudaCachingAllocator_set_allocator_settings",
)


class Tensors:
    """One recording of the allocator."""

    def __init__(self, cuda: Any) -> None:
        self._cuda = cuda
        self._c: Any = sys.modules["torch._C"]
        self._stopped = False
        self._settings: dict[str, str] = {}
        self._replaced: dict[str, tuple[object, object]] = {}
        _release.when_cuda_starts(cuda, "Following PyTorch's allocator", self._start)

    def stop(self) -> None:
        self._stopped = True
        for name, (original, ours) in self._replaced.items():
            if getattr(self._c, name) is ours:
                setattr(self._c, name, original)
        library = _collector.library()
        if library is not None:
            library.gpuscope_torch_unfollow()

    def _start(self) -> None:
        library = _collector.library()
        if library is None or self._stopped:
            return
        if not _release.allocator_is_known():
            _step_aside("gpuscope does not know the structures of this release")
            return
        backend = self._c._cuda_getAllocatorBackend()
        if backend != "native":
            _collector.metadata("allocator_settings", f"backend:{backend}", layer=LAYER)
            message = f"PyTorch's allocator is {backend}, so only the driver's events are recorded."
            _collector.note("tensors-other-allocator", message)
            return
        refusal = library.gpuscope_torch_follow(_release.has_pool_ids())
        if refusal is not None:
            _step_aside(refusal.decode())
            return
        try:
            self._list_what_exists(library)
        finally:
            library.gpuscope_torch_listed()
        self._watch("_cuda_setMemoryFraction", self._note_cap)
        for setter in _SETTERS:
            self._watch(setter, self._note_settings)
        self._watch("_accelerator_setAllocatorSettingsDict", self._update_settings)

    def _list_what_exists(self, library: PyDLL) -> None:
        devices = range(self._c._cuda_getDeviceCount())
        stats = [self._c._cuda_memoryStats(device) for device in devices]
        is_late = any(each["reserved_bytes"]["all"]["current"] for each in stats)
        # Only a snapshot has the settings that are in force. But it leaves a mark in the job's
        # own history, so with that on it is taken only when it cannot be done without.
        has_history = getattr(self._c, "_cuda_isHistoryEnabled", lambda: True)()
        snapshot = self._cuda.memory._snapshot() if is_late or not has_history else {}
        self._note_settings(_settings_in(snapshot))
        for segment in snapshot.get("segments", ()):
            _adopt(library, segment)
        for device in {segment["device"] for segment in snapshot.get("segments", ())}:
            _collector.metadata("history", "partial", device=device, layer=LAYER)
        if "per_process_memory_fraction" in self._settings:
            for device in devices:
                self._note_cap(float(self._settings["per_process_memory_fraction"]), device)
        if self._cuda.is_initialized() and hasattr(self._c, "_cuda_getMemoryFraction"):
            # Asking selects the device and gives it a context, so only the current one is asked.
            device = self._c._cuda_getDevice()
            if self._c._cuda_hasPrimaryContext(device):
                fraction = self._c._cuda_getMemoryFraction(device)
                if fraction < 1:
                    self._note_cap(fraction, device, round)

    def _note_settings(self, text: str) -> None:
        pairs = re.findall(r"(\w+):(\[[^\]]*\]|[^,]*)", re.sub(r"\s", "", text))
        self._update_settings({**dict.fromkeys(_release.settings_that_reset()), **dict(pairs)})

    def _update_settings(self, changes: dict[str, Any]) -> None:
        for key, value in changes.items():
            if isinstance(value, dict):
                bounds = sorted(value, key=lambda bound: (bound == ">", bound))
                value = "[" + ",".join(f"{bound}:{value[bound]}" for bound in bounds) + "]"
            # In a dictionary, these stand for the default. A string has no way to say so.
            if value is None or (value == 0 and key in _release.settings_that_reset()):
                self._settings.pop(key, None)
            else:
                self._settings[key] = str(value)
        whole = ",".join(f"{key}:{value}" for key, value in self._settings.items())
        _collector.metadata("allocator_settings", whole, layer=LAYER)

    def _note_cap(self, fraction: float, device: int, whole: Callable[[float], int] = int) -> None:
        total = self._cuda.get_device_properties(device).total_memory
        _collector.metadata("capacity_bytes", whole(fraction * total), device=device, layer=LAYER)

    def _watch(self, name: str, note: Callable[..., None]) -> None:
        """Call `note` after each call of a setter, since no event tells of those."""
        original = getattr(self._c, name, None)
        if original is None:
            return

        @functools.wraps(original)
        def setter(*arguments: Any, **named: Any) -> Any:
            result = original(*arguments, **named)
            if not self._stopped:
                _collector.attempt("Noting PyTorch's settings", note, *arguments, *named.values())
            return result

        setattr(self._c, name, setter)
        self._replaced[name] = (original, setter)


def _step_aside(reason: str) -> None:
    message = f"Tensors are not recorded under {_release.name()}: {reason}."
    _collector.warn("tensors-unavailable", message)


def _settings_in(snapshot: dict[str, Any]) -> str:
    settings = snapshot.get("allocator_settings", {})
    text = settings.get("PYTORCH_CUDA_ALLOC_CONF")
    if text is None:
        return next((os.environ[name] for name in _VARIABLES if name in os.environ), "")
    # The text is only the latest that was set, and this one outlasts it.
    return f"{text},expandable_segments:True" if settings.get("expandable_segments") else str(text)


def _adopt(library: PyDLL, segment: dict[str, Any]) -> None:
    def adopt(action: int, address: int, size: int, requested: int) -> None:
        stream, pool = segment["stream"], segment["segment_pool_id"]
        device = segment["device"]
        library.gpuscope_torch_adopt(action, device, address, size, requested, stream, *pool)

    address = segment["address"]
    action = _SEGMENT_MAP if segment["is_expandable"] else _SEGMENT_ALLOC
    adopt(action, address, segment["total_size"], 0)
    for block in segment["blocks"]:
        if block["state"] != "inactive":
            adopt(_ALLOC, address, block["size"], block["requested_size"])
        if block["state"] not in ("inactive", "active_allocated"):
            adopt(_FREE_REQUESTED, address, block["size"], block["requested_size"])
        address += block["size"]
