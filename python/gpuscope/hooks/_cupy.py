"""CuPy's memory pools, through its memory hooks."""

from __future__ import annotations

import contextlib
import threading

from . import _collector

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

LAYER = "cupy"


class _Events:
    """The methods of the hook. CuPy calls them with keywords, and may add more."""

    def __init__(self, cupy: Any) -> None:
        self.name = f"gpuscope-{id(self)}"
        self.stopped = False
        self._cupy = cupy
        self._send: Callable[..., None] | None = None
        self._devices: set[int] = set()
        self._had_threads = threading.active_count() > 1

    def malloc_postprocess(self, **event: int) -> None:
        if not self.stopped:
            _collector.attempt("Following CuPy's pool", self._allocated, event)

    def free_preprocess(self, **event: int) -> None:
        # Before the block is back in the pool, where another thread could be given it.
        if not self.stopped and self._send is not None:
            self._send(_collector.FREE, b"cupy", event["device_id"], event["mem_ptr"], 0, 0, 0)

    def _allocated(self, event: dict[str, int]) -> None:
        device, address, size = event["device_id"], event["mem_ptr"], event["mem_size"]
        if size == 0 or (device not in self._devices and not self._meet(device, address and size)):
            return
        assert self._send is not None
        stream = self._cupy.cuda.get_current_stream().ptr
        if address == 0:
            self._note_cap(device)
        action = _collector.ALLOC if address else _collector.OOM
        self._send(action, b"cupy", device, address, size, event["size"], stream)

    def _meet(self, device: int, first_bytes: int) -> bool:
        """Runs at a device's first block, since CUDA may not have loaded the collector before."""
        library = _collector.library()
        if library is None:
            return False
        if self._send is None and self._had_threads:
            message = "CuPy's pool is not followed on threads that started before its hook."
            _collector.note("cupy-earlier-threads", message)
        self._send = library.gpuscope_pool_event_v1
        self._devices.add(device)
        self._note_cap(device)
        if self._cupy.get_default_memory_pool().used_bytes() > first_bytes:
            _collector.metadata("history", "partial", device=device, layer=LAYER)
        return True

    def _note_cap(self, device: int) -> None:
        limit = self._cupy.get_default_memory_pool().get_limit()
        if limit:
            _collector.metadata("capacity_bytes", limit, device=device, layer=LAYER)


def follow(cupy: Any) -> Callable[[], None]:
    """Hook this thread and all later ones, and return the way to stop."""
    hook = type("Hook", (_Events, cupy.cuda.MemoryHook), {})(cupy)
    hook.__enter__()

    # CuPy keeps its hooks by thread. `run` will not do for this, since subclasses replace it.
    thread: Any = threading.Thread
    bootstrap = thread._bootstrap_inner

    def bootstrap_with_hook(self: threading.Thread) -> None:
        if not hook.stopped:
            _collector.attempt("Following CuPy's pool", hook.__enter__)
        bootstrap(self)

    thread._bootstrap_inner = bootstrap_with_hook

    def stop() -> None:
        hook.stopped = True
        if thread._bootstrap_inner is bootstrap_with_hook:
            thread._bootstrap_inner = bootstrap
        # This may be a thread that never had the hook.
        with contextlib.suppress(KeyError):
            hook.__exit__()

    return stop
