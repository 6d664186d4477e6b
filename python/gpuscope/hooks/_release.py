"""Decides whether the collector may read this PyTorch's C++ structures, and when to begin."""

from __future__ import annotations

import os
import re
import sys

from . import _collector

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

# The headers of every release from the first of these to the second agree with the collector.
OLDEST, NEWEST = (2, 2), (2, 16)
_FIRST_WITH_POOL_IDS = (2, 8)
_FIRST_TO_RESET_ROUNDING = (2, 11)

# How a later release's own headers must read, with no comments and no spaces, to be trusted.
_ALLOCATOR_HEADER = "c10/core/CachingDeviceAllocator.h"
_ALLOCATOR = (
    r"structTraceEntry\{enumAction\{ALLOC,FREE_REQUESTED,FREE_COMPLETED,SEGMENT_ALLOC,SEGMENT_FREE,"
    r"SEGMENT_MAP,SEGMENT_UNMAP,SNAPSHOT,OOM[\w,]*\};TraceEntry\([^{]*\{[^}]*\}"
    r"Actionaction_;c10::DeviceIndexdevice_;size_taddr_;std::shared_ptr<GatheredContext>context_;"
    r"void\*stream_\{\};size_tsize_;MempoolId_tmempool_;"
)
_OPERATORS_HEADER = "ATen/record_function.h"
_OPERATORS = (
    r"RecordScope:uint8_t\{FUNCTION=0,BACKWARD_FUNCTION,TORCHSCRIPT_FUNCTION,(\w+,){4}USER_SCOPE,"
    r"(\w+,){2}NUM_SCOPES,\}.*"
    r"usingStartCallback=std::unique_ptr<ObserverContext>\(\*\)\(constRecordFunction&\);"
    r"usingEndCallback=void\(\*\)\(constRecordFunction&,ObserverContext\*\);.*"
    r"private:StartCallbackstart_;EndCallbackend_;doublesampling_prob_=1.0;"
    r"std::array<bool,static_cast<size_t>\(RecordScope::NUM_SCOPES\)>scopes_=\{\};"
    r"(boolneeds_\w+=false;){3}\};"
)


def name() -> str:
    return f"PyTorch {sys.modules['torch'].__version__}"


def _version() -> tuple[int, ...]:
    version = sys.modules.get("torch.version")
    found = re.match(r"(\d+)\.(\d+)", getattr(version, "__version__", ""))
    return tuple(map(int, found.groups())) if found else (0, 0)


def _is_known(header: str, pattern: str) -> bool:
    if _version() <= NEWEST:
        return _version() >= OLDEST
    folder = os.path.dirname(sys.modules["torch"].__file__ or "")
    try:
        with open(os.path.join(folder, "include", header), encoding="utf-8") as file:
            source = file.read()
    except OSError:
        return False
    return bool(re.search(pattern, re.sub(r"(?s)//[^\n]*|/\*.*?\*/|\s+", "", source)))


def allocator_is_known() -> bool:
    return _is_known(_ALLOCATOR_HEADER, _ALLOCATOR)


def operators_are_known() -> bool:
    return _is_known(_OPERATORS_HEADER, _OPERATORS)


def settings_that_reset() -> list[str]:
    """New settings in a string put these back to their defaults, and leave the others."""
    names = ["max_split_size_mb", "garbage_collection_threshold", "roundup_power2_divisions"]
    return names + ["max_non_split_rounding_mb"] * (_version() >= _FIRST_TO_RESET_ROUNDING)


def has_pool_ids() -> bool:
    # A development build of that release may be from before the change.
    early = _version() == _FIRST_WITH_POOL_IDS and not re.fullmatch(
        r"[\d.]+(\+.*)?", sys.modules["torch.version"].__version__
    )
    return _version() >= _FIRST_WITH_POOL_IDS and not early


def when_cuda_starts(cuda: Any, what: str, work: Callable[[], None]) -> None:
    """Run `work` once the allocator exists, and before it serves anything if it has yet to."""

    def attempt() -> None:
        _collector.attempt(what, work)

    if cuda.is_initialized():
        attempt()
    elif cuda._initialization_lock.locked():
        # This thread may be the one that holds the lock, which `_lazy_call` would wait for.
        if cuda._queued_calls and len(cuda._queued_calls[0]) == 2:
            cuda._queued_calls.append((attempt, []))
    else:
        cuda._lazy_call(attempt)
