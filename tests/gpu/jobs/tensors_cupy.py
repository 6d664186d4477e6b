"""Uses CuPy's pool from two threads until it reaches a limit, and prints the pool's own account."""

import json
import sys
import threading

import cupy

pool = cupy.get_default_memory_pool()
kept, used = [], []


def work():
    for size in (1, 1000, 3_000_001, 70_000):
        kept.append(cupy.empty(size, dtype=cupy.uint8))  # array
        used.append(pool.used_bytes())
    del kept[0]


work()
thread = threading.Thread(target=work)
thread.start()
thread.join()
result = {"peak_allocated_bytes": max(used), "peak_reserved_bytes": pool.total_bytes()}
print(json.dumps({**result, "has_torch": "torch" in sys.modules}), flush=True)
pool.set_limit(64 << 20)
cupy.empty(1 << 30, dtype=cupy.uint8)
