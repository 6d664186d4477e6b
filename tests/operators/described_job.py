"""A made-up PyTorch job, of which any steps may be described."""

from contextlib import contextmanager
from itertools import count

import polars as pl

import gpuscope

US = 1000
H100 = {"device": 0, "name": "NVIDIA H100 80GB HBM3"}
GEMM = "nvjet_tst_128x128"
GELU = "vectorized_elementwise_kernel<Gelu>"
NORM = "layer_norm_kernel"
WIDTH = 1024


class Job:
    """`described` is False, True for every step, or "sampled" for a window."""

    def __init__(self):
        self.tables = {"kernels": [], "api_calls": [], "ranges": [], "graph_nodes": []}
        self.now, self.thread, self.described, self.captured = 0, 1, True, None
        self.sequences, self.correlations = count(1, 3), count(1)

    @contextmanager
    def range(self, name, kind="operator", shapes=None, **more):
        start_ns = self.now = self.now + 10
        yield
        self.now += 10
        row = {"start_ns": start_ns, "end_ns": self.now, "name": name, "kind": kind}
        if shapes:
            row["shapes"] = str(shapes).replace(" ", "")
            row["dtypes"] = ",".join("bfloat16" if shape else "" for shape in shapes)
        if kind == "annotation" or self.described:
            sampled = kind != "annotation" and self.described == "sampled"
            self.tables["ranges"].append(row | more | {"thread": self.thread, "sampled": sampled})

    def call(self, name, works):
        row = {"start_ns": self.now + 1, "end_ns": self.now + US, "name": name}
        shared = {"correlation": next(self.correlations)}
        self.tables["api_calls"].append(row | shared | {"thread": self.thread})
        self.now += 2 * US
        for ns, work in works:
            times = {"start_ns": self.now, "end_ns": self.now + ns, "device": 0}
            self.tables["kernels"].append(times | shared | work)
            self.now += ns

    def launch(self, name, ns=30 * US, grid=132):
        work = {"name": name, "grid_x": grid}
        if self.captured is None:
            return self.call("cudaLaunchKernel", [(ns, work)])
        node = 1 << 32 | len(self.tables["graph_nodes"])
        self.tables["graph_nodes"].append(
            {"time_ns": self.now + 2, "node": node, "thread": self.thread}
        )
        self.captured.append((ns, work | {"node": node, "graph": 1}))
        return self.call("cudaLaunchKernel", [])

    def matmul(self, tokens, width=WIDTH, **more):
        with self.range("aten::mm", shapes=[[tokens, WIDTH], [WIDTH, width]], **more):
            self.launch(GEMM)

    def layer(self, layer, tokens):
        """Gives the sequence number of its matmul."""
        sequence, path = next(self.sequences), f"Net.layers.{layer}"
        with self.range(path, "module"):
            with (
                self.range(f"{path}.norm", "module"),
                self.range(
                    "aten::native_layer_norm", shapes=[[tokens, WIDTH]], sequence=sequence - 1
                ),
            ):
                self.launch(NORM, 5 * US, tokens)
            with self.range(f"{path}.linear", "module"):
                self.matmul(tokens, sequence=sequence)
            with self.range("aten::gelu", shapes=[[tokens, WIDTH]], sequence=sequence + 1):
                self.launch(GELU, 4 * US, tokens)
        return sequence

    def train(self, tokens=512, layers=6, checkpointed=False):
        with self.range("Net", "module"):
            nodes = [self.layer(layer, tokens) for layer in range(layers)]
            with self.range("Net.head", "module"):
                self.matmul(tokens, 4 * WIDTH)
                self.launch("cross_entropy", 9 * US, tokens)
        self.thread, kept = 2, self.sequences
        for layer, sequence in reversed(list(enumerate(nodes))):
            with self.range("autograd::engine::evaluate_function: MmBackward0", sequence=sequence):
                if checkpointed:
                    # Autograd's thread has its own numbers, which may equal the main thread's.
                    self.sequences = count(nodes[0], 3)
                    self.layer(layer, tokens)
                self.matmul(tokens)
                self.matmul(tokens)
                with self.range("aten::sum", shapes=[[tokens, WIDTH]]):
                    self.launch("reduce_kernel", 3 * US, tokens)
        self.thread, self.sequences = 1, kept
        with (
            self.range("Optimizer.step#SGD.step", "annotation"),
            self.range("aten::add_", shapes=[[9], [9]]),
        ):
            self.launch("vectorized_elementwise_kernel<Add>", 2 * US)

    def steps(self, number, seen=None, work=None):
        """`work` takes the step's number."""
        for step in range(number):
            self.described = True if seen is None else step in seen and "sampled"
            with self.range("step", "annotation"):
                self.train() if work is None else work(step)
        return self

    def trace(self, device=H100, **more):
        tables = {**self.tables, "devices": [device]}
        frames = {
            name: pl.DataFrame(rows, infer_schema_length=None)
            for name, rows in tables.items()
            if rows
        }
        return gpuscope.from_frames(**frames | more)


def forward_flops(tokens=512, layers=6):
    return 2 * tokens * WIDTH * WIDTH * (layers + 4)


def step_flops(tokens=512, layers=6):
    return forward_flops(tokens, layers) + 2 * 2 * tokens * WIDTH * WIDTH * layers
