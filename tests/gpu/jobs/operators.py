"""Small seeded PyTorch jobs whose operators are known: `python operators.py JOB [flops]`.

The last line printed is JSON: the losses and what torch.compile did, or one step's FLOPs.
"""

import contextlib
import json
import sys
import time

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SHRINK = 1 if DEVICE == "cuda" else 8
VOCABULARY, WIDTH, HEADS, LAYERS = 8192 // SHRINK, 512 // SHRINK, 8, 3
BATCH, LENGTH, STEPS = 16 // SHRINK, 512 // SHRINK, 40


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.mix = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        wide = 4 * WIDTH
        self.mlp = nn.Sequential(nn.Linear(WIDTH, wide), nn.GELU(), nn.Linear(wide, WIDTH))

    def forward(self, x, cache=None):
        heads = self.qkv(self.norm1(x)).unflatten(2, (3, HEADS, -1))  # qkv
        query, key, value = heads.permute(2, 0, 3, 1, 4)
        if cache is not None:
            if cache:
                key, value = torch.cat([cache[0], key], 2), torch.cat([cache[1], value], 2)
            cache[:] = key, value
        causal = x.shape[1] > 1
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=causal)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(self.norm2(x))


class Transformer(nn.Module):
    def __init__(self, recomputes=False):
        super().__init__()
        self.recomputes = recomputes
        self.words = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, tokens, caches=(None,) * LAYERS):
        x = self.words(tokens)
        for block, cache in zip(self.blocks, caches, strict=True):
            x = checkpoint(block, x, use_reentrant=False) if self.recomputes else block(x, cache)
        return self.head(x)


def tokens(length=LENGTH):
    return torch.randint(VOCABULARY, (BATCH, length), device=DEVICE)


def training(model):
    optimizer = torch.optim.AdamW(model.to(DEVICE).parameters(), capturable=DEVICE == "cuda")

    def step(inputs, labels):
        optimizer.zero_grad()
        with torch.autocast(DEVICE, torch.bfloat16, cache_enabled=False):
            loss = functional.cross_entropy(model(inputs).flatten(0, -2), labels.flatten())
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def transformer(model=None):
    step, batch = training(Transformer() if model is None else model), tokens()
    return lambda: step(batch, batch)


def checkpointed():
    return transformer(Transformer(recomputes=True))


def compiled():
    return transformer(torch.compile(Transformer()))


def reduced():
    return transformer(torch.compile(Transformer(), mode="reduce-overhead"))


def partly_compiled():
    model = Transformer()
    model.blocks[1].compile()
    return transformer(model)


def profiled():
    return transformer()


def resnet():
    from torchvision.models import resnet18

    step = training(resnet18())
    images = torch.randn(64, 3, 224, 224, device=DEVICE)
    labels = torch.randint(1000, (64,), device=DEVICE)
    return lambda: step(images, labels)


def varying():
    step = training(Transformer())
    return lambda: step(*[tokens(LENGTH // 16 * int(torch.randint(4, 17, ())))] * 2)


def graph():
    step, side, captured = transformer(), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            step()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(captured):
        loss = step()
    return lambda: (captured.replay(), loss)[1]


def decoding():
    """Each request is a prefill, and then seven tokens."""
    model = Transformer().to(DEVICE, torch.bfloat16)

    @torch.inference_mode()
    def request():
        latest, caches = tokens(), [[] for _ in range(LAYERS)]
        for _ in range(8):
            latest = model(latest, caches)[:, -1:].argmax(-1)
            latest.tolist()
        return latest.sum()

    return request


def odd():
    """Inputs that have no plain shape, or no tensor at all."""

    def step():
        x = torch.ones(4, 4, device=DEVICE)
        torch.nested.nested_tensor([x, x[:2]]).relu()
        torch.sparse.mm(x.to_sparse(), x)
        torch.ones(1, 2, 1, 2, 1, 2, 3, device=DEVICE, dtype=torch.float16).sum((0, 6))
        functional.layer_norm(x, [4])
        torch.einsum("ij,jk", x, x)
        torch.vmap(torch.sin)(x)
        x.to(torch.float8_e4m3fn).t()
        torch.cat([x, x[:0], x[:1]])[:, torch.tensor([1])]
        return x.sum()

    return step


def main(name, flops=None):
    torch.manual_seed(0)
    step = globals()[name]()
    if flops:
        with FlopCounterMode(display=False) as counter:
            step()
        print(json.dumps({str(op): n for op, n in counter.get_flop_counts()["Global"].items()}))
        return
    losses, events = [], 0
    for index in range(STEPS):
        profiles = name == "profiled" and index in (1, 20)
        profile = torch.profiler.profile(record_shapes=True) if profiles else None
        with profile or contextlib.nullcontext():
            losses.append(step().item())
        events += sum(it.name == "aten::mm" for it in profile.events()) if profile else 0
        if "compiled" in name:
            # Windows then open and close after the compilation too.
            time.sleep(0.05)
    counters = torch._dynamo.utils.counters if "torch._dynamo" in sys.modules else {}
    compiles = {key: dict(counters.get(key, {})) for key in ("frames", "stats", "graph_break")}
    print(json.dumps({"losses": losses, "compiles": compiles, "profiled_matmuls": events}))


if __name__ == "__main__":
    main(*sys.argv[1:])
