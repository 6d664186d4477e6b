"""A leak is growth from step to step that is not given back."""

import polars as pl
import pytest

import gpuscope

MIB = 2**20
COLUMNS = ["time_ns", "action", "address", "size_bytes", "stack"]


class Job:
    """A PyTorch job. With `marked`, it has kernels and a range for each step."""

    def __init__(self, marked):
        self.marked, self.now, self.events, self.steps, self.sites = marked, 0, [], [], {}
        self.weights = [self.alloc("weights", 8 * MIB) for _ in range(6)]

    def _event(self, *cells):
        self.now += 1000
        self.events.append((self.now, *cells))

    def alloc(self, site, size):
        address = (len(self.events) + 1) << 32
        self._event("alloc", address, size, self.sites.setdefault(site, len(self.sites)))
        return address

    def free(self, addresses):
        for address in addresses:
            self._event("free", address, None, None)

    def loop(self, count):
        for step in range(count):
            start = self.now + 1
            activations = [self.alloc("model", MIB) for _ in range(12)]
            yield step
            self.free(activations)
            self.steps.append((start, self.now + 1, f"ProfilerStep#{step}"))

    def trace(self, source="gpuscope", stacks=True):
        events = pl.DataFrame(self.events, COLUMNS, orient="row")
        tables = {
            "memory_events": events.with_columns(layer=pl.lit("pytorch"), device=0),
            "metadata": {"key": ["source"], "value": [source]},
        }
        if stacks:
            frames = [(stack, 0, name) for name, stack in self.sites.items()]
            tables["stacks"] = pl.DataFrame(frames, ["stack", "depth", "function"], orient="row")
        if self.marked:
            steps = pl.DataFrame(self.steps, ["start_ns", "end_ns", "name"], orient="row")
            tables["ranges"] = steps.with_columns(kind=pl.lit("annotation"), thread=1)
            work = steps.with_columns(pl.col("start_ns") + 10, name=pl.lit("gemm"), device=0)
            tables["kernels"] = work.with_columns(stream=7)
        return gpuscope.from_frames(**tables)


def leaks(trace):
    return trace.findings().filter(rule="memory-leak")["subject"].to_list()


@pytest.fixture(params=[True, False], ids=["steps", "snapshot"])
def job(request):
    return Job(request.param)


@pytest.mark.parametrize("steps", [6, 9, 50])
@pytest.mark.parametrize("stacks", [True, False])
def test_what_each_step_leaves_behind_is_a_leak(job, steps, stacks):
    for _ in job.loop(steps):
        job.alloc("loss", 2 * MIB)
    trace = job.trace("pytorch_snapshot", stacks)
    assert leaks(trace) == ["loss" if stacks else "an unknown call site"]
    if stacks:
        assert trace.memory_waste()["saving_bytes"][0] == (steps - 1) * 2 * MIB


@pytest.mark.parametrize("source", ["gpuscope", "kineto"])
@pytest.mark.parametrize("stacks", [True, False])
def test_a_cache_that_is_freed_is_no_leak(job, source, stacks):
    job.free([job.alloc("cache", 2 * MIB) for _ in job.loop(40)])
    trace = job.trace(source, stacks)
    assert (leaks(trace), trace.memory_growth().height) == ([], 0)


@pytest.mark.parametrize("end", ["exit", "failure"])
def test_a_program_that_ends_does_not_hide_its_leak(job, end):
    kept = [job.alloc("loss", 2 * MIB) for _ in job.loop(40)]
    if end == "failure":
        job._event("oom", None, 2 * MIB, None)
    job.free(kept + job.weights * (end == "exit"))
    assert leaks(job.trace()) == ["loss"]


@pytest.mark.parametrize("steps", [1, 2, 3, 5, 20])
def test_state_and_gradients_from_one_line_are_no_leak(job, steps):
    gradients = []
    for step in job.loop(steps):
        job.free(gradients)
        gradients = [job.alloc("train", 8 * MIB) for _ in job.weights]
        for _ in range(12 * (step == 0)):
            job.alloc("train", 8 * MIB)
    trace = job.trace("pytorch_snapshot")
    assert (leaks(trace), trace.memory_growth().height) == ([], 0)


def test_a_cache_whose_blocks_are_replaced_by_larger_ones_is_no_leak(job):
    cache = []
    for step in job.loop(40):
        cache, old = [job.alloc("cache", (step + 1) * MIB) for _ in range(8)], cache
        job.free(old)
    assert leaks(job.trace("kineto")) == []


def test_buffers_that_a_library_takes_once_are_no_leak(job):
    for step in job.loop(20):
        for _ in range(16 * (step == 0)):
            job.alloc("ncclCommInitRank", 2 * MIB)
    assert leaks(job.trace()) == []


def test_each_step_has_its_own_peak():
    job = Job(marked=True)
    for step in job.loop(9):
        job.free([job.alloc("scratch", (9 - step) * MIB)])
    peaks = job.trace().iterations()["peak_allocated_bytes"].to_list()
    assert peaks == [(48 + 12 + 9 - step) * MIB for step in range(9)]


def test_a_public_trace_with_a_kv_cache(shared):
    trace = gpuscope.load(shared / "data/public/operators/qwen_h100.json.gz")
    assert (leaks(trace), trace.memory_growth().height) == ([], 0)
