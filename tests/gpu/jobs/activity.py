"""A second of matmuls, and one of additions, each in a range of that name."""

import time

import torch

square = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
for name, operator in {"matmul": torch.mm, "add": torch.add}.items():
    operator(square, square)
    time.sleep(0.5)
    with torch.cuda.nvtx.range(name):
        end = time.monotonic() + 1.2
        while time.monotonic() < end:
            for _ in range(20):
                operator(square, square)
            torch.cuda.synchronize()
