"""Small made-up jobs, on a GPU like the A100."""

import polars as pl

import gpuscope

US, MS, MIB = 1000, 1_000_000, 1 << 20
A100 = {
    "device": 0,
    "name": "Test GPU",
    "compute_major": 8,
    "compute_minor": 0,
    "sm_count": 108,
    "bandwidth_bytes_per_s": 2 * 10**12,
    "max_sm_clock_mhz": 1410,
}
SHAPE = {"grid_x": 100_000, "block_x": 256, "registers": 32, "shared_memory_bytes": 0}
METRICS = {
    "ns": "gpu__time_duration.sum",
    "read": "dram__bytes_read.sum",
    "written": "dram__bytes_write.sum",
    "l2": "lts__t_bytes_equiv_l1sectormiss_pipe_lsu_mem_global_op_ld.sum",
    "host_sectors": "lts__t_sectors_srcunit_tex_aperture_sysmem_op_read.sum",
    "achieved": "sm__warps_active.avg.pct_of_peak_sustained_active",
    "tensor": "sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_elapsed",
    **{
        letter + operation: f"smsp__sass_thread_inst_executed_op_{letter}{operation}_pred_on.sum"
        for letter in "dfh"
        for operation in ("add", "mul", "fma")
    },
}


class Job:
    """One thread and one stream. Work starts 5 µs after its call, or 1 µs after earlier work."""

    def __init__(self):
        self.now = self.gpu_free = 0
        self.tables = {name: [] for name in ("kernels", "copies", "api_calls", "counters")}

    def work(self, ns):
        self.now += ns

    def call(self, name, end_ns):
        number = len(self.tables["api_calls"])
        row = {"start_ns": self.now, "end_ns": end_ns, "name": name, "correlation": number}
        self.tables["api_calls"].append(row | {"thread": 1})
        self.now = end_ns

    def submit(self, table, call, ns, blocks, row):
        start = max(self.now + 5 * US, self.gpu_free + US)
        self.gpu_free = start + ns
        row |= {"start_ns": start, "end_ns": start + ns, "device": 0}
        self.tables[table].append(row | {"correlation": len(self.tables["api_calls"])})
        self.call(call, self.gpu_free + US if blocks else self.now + 3 * US)

    def launch(self, ns, name="step", **shape):
        self.submit("kernels", "cudaLaunchKernel", ns, False, SHAPE | shape | {"name": name})

    def copy(self, kind, size, bytes_per_ns=10, pageable=True):
        row = {"kind": kind, "size_bytes": size, "pageable": pageable}
        self.submit("copies", "cudaMemcpyAsync", US + size // bytes_per_ns, pageable, row)

    def sync(self):
        self.call("cudaStreamSynchronize", max(self.now, self.gpu_free) + 2 * US)

    def count(self, name="step", **values):
        launch = len(self.tables["counters"])
        for key, value in values.items():
            row = {"launch": launch, "name": name, "metric": METRICS.get(key, key), "device": 0}
            self.tables["counters"].append(row | {"value": float(value)})

    def trace(self, without=(), **more):
        tables = {**self.tables, "devices": [A100]}
        tables = {name: pl.DataFrame(rows) for name, rows in tables.items() if rows}
        tables = {name: frame.drop(without, strict=False) for name, frame in tables.items()}
        return gpuscope.from_frames(**tables | more)
