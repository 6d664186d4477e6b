"""`gpuscope fit --sizes` records a job that would never end."""

import json
import sys

import gpuscope

LOOP = """
import sys, torch
from torch.optim.optimizer import Optimizer
weights, optimizer = torch.Tensor(8 << 20), Optimizer()
try:
    while True:
        activations = torch.Tensor(int(sys.argv[1]) << 21)
        del activations
        print("a step")
        optimizer.step()
finally:
    print("saved a checkpoint")
"""


def fit(job, tmp_path, source, status=0):
    command = [sys.executable, "-m", "gpuscope", "fit", "--sizes=2,4", "--at=50", "--format=json"]
    command += ["--keep", tmp_path / "kept", "--", sys.executable, tmp_path / "job.py", "{}"]
    return job(source, command=command, recorded=False, status=status).done


def test_each_job_ends_after_three_steps_and_runs_no_handler(job, tmp_path):
    done = fit(job, tmp_path, LOOP)
    assert json.loads(done.stdout)["sizes"][0]["peak_allocated_bytes"] == 108 << 20
    assert (done.stderr.count("a step"), done.stderr.count("checkpoint")) == (6, 0)
    assert gpuscope.load(tmp_path / "kept/size-4.bin").memory_summary()["allocations"].item() == 4


def test_a_job_with_no_optimizer_ends_too(job, tmp_path):
    source = LOOP.replace("optimizer.step()", "torch._C.allocators[0].count += 50_000; sleep(0.1)")
    done = fit(job, tmp_path, f"from time import sleep\n{source}")
    assert json.loads(done.stdout)["sizes"][0]["peak_allocated_bytes"] == 108 << 20


def test_a_job_that_fails_is_not_predicted(job, tmp_path):
    assert "ended with status 3 at size 2" in fit(job, tmp_path, "raise SystemExit(3)", 2).stderr
