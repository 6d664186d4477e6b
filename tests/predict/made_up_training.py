"""The allocations of a small transformer's training, as PyTorch makes them."""

import polars as pl

import gpuscope

TORCH = "/env/site-packages/torch"
WIDTH, VOCABULARY = 1024, 8192


class Training:
    """Sizes are multiples of 512, so the peak of the requests is `peak_bytes` but for a little."""

    def __init__(self, batch, length=256, *, layers=4, steps=3, checkpoint=False, **more):
        self.events, self.stacks, self.live, self.peak_bytes = [], {}, {}, 0
        self.script = more.get("script", "/home/train.py")
        self.workspace = more.get("workspace", lambda batch: 0)
        self.batch, self.tokens, self.scores = batch, 4 * batch * length, 64 * batch * length**2
        weight = 4 * WIDTH * WIDTH
        setup = [(f"{TORCH}/nn/modules/module.py", "_apply", 900)]
        weights = [self.take(weight, 5, setup) for _ in range(layers)]
        wrapper = [(f"{TORCH}/utils/checkpoint.py", "checkpoint", 500)] * checkpoint
        for step in range(steps):
            chain = [self.take(self.tokens * WIDTH, 8, [("/home/model.py", "forward", 30)])]
            saved = []
            for _ in weights:
                *inner, output = self.block(8, wrapper)
                chain.append(output)
                saved.append(self.give(*inner) if checkpoint else inner)
            logits = self.take(self.tokens * VOCABULARY, 8, [("/home/model.py", "forward", 33)])
            loss = [(f"{TORCH}/nn/functional.py", "cross_entropy", 3000)]
            probabilities = self.take(self.tokens * VOCABULARY, 9, loss)
            self.give(logits)
            backward = [(f"{TORCH}/autograd/graph.py", "_engine_run_backward", 800)]
            flowing, gradients = self.take(self.tokens * VOCABULARY, 10, backward), []
            self.give(probabilities)
            for inner in reversed(saved):
                previous, flowing = flowing, self.take(self.tokens * WIDTH, 10, backward)
                self.give(previous, chain.pop())
                inner = inner or self.block(10, backward)
                gradients.append(self.take(weight, 10, backward))
                if size := self.workspace(batch):
                    self.give(self.take(size, 10, backward))
                self.give(*reversed(inner))
            self.give(flowing, *chain)
            for _ in weights if step == 0 else ():
                self.take(weight, 11, [(f"{TORCH}/optim/adam.py", "_init_group", 170)])
            update = [(f"{TORCH}/optim/adam.py", "_multi_tensor_adam", 700)]
            self.give(*[self.take(weight, 11, update) for _ in weights], *gradients)

    def block(self, line, outer=()):
        sizes = self.scores, self.tokens * WIDTH * 4, self.tokens * WIDTH
        outer = [*outer, ("/home/model.py", "forward", 32)]
        return [
            self.take(size, line, [*outer, ("/home/model.py", "forward", 10 + at)])
            for at, size in enumerate(sizes)
        ]

    def take(self, size, line, frames):
        stack = self.stacks.setdefault(((self.script, "main", line), *frames), len(self.stacks))
        address = (len(self.events) + 1) << 40
        self.events.append(("alloc", address, size, stack))
        self.live[address] = size
        self.peak_bytes = max(self.peak_bytes, sum(self.live.values()))
        return address

    def give(self, *addresses):
        self.events += [("free", address, self.live.pop(address), None) for address in addresses]

    def trace(self, fails_at=None, **tables):
        events = self.events
        if fails_at is not None:
            events = [*events[:fails_at], ("oom", *events[fails_at][1:])]
        events = pl.DataFrame(events, ["action", "address", "size_bytes", "stack"], orient="row")
        frames = [
            (stack, depth, *frame)
            for frames, stack in self.stacks.items()
            for depth, frame in enumerate(reversed(frames))
        ]
        return gpuscope.from_frames(
            memory_events=events.with_columns(
                time_ns=pl.int_range(pl.len()) * 1000,
                requested_bytes="size_bytes",
                layer=pl.lit("pytorch"),
                device=0,
            ),
            stacks=pl.DataFrame(
                frames, ["stack", "depth", "file", "function", "line"], orient="row"
            ),
            **tables,
        )
