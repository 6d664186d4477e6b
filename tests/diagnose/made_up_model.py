"""Made-up PyTorch jobs, on an A100: 312 TFLOP/s in 16 bits, and 2 TB/s."""

import json
import math
from contextlib import contextmanager

import polars as pl
from made_up import A100, US, Job

BF16 = "bfloat16"


class Model(Job):
    def __init__(self):
        super().__init__()
        self.tables["ranges"] = []

    @contextmanager
    def inside(self, name, kind="module", **more):
        row = {"start_ns": self.now, "name": name, "kind": kind, "thread": 1, "shapes": None}
        self.tables["ranges"].append(row := row | {"dtypes": None} | more)
        self.work(US)
        yield
        self.work(US)
        row["end_ns"] = self.now

    def operator(self, name, shapes, kernels, dtype=BF16):
        """`kernels` has the nanoseconds of each."""
        dtypes = ",".join(dtype if shape else "" for shape in shapes)
        text = json.dumps(shapes, separators=(",", ":"))
        with self.inside(f"aten::{name}", "operator", shapes=text, dtypes=dtypes):
            for kernel, ns in kernels.items():
                self.launch(round(ns), kernel)

    def matmul(self, m, n, k, tflops=200, kernel="ampere_bf16_s16816gemm", batch=None, dtype=BF16):
        shapes = [[m, k], [k, n]] if batch is None else [[batch, m, k], [batch, k, n]]
        ns = 2 * m * n * k * (batch or 1) / tflops / 1e3
        self.operator("bmm" if batch else "mm", shapes, {kernel: ns}, dtype)

    def stream(self, name, shape, inputs=1):
        """An operator on 16-bit tensors that moves its bytes at 1.7 TB/s."""
        ns = 2 * math.prod(shape) * (inputs + 1) / 1700
        kind = "softmax_warp_forward" if "softmax" in name else "vectorized_elementwise_kernel"
        self.operator(name, [shape] * inputs, {f"at::native::{kind}<{name}>": ns})


def trained(step, steps=8):
    """A job whose every step has a healthy layer, and then what `step` does."""
    job = Model()
    for _ in range(steps):
        with job.inside("step", "annotation"):
            with job.inside("Net"), job.inside("Net.body"):
                job.matmul(8192, 4096, 4096)
            step(job)
            job.sync()
    ranges = pl.DataFrame(job.tables.pop("ranges"), infer_schema_length=None)
    return job.trace(
        ranges=ranges, devices=pl.DataFrame([A100 | {"name": "NVIDIA A100-SXM4-80GB"}])
    )
