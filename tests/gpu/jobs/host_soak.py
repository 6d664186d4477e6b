"""Trains for some seconds among forks, loader workers, short-lived threads and code, and signals.

It prints the loss of every step.
"""

import json
import os
import signal
import sys
import threading
import time

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1))
optimizer = torch.optim.Adam(model.to(DEVICE).parameters())
data = torch.utils.data.TensorDataset(torch.randn(512, 32), torch.randn(512, 1))
counts = dict.fromkeys(["signals", "forks", "threads"], 0)


def nested(depth):
    yield from nested(depth - 1) if depth else range(50)


def visit(number):
    scope = {"torch": torch, "nested": nested, "device": DEVICE}
    exec(f"def made(): return torch.full((4,), sum(nested({number % 300})), device=device)", scope)
    for _ in range(1 + number % 7 * 10):
        scope["made"]().sum().item()


def count_signal(*_):
    counts["signals"] += 1


signal.signal(signal.SIGALRM, count_signal)
signal.setitimer(signal.ITIMER_REAL, 0.003, 0.003)
losses, deadline = [], time.monotonic() + float(sys.argv[1])
while time.monotonic() < deadline:
    for x, y in torch.utils.data.DataLoader(data, 32, shuffle=True, num_workers=2):
        threads = [threading.Thread(target=visit, args=[len(losses) + n]) for n in range(2)]
        for thread in threads:
            thread.start()
        loss = (model(x.to(DEVICE)) - y.to(DEVICE)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        if len(losses) % 4 == 0:
            if (child := os.fork()) == 0:
                os._exit(7)
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
            counts["forks"] += 1
        for thread in threads:
            thread.join()
        counts["threads"] += len(threads)
signal.setitimer(signal.ITIMER_REAL, 0)
print(json.dumps({"losses": losses, **counts}))
