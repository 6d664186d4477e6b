"""Runs a script, or a library's `run`, under cupti-python, and prints its kernel counts."""

import collections
import ctypes
import json
import runpy
import sys
from pathlib import Path

from cupti import cupti

ctypes.CDLL(next(lib for p in sys.path for lib in Path(p).glob("nvidia/*/lib/libcupti.so.*")))
counts = collections.Counter()
cupti.activity_register_callbacks(
    lambda: (1 << 20, 0), lambda records: counts.update(record.name for record in records)
)
cupti.activity_enable(cupti.ActivityKind.CONCURRENT_KERNEL)
del sys.argv[0]
if sys.argv[0].endswith(".so"):
    ctypes.CDLL(sys.argv[0]).run()
else:
    runpy.run_path(sys.argv[0], run_name="__main__")
cupti.activity_flush_all(1)
cupti.activity_disable(cupti.ActivityKind.CONCURRENT_KERNEL)
print(json.dumps(counts))
