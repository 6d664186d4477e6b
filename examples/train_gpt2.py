"""Trains GPT-2 (124 million parameters) on random tokens. It made gpt2-train.bin:

    gpuscope record -o gpt2-train.bin -- python train_gpt2.py

The ranges are optional. Without them, the script needs only PyTorch.
"""

import time

import torch
from torch import nn
from torch.nn import functional

import gpuscope

VOCABULARY, CONTEXT, WIDTH, HEADS, LAYERS = 50257, 1024, 768, 12, 12
BATCH, STEPS = 16, 120


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.before_attention, self.before_mlp = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.mix = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.widen, self.narrow = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        heads = self.qkv(self.before_attention(x)).unflatten(2, (3, HEADS, -1))
        query, key, value = heads.permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        hidden = functional.gelu(self.widen(self.before_mlp(x)), approximate="tanh")
        return x + self.narrow(hidden)


class GPT2(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Parameter(0.01 * torch.randn(CONTEXT, WIDTH))
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.words.weight = self.head.weight

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.blocks(self.words(tokens) + self.positions)
        return self.head(self.norm(x))


def main() -> None:
    torch.manual_seed(0)
    model = GPT2().cuda()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)
    for step in range(STEPS):
        start = time.perf_counter()
        with gpuscope.range("data"):
            tokens = torch.randint(VOCABULARY, (BATCH, CONTEXT + 1)).cuda()
        with gpuscope.range("forward"), torch.autocast("cuda", torch.bfloat16):
            logits = model(tokens[:, :-1])
            loss = functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
        with gpuscope.range("backward"):
            loss.backward()
        with gpuscope.range("optimizer"):
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        print(f"step {step}: loss {loss.item():.3f}, {1e3 * (time.perf_counter() - start):.2f} ms")


if __name__ == "__main__":
    main()
