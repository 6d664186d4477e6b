"""Makes millions of allocator events, and prints its resident memory as it goes."""

import json
import os
from pathlib import Path

import torch

resident = []
for _ in range(10):
    for _ in range(int(os.environ.get("GPUSCOPE_TEST_ROUND", "1000000"))):
        torch.empty(100, device="cuda")
    resident.append(
        int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")
    )
allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
print(json.dumps({"resident_bytes": resident, "allocations": allocations}))
