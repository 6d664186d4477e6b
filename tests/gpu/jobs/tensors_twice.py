"""Records twice in the middle of a run, while another thread allocates. Takes the two paths."""

import json
import sys
import threading

import torch

import gpuscope

torch.cuda.set_per_process_memory_fraction(0.5)
kept = [torch.empty(size, dtype=torch.uint8, device="cuda") for size in (1, 5 << 20, 14 << 20)]
results = []


def churn(done):
    while not done.is_set():
        torch.empty(1000, dtype=torch.uint8, device="cuda")


for path in sys.argv[1:]:
    done = threading.Event()
    thread = threading.Thread(target=churn, args=[done])
    thread.start()
    with gpuscope.record(path):
        done.set()
        thread.join()
        torch.cuda.reset_peak_memory_stats()
        kept.append(torch.ones(30_000_001, device="cuda").sin())
        stats = torch.cuda.memory_stats()
    kept.append(torch.empty(3 << 20, device="cuda"))
    results.append(
        {
            f"{when}_{kind}_bytes": stats[f"{kind}_bytes.all.{key}"]
            for when, key in [("peak", "peak"), ("final", "current")]
            for kind in ["requested", "allocated", "reserved"]
        }
    )
print(json.dumps(results))
