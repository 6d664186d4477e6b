"""A made-up job whose stalls are known: as samples, and as a trace of PyTorch's profiler."""

import json
import random

import polars as pl

import gpuscope

US, MS, PERIOD = 1_000, 1_000_000, 2_473_000
TORCH = "/env/lib/python3.12/site-packages/torch"
LOADER = (f"{TORCH}/utils/data/dataloader.py", 701, "__next__")
SAVE = (f"{TORCH}/serialization.py", 944, "save")
MAIN, AUTOGRAD = 1, 2


class Job:
    """A host that does one thing after another, and a GPU that runs what it is given."""

    def __init__(self):
        self.now = self.busy_until = 10**9
        self.kernels, self.calls, self.steps, self.spans, self.waits = [], [], [], [], []
        self.idle = {}

    def do(self, line, ns, state="running", inside=()):
        stack = (("/src/train.py", line, "train"), *inside)
        self.spans.append((self.now, self.now + ns, state, stack))
        idle_ns = self.now + ns - max(self.now, self.busy_until)
        self.idle[line] = self.idle.get(line, 0) + max(idle_ns, 0) * bool(self.kernels)
        self.now += ns

    def launch(self, ns, thread=MAIN):
        start, number = max(self.now + 8 * US, self.busy_until), len(self.calls) + 1
        self.calls.append((self.now, self.now + 5 * US, "cudaLaunchKernel", thread, number))
        self.kernels.append((start, start + ns, "at::native::work", number))
        self.do(1, 5 * US)
        self.busy_until = start + ns

    def wait(self, line):
        end = max(self.now, self.busy_until) + 5 * US
        self.calls.append((self.now, end, "cudaStreamSynchronize", MAIN, len(self.calls) + 1))
        self.do(line, end - self.now)
        self.waits.append(self.spans[-1])

    def loop(self, count, body):
        for step in range(count):
            start = self.now
            body(self, step)
            self.steps.append((start, self.now, "step", MAIN))
        self.launch(US)
        return self

    def sampled(self):
        ids = {stack: n for n, stack in enumerate(dict.fromkeys(span[3] for span in self.spans))}

        def tick(ns):
            return -(-ns // PERIOD) * PERIOD

        rows = [(tick(a), tick(b), MAIN, state, ids[s]) for a, b, state, s in self.spans]
        rows = [row for row in rows if row[0] < row[1]]
        rows += [(a, b, MAIN, "gpu_wait", ids[s]) for a, b, _, s in self.waits if b - a > 100 * US]
        rows += [(0, self.now, AUTOGRAD, "blocked", None)]
        frames = [(n, d, *f) for stack, n in ids.items() for d, f in enumerate(stack[::-1])]

        def frame(rows, names):
            return pl.DataFrame(rows, names.split(), orient="row")

        kernels = frame(self.kernels, "start_ns end_ns name correlation")
        return gpuscope.from_frames(
            kernels=kernels.with_columns(device=0, stream=7),
            api_calls=frame(self.calls, "start_ns end_ns name thread correlation"),
            ranges=frame(self.steps, "start_ns end_ns name thread"),
            host_samples=frame(rows, "start_ns end_ns thread state stack"),
            stacks=frame(frames, "stack depth file line function"),
            metadata=frame([("host_period_ns", str(PERIOD)), ("pid", str(MAIN))], "key value"),
        )

    def profiled(self, path):
        def event(kind, start, end, name, thread=MAIN, **args):
            times = {"ts": start / US, "dur": (end - start) / US, "pid": 0, "tid": thread}
            return {"ph": "X", "cat": kind, "name": name, **times, "args": args}

        events = [
            event("kernel", *it[:3], device=0, stream=7, correlation=it[3]) for it in self.kernels
        ]
        events += [event("cuda_runtime", *it[:4], correlation=it[4]) for it in self.calls]
        events += [event("user_annotation", *it) for it in self.steps]
        events += [event("python_function", 0, self.now, "train.py(99): <module>")]
        builtins = {"gc": "collect", "sleep": "sleep"}
        for start, end, state, stack in self.spans:
            files = [it[0].replace(TORCH, "torch").removeprefix("/src/") for it in stack]
            names = [f"{file}({it[1]}): {it[2]}" for file, it in zip(files, stack, strict=True)]
            names += [f"<built-in function {builtins[state]}>"] if state in builtins else []
            events += [
                event("python_function", start + n, end - n, it) for n, it in enumerate(names)
            ]
        path.write_text(json.dumps({"schemaVersion": 1, "traceEvents": events}))
        return gpuscope.load(path)


def faulty(job, step):
    vary = random.Random(step).uniform
    job.do(10, round(vary(15, 25) * MS), "io", [LOADER, ("selectors.py", 415, "select")])
    job.launch(30 * MS)
    job.do(20, 25 * MS)  # The GPU hides it.
    job.wait(30)
    job.do(40, round(vary(8, 12) * MS))
    if step % 10 == 5:
        job.do(50, 200 * MS, "gc")
    if step % 20 == 12:
        job.do(60, 300 * MS, inside=[SAVE])
