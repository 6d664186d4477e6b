"""A short training run. With --slow, its one `erfinv` kernel has a tenth more to do."""

import argparse
import contextlib
import fcntl

import torch
from torch import nn

import gpuscope


def transformer():
    layer = nn.TransformerEncoderLayer(1024, 16, 4096, batch_first=True, device="cuda")
    return nn.TransformerEncoder(layer, 4), (16, 512, 1024)


def convolutions():
    def block():
        return nn.Conv2d(64, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU()

    return nn.Sequential(*(part for _ in range(6) for part in block())).cuda(), (64, 64, 96, 96)


def launch_bound():
    layers = [part for _ in range(20) for part in (nn.Linear(64, 64), nn.ReLU())]
    return nn.Sequential(*layers).cuda(), (32, 64)


def main():
    models = {model.__name__: model for model in (transformer, convolutions, launch_bound)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=models)
    parser.add_argument("steps", type=int)
    parser.add_argument("turn", type=argparse.FileType("w"), help="locked while the GPU is in use")
    parser.add_argument("--slow", action="store_true")
    parser.add_argument("--kineto", metavar="PATH", help="write a trace with PyTorch's profiler")
    args = parser.parse_args()
    # The first optimizer imports much of PyTorch, which need not wait for the GPU.
    torch.optim.AdamW([torch.zeros(1)])
    fcntl.flock(args.turn, fcntl.LOCK_EX)

    model, shape = models[args.model]()
    optimizer = torch.optim.AdamW(model.parameters())
    noise = torch.zeros(44_000_000, device="cuda")[: 44_000_000 if args.slow else 40_000_000]
    with torch.profiler.profile() if args.kineto else contextlib.nullcontext() as profile:
        for _ in range(args.steps):
            with gpuscope.range("data"):
                noise.erfinv_()
                batch = torch.randn(shape, device="cuda")
            with gpuscope.range("forward"), torch.autocast("cuda", torch.bfloat16):
                loss = model(batch).float().square().mean()
            with gpuscope.range("backward"):
                loss.backward()
            with gpuscope.range("optimizer"):
                optimizer.step()
                optimizer.zero_grad()
            loss.item()
    if args.kineto:
        profile.export_chrome_trace(args.kineto)


if __name__ == "__main__":
    main()
