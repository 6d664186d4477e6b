"""The process that runs built-in cases. It answers each line of JSON on stdin with another."""

import json
import os
import sys
from dataclasses import asdict
from importlib import import_module

from gpuscope.bench._jobs import BUILT_IN
from gpuscope.bench._timing import Failure, Timing, repeat

_WARMUPS, _REPEATS = 3, 5
# Of the measured time. It lets the clocks and the power settle.
_WARMUP_SHARE = 0.25


def _measure(job: str, case: str, seconds: float) -> Timing:
    set_up = getattr(import_module(f"gpuscope.bench.{BUILT_IN[job].module}"), job)
    with set_up(*BUILT_IN[job].cases[case]) as workload:
        # The first run loads code and chooses algorithms, while the GPU is nearly idle.
        workload.run()
        repeat(workload.run, _WARMUPS - 1, _WARMUP_SHARE * seconds)
        timing = repeat(workload.run, _REPEATS, seconds)
        timing.figures["peak_bytes"] = workload.peak_bytes()
    for rate, amount in (("bytes_per_s", workload.moved_bytes), ("flops_per_s", workload.flops)):
        if amount:
            timing.figures[rate] = amount / timing.figures["median_ns"] * 1e9
    return timing


def serve() -> None:
    # Whatever a library prints must not pass for an answer.
    with os.fdopen(os.dup(1), "w") as answers:
        os.dup2(2, 1)
        for line in sys.stdin:
            try:
                answer = asdict(_measure(*json.loads(line)))
            except (Failure, ImportError) as error:
                answer = {"error": str(error)}
            except Exception as error:
                # After most errors of CUDA's, a process cannot use the GPU again.
                cause = str(error).strip().partition("\n")[0]
                answer = {"error": f"{type(error).__name__}: {cause}", "spent": True}
            print(json.dumps(answer), file=answers, flush=True)
