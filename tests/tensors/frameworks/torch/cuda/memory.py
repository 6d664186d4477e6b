from .. import _C


def _record_memory_history():
    _C.history = []


def _snapshot():
    segments = []
    for allocator in _C.allocators:
        segments += [_describe(allocator.device, segment) for segment in allocator.segments]
        allocator.tell(_C.SNAPSHOT, 0, 0)
    return {"segments": segments, "allocator_settings": {"PYTORCH_CUDA_ALLOC_CONF": _C.settings}}


def _describe(device, segment):
    return {
        "device": device,
        "address": segment.address,
        "total_size": segment.size,
        "stream": segment.stream,
        "segment_pool_id": (0, segment.pool),
        "is_expandable": segment.is_expandable,
        "blocks": [
            {"size": block.size, "requested_size": block.requested, "state": block.state}
            for block in segment.blocks
        ],
    }
