"""Small jobs, chosen by name. Each prints what it knows of itself as a line of JSON."""

import json
import os
import sys
import time

import gpuscope.recording as gpuscope


def training_step():
    import torch

    torch.manual_seed(0)
    model = torch.nn.TransformerEncoderLayer(256, 4, batch_first=True).cuda()
    convolution = torch.nn.Conv1d(64, 64, 3, padding=1).cuda()
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(convolution(torch.randn(8, 64, 256, device="cuda"))).float().mean()
        loss.backward()
        optimizer.step()
        torch.cuda.synchronize()

    return step


def sines(count):
    import torch

    data = torch.empty(1024, device="cuda")
    for _ in range(count):
        data.sin_()


def eager():
    import torch

    step = training_step()
    for _ in range(20):
        with gpuscope.range("step"), torch.cuda.nvtx.range("nvtx step"):
            step()
    return {"peak_reserved_bytes": torch.cuda.max_memory_reserved()}


def energy():
    import pynvml
    import torch

    pynvml.nvmlInit()
    matrix = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
    board = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(0).uuid}")
    matrix @ matrix
    torch.cuda.synchronize()
    with gpuscope.record(sys.argv[2]):
        before = pynvml.nvmlDeviceGetTotalEnergyConsumption(board)
        for _ in range(4000):
            matrix @ matrix
        torch.cuda.synchronize()
    return {"energy_j": (pynvml.nvmlDeviceGetTotalEnergyConsumption(board) - before) / 1000}


def compiled():
    import torch

    function = torch.compile(lambda data: (data.sin() + 1).relu())
    for _ in range(7):
        function(torch.empty(4096, device="cuda"))
    torch.cuda.synchronize()


def graphs():
    import torch

    data, graph = torch.empty(1024, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        data.sin_().sin_()
        # Long enough for the collector's threads to act in the middle of a capture.
        time.sleep(1)
    for _ in range(11):
        graph.replay()
    torch.cuda.synchronize()


def loader():
    import torch

    sines(1)
    samples = torch.utils.data.TensorDataset(torch.zeros(64, 8))
    for (batch,) in torch.utils.data.DataLoader(samples, 8, num_workers=3, pin_memory=True):
        batch.cuda(non_blocking=True).sin_()
    torch.cuda.synchronize()


def distributed():
    import torch

    torch.distributed.init_process_group("gloo")
    sines(10 + torch.distributed.get_rank())
    torch.distributed.all_reduce(torch.ones(4, device="cuda"))
    torch.distributed.destroy_process_group()


def forked():
    import multiprocessing

    import torch  # noqa: F401

    workers = [multiprocessing.get_context("fork").Process(target=sines, args=[n]) for n in (3, 4)]
    for action in ("start", "join"):
        for worker in workers:
            getattr(worker, action)()


def hard_exit():
    sines(13)
    os._exit(5)


def out_of_memory():
    import torch

    sines(13)
    torch.empty(1 << 42, dtype=torch.uint8, device="cuda")


def profile_sines(count):
    import torch

    with torch.profiler.profile() as profile:
        sines(count)
        torch.cuda.synchronize()
    names = [event.name for event in profile.events()]
    return {
        "kernels": sum("sin_kernel" in name for name in names),
        "launches": names.count("cudaLaunchKernel"),
    }


def profiler():
    sines(5)
    return profile_sines(9)


def blocks():
    """Records twice, then runs PyTorch's profiler, then records again."""
    import torch

    def block(name):
        with gpuscope.record(f"{sys.argv[2]}-{name}.bin"), gpuscope.range(name):
            torch.cuda._sleep(200_000_000)
            sines(6)
        sines(1)

    block("first")
    block("second")
    result = profile_sines(9)
    block("third")
    return result


def jax():
    import jax

    function = jax.jit(lambda data: jax.numpy.sin(data) + 1)
    data = jax.numpy.ones(4096)
    for _ in range(12):
        function(data).block_until_ready()


def jax_profiler():
    import tempfile
    from pathlib import Path

    from jax import profiler

    jax()
    with tempfile.TemporaryDirectory() as folder:
        with profiler.trace(folder):
            jax()
        return {"has_kernels": b"kernel_details" in next(Path(folder).rglob("*.pb")).read_bytes()}


def cupy():
    import cupy

    data = cupy.empty(1 << 20, "float32")
    for _ in range(12):
        cupy.sin(data, out=data)
    cupy.cuda.Device().synchronize()


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]]()))
