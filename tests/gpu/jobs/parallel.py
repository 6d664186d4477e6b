"""Real NCCL ranks on one GPU, which NCCL allows when each claims a host of its own.

    parallel.py PREFIX MODE TENSOR STAGES DATA

With no RANK it spawns its ranks, and they make their groups by splitting the world's. The job
writes PREFIX.ready, waits for PREFIX.go, and writes PREFIX.stopped as the fault in MODE strikes.
"""

import json
import os
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

PREFIX, MODE = sys.argv[1:3]
TENSOR, STAGES, DATA = map(int, sys.argv[3:])
SIZE, STEPS, LATE_S = TENSOR * STAGES * DATA, 16, 0.06


def own_group(rank, grid, axis):
    rows = grid.movedim(axis, -1).flatten(end_dim=-2).tolist()
    groups = [(ranks, dist.new_group(ranks)) for ranks in rows if len(ranks) > 1]
    return next((group for ranks, group in groups if rank in ranks), None)


def load_batch(seconds):
    time.sleep(seconds)  # sleep


def main(rank):
    signal.alarm(120)
    os.environ["NCCL_HOSTID"] = f"host{rank}"
    eager = {} if "RANK" in os.environ else {"device_id": torch.device("cuda", 0)}
    dist.init_process_group("nccl", rank=rank, world_size=SIZE, **eager)
    grid = torch.arange(SIZE).view(STAGES, DATA, TENSOR)
    pipeline, data, tensor = (own_group(rank, grid, axis) for axis in range(3))
    stage, stride = rank // (DATA * TENSOR), DATA * TENSOR
    model = torch.nn.Sequential(*[torch.nn.Linear(256, 256) for _ in range(2)]).cuda()
    # Making one takes seconds of imports, and a hang needs none.
    optimizer = torch.optim.SGD(model.parameters(), 1e-3) if MODE == "late" else None

    def step(pause_s=0.001, rows=64):
        load_batch(pause_s)
        x = torch.randn(rows, 256, device="cuda")
        if stage > 0:
            dist.recv(x, rank - stride, pipeline)
        for layer in model:
            x = layer(x)
            dist.all_reduce(x.detach(), group=tensor)  # tensor
        if stage < STAGES - 1:
            dist.send(x.detach(), rank + stride, pipeline)
        loss = x.square().mean()
        loss.backward()
        for layer in model if data else ():
            dist.all_reduce(layer.weight.grad, group=data)
        dist.all_reduce(loss.detach())
        if optimizer:
            optimizer.step()
        model.zero_grad()
        torch.cuda.synchronize()

    step()
    if MODE == "graph":
        x, graph = torch.ones(64, 256, device="cuda"), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            dist.all_reduce(x * 2, group=tensor)
            dist.all_reduce(x[:32] * 2, group=data)

        def step(pause_s=0.001):
            load_batch(pause_s)
            graph.replay()
            torch.cuda.synchronize()

    Path(f"{PREFIX}.ready").touch()
    while not Path(f"{PREFIX}.go").exists():
        time.sleep(0.02)
    if MODE == "timeout":
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=7), tensor)
    for _ in range(4):
        step()
    if MODE == "late":
        times = [time.time_ns()]
        for pause_s in (0.001, 0.001 + LATE_S * (rank == 2)):
            for _ in range(STEPS):
                step(pause_s)
            times.append(time.time_ns())
        if rank == 0:
            print(json.dumps({"even": times[:2], "late": times[1:]}), flush=True)
    elif rank == SIZE - 1:
        Path(f"{PREFIX}.stopped").touch()
        if MODE == "dead":
            os.kill(os.getpid(), signal.SIGKILL)
        step(rows=32) if MODE == "mismatch" else step(pause_s=100)
    else:
        step()
    dist.destroy_process_group()


if __name__ == "__main__":
    if "RANK" in os.environ:
        main(int(os.environ["RANK"]))
    else:
        torch.multiprocessing.spawn(main, nprocs=SIZE)
