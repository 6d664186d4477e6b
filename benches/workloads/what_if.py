"""Training jobs that wait for their host or for a rank, and the same jobs mended.

    python benches/workloads/what_if.py FOLDER [JOB ...]

Records each job into FOLDER/JOB.bin, and writes their mean step times to FOLDER/steps.json.
A name is a model and its faults. Nothing waits for the GPU between steps unless that is the fault.
"""

import os
import subprocess
import sys
import time
from dataclasses import asdict, dataclass, replace

import advice
import torch
from torch import distributed
from torch.nn import functional


@dataclass(frozen=True)
class Job(advice.Job):
    graph: bool = False
    syncs: bool = False
    workers: int | None = None
    """Of the data loader, if there is one."""
    late_s: float | None = None
    """How late the second of two ranks is, if there are two."""


SMALL = Job(batch=8, length=128, width=256, hidden=1024, heads=4, vocabulary=1024)
# Large enough to keep the GPU busy, since a host's speed differs by a fifth from run to run.
MEDIUM = Job(batch=24, length=1024, width=768, hidden=3072, heads=12, vocabulary=8192)
RESNET = Job(**asdict(advice.RESNET) | {"batch": 16})
JOBS = {
    "small-graph": replace(SMALL, graph=True),
    "small": SMALL,
    "small-loop": replace(SMALL, optimizer="loop"),
    "resnet-graph": replace(RESNET, graph=True),
    "resnet": RESNET,
    "medium": MEDIUM,
    "medium-foreach": replace(MEDIUM, optimizer="foreach"),
    "medium-syncs": replace(MEDIUM, syncs=True),
    "medium-workers": replace(MEDIUM, workers=4),
    "medium-loader": replace(MEDIUM, workers=0),
    "medium-all": replace(MEDIUM, workers=0, syncs=True, optimizer="foreach"),
    # These share the GPU, so larger ones would slow each other once both are on time.
    "ranks": replace(SMALL, late_s=0),
    "ranks-late": replace(SMALL, late_s=0.06),
}
LOADING_S = 0.02


class Batches(torch.utils.data.Dataset):
    def __init__(self, batch: list[torch.Tensor]) -> None:
        self.batch = [tensor.cpu() for tensor in batch]

    def __len__(self) -> int:
        return 100_000

    def __getitem__(self, index: int) -> list[torch.Tensor]:
        time.sleep(LOADING_S)
        return [tensor.clone() for tensor in self.batch]


def join_ranks(device: str) -> int:
    """NCCL lets two ranks share a GPU when each claims a host of its own."""
    rank = int(os.environ.setdefault("RANK", "0"))
    store = os.environ.setdefault("RANKS_STORE", f"file:///tmp/what-if-{os.getpid()}")
    os.environ.update(WORLD_SIZE="2", NCCL_HOSTID=f"host{rank}", NCCL_SOCKET_IFNAME="lo")
    os.environ.update(NCCL_IB_DISABLE="1", NCCL_NVLS_ENABLE="0")
    if rank == 0:
        env = os.environ | {"RANK": "1"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL}
        other = subprocess.Popen([sys.executable, *sys.argv], env=env, text=True, **pipes)
        print(file=other.stdin, flush=True)
    backend = "nccl" if device == "cuda" else "gloo"
    distributed.init_process_group(backend, store, rank=rank, world_size=2)
    return rank


def train(job: Job, device: str, seconds: float) -> None:
    rank = 0 if job.late_s is None else join_ranks(device)
    model, optimizer, batch = advice.build(job, device)
    optimizer.param_groups[0]["capturable"] = job.graph and device == "cuda"
    if job.workers is not None:
        loader = torch.utils.data.DataLoader(
            Batches(batch), None, num_workers=job.workers, pin_memory=device == "cuda"
        )
        batches = iter(loader)

    def step() -> None:
        if job.workers is not None:
            for tensor, loaded in zip(batch, next(batches), strict=True):
                tensor.copy_(loaded, non_blocking=True)
        if rank:
            time.sleep(job.late_s)
        optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16, cache_enabled=False):
            loss = functional.cross_entropy(model(batch[0]), batch[1])
        loss.backward()
        if job.late_s is not None:
            distributed.all_reduce(model.head.weight.grad)
        norms = [parameter.grad.norm() for parameter in model.parameters()]
        if job.syncs:
            norms = [norm.item() for norm in norms]
        optimizer.step()
        if job.late_s is not None:
            loss.item()

    wait = getattr(torch, device).synchronize
    if job.graph and device == "cuda":
        side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        wait()
        with torch.cuda.stream(side):
            for _ in range(3):
                step()
        optimizer.zero_grad()
        with torch.cuda.graph(graph, stream=side):
            step()
        step = graph.replay
    step()
    wait()
    if rank == 0:
        print("ready", flush=True)
        input()
    if job.late_s is not None:
        # The other rank waits on its host, so that the GPU stays free for other jobs.
        store = distributed.distributed_c10d._get_default_store()
        store.wait(["go"]) if rank else store.set("go", "")
    # The first steps of a recording are described, which slows them.
    for _ in range(8):
        step()
    wait()
    start, count = time.perf_counter(), 0
    while time.perf_counter() - start < seconds if job.late_s is None else count < 20 * seconds:
        step()
        count += 1
    wait()
    print((time.perf_counter() - start) / count, flush=True)
    if job.late_s is not None:
        distributed.destroy_process_group()
        if rank == 0:
            os.wait()


if __name__ == "__main__":
    advice.main(JOBS, train, __doc__)
