"""Small training jobs with one fault each, and the same jobs mended.

    python benches/workloads/advice.py FOLDER [JOB ...]

Records each job into FOLDER/JOB.bin, and writes their median step times to FOLDER/steps.json.
The jobs start up side by side, and then take their steps one job at a time.
"""

import argparse
import json
import math
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional


@dataclass(frozen=True)
class Job:
    model: str = "transformer"
    batch: int = 16
    length: int = 1024
    width: int = 1024
    hidden: int = 4096
    heads: int = 16
    vocabulary: int = 16384
    causal: bool = True
    fused_attention: bool = True
    written_out: str = ""
    compiled: bool = False
    optimizer: str = "fused"
    precision: str = "bf16"
    channels_last: bool = True


DECODER = Job()
ENCODER = Job(batch=64, length=256, width=768, hidden=3072, heads=12, vocabulary=1024, causal=False)
GPT = Job(batch=8, width=768, hidden=3072, heads=12, vocabulary=50304)
SMALL_BATCH = Job(batch=4, width=2048, hidden=8192)
RESNET = Job("resnet", batch=128, length=224)
VGG = Job("vgg", batch=64, length=224)
JOBS = {
    "decoder": DECODER,
    "decoder-attention": replace(DECODER, fused_attention=False),
    "decoder-norm": replace(DECODER, written_out="norm"),
    "decoder-norm-compiled": replace(DECODER, written_out="norm", compiled=True),
    "encoder": ENCODER,
    "encoder-attention": replace(ENCODER, fused_attention=False),
    "encoder-unaligned": replace(ENCODER, hidden=3070),
    "encoder-gelu": replace(ENCODER, written_out="gelu"),
    "encoder-gelu-compiled": replace(ENCODER, written_out="gelu", compiled=True),
    "encoder-fp32": replace(ENCODER, precision="fp32"),
    "encoder-tf32": replace(ENCODER, precision="tf32"),
    "gpt": GPT,
    "gpt-unaligned": replace(GPT, vocabulary=50257),
    "wide": SMALL_BATCH,
    "wide-foreach": replace(SMALL_BATCH, optimizer="foreach"),
    "wide-loop": replace(SMALL_BATCH, optimizer="loop"),
    "resnet": RESNET,
    "resnet-nchw": replace(RESNET, channels_last=False),
    "vgg": VGG,
    "vgg-nchw": replace(VGG, channels_last=False),
}


class Gelu(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x.pow(3))))


class RmsNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        variance = x.pow(2).mean(-1, keepdim=True)
        return self.weight * (x * torch.rsqrt(variance + 1e-6))


class Attention(nn.Module):
    def __init__(self, job: Job) -> None:
        super().__init__()
        self.job = job
        self.qkv, self.out = nn.Linear(job.width, 3 * job.width), nn.Linear(job.width, job.width)
        self.register_buffer("future", torch.ones(job.length, job.length).triu(1).bool())

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = self.qkv(x).unflatten(2, (3, self.job.heads, -1)).permute(2, 0, 3, 1, 4)
        if self.job.fused_attention:
            x = functional.scaled_dot_product_attention(
                query, key, value, is_causal=self.job.causal
            )
        else:
            scores = query @ key.transpose(2, 3) / math.sqrt(query.shape[-1])
            if self.job.causal:
                scores = scores.masked_fill(self.future, -math.inf)
            x = scores.softmax(-1) @ value
        return self.out(x.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, job: Job) -> None:
        super().__init__()
        norm = RmsNorm if job.written_out == "norm" else nn.LayerNorm
        self.norm1, self.attention, self.norm2 = norm(job.width), Attention(job), norm(job.width)
        self.up, self.down = nn.Linear(job.width, job.hidden), nn.Linear(job.hidden, job.width)
        self.act = Gelu() if job.written_out == "gelu" else nn.GELU("tanh")

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x + self.attention(self.norm1(x))
        return x + self.down(self.act(self.up(self.norm2(x))))


class Transformer(nn.Module):
    def __init__(self, job: Job) -> None:
        super().__init__()
        self.embedding = nn.Embedding(job.vocabulary, job.width)
        self.blocks = nn.Sequential(*(Block(job) for _ in range(4)))
        self.norm = nn.LayerNorm(job.width)
        self.head = nn.Linear(job.width, job.vocabulary, bias=False)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.norm(self.blocks(self.embedding(tokens)))).flatten(0, 1)


class Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(width, width, 3, 1, 1, bias=False), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = nn.Conv2d(width, width, 3, 1, 1, bias=False), nn.BatchNorm2d(width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (x + self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))).relu_()


def convolutional(job: Job) -> nn.Module:
    layers: list[nn.Module] = [nn.Conv2d(3, 64, 4, 2 if job.model == "vgg" else 4)]
    for width in (64, 128, 256, 512):
        for _ in range(2):
            plain = [nn.Conv2d(width, width, 3, 1, 1, bias=False), nn.ReLU(inplace=True)]
            layers += plain if job.model == "vgg" else [Residual(width)]
        layers.append(nn.Conv2d(width, 2 * width, 3, 2, 1, bias=False))
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(1024, 1000))


def build(job: Job, device: str) -> tuple[nn.Module, torch.optim.Optimizer, list[torch.Tensor]]:
    """A model, its optimizer, and a batch of inputs and labels."""
    torch.manual_seed(0)
    torch.set_float32_matmul_precision("high" if job.precision == "tf32" else "highest")
    with torch.device(device):
        if job.model == "transformer":
            model: nn.Module = Transformer(job)
            inputs = torch.randint(job.vocabulary, (job.batch, job.length))
            labels = inputs.roll(-1, 1).flatten()
        else:
            layout = torch.channels_last if job.channels_last else torch.contiguous_format
            model = convolutional(job).to(memory_format=layout)
            inputs = torch.randn(job.batch, 3, job.length, job.length).to(memory_format=layout)
            labels = torch.randint(1000, (job.batch,))
    for module in model.modules():
        if job.compiled and isinstance(module, Gelu | RmsNorm):
            module.compile(backend="inductor" if device == "cuda" else "eager")
    how = {"fused": {"fused": True}, "foreach": {}, "loop": {"foreach": False}}[job.optimizer]
    return model, torch.optim.AdamW(model.parameters(), lr=1e-5, **how), [inputs, labels]


def train(job: Job, device: str, seconds: float) -> None:
    model, optimizer, (inputs, labels) = build(job, device)

    def gradients() -> None:
        with torch.autocast(device, torch.bfloat16, enabled=job.precision == "bf16"):
            loss = functional.cross_entropy(model(inputs), labels)
        loss.backward()

    gradients()
    optimizer.zero_grad()
    torch.cuda.empty_cache()
    print("ready", flush=True)
    input()
    ends = [time.perf_counter()]
    while len(ends) < 4 or ends[-1] - ends[1] < seconds:
        gradients()
        optimizer.step()
        optimizer.zero_grad()
        getattr(torch, device).synchronize()
        ends.append(time.perf_counter())
    print(statistics.median(ends[at] - ends[at - 1] for at in range(1, len(ends))), flush=True)


def main(jobs: Mapping[str, Job], train: Callable[..., None], description: str | None) -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("folder", type=Path)
    parser.add_argument("jobs", nargs="*", default=list(jobs), metavar="JOB")
    parser.add_argument("--seconds", type=float, default=2.0, help="of steps, for each job")
    parser.add_argument("--cpu", action="store_true", help="try the script out, with tiny jobs")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        job = jobs[args.jobs[0]]
        if args.cpu:
            job = replace(job, batch=2, length=32, width=48, hidden=64, vocabulary=64)
        input()
        train(job, "cpu" if args.cpu else "cuda", args.seconds)
        return
    args.folder.mkdir(parents=True, exist_ok=True)
    children = {}
    for name in args.jobs:
        record = [sys.executable, "-m", "gpuscope", "record", "-o", f"{args.folder / name}.bin"]
        child = [sys.executable, sys.argv[0], ".", name, "--child", f"--seconds={args.seconds}"]
        command = [*child, "--cpu"] if args.cpu else [*record, "--", *child]
        children[name] = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )

    def warm_up(name: str) -> bool:
        print(file=children[name].stdin, flush=True)
        return "ready\n" in children[name].stdout

    # All their activations at once would not fit.
    with ThreadPoolExecutor(6) as pool:
        order = sorted(children, key=lambda name: "compiled" not in name)
        ready = list(compress(order, pool.map(warm_up, order)))
    steps = {}
    for name in ready:
        print(file=children[name].stdin, flush=True)
        if reply := children[name].stdout.readline():
            steps[name] = float(reply)
            print(f"{name:<24} {1e3 * steps[name]:8.2f} ms a step", flush=True)
            (args.folder / "steps.json").write_text(json.dumps(steps, indent=1))
    if failed := [name for name, each in children.items() if each.wait()]:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main(JOBS, train, __doc__)
