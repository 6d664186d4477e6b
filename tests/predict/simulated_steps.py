"""Runs a made-up program on simulated hosts and GPUs, so that a fix can really be made."""

import polars as pl

import gpuscope

US, MS = 1000, 1_000_000
QUEUE = 1024


class Rank:
    def __init__(self, rank):
        self.rank, self.now, self.free, self.ends = rank, 10**9, {}, []
        self.kernels, self.calls, self.steps = [], [], []

    def host(self, ns):
        self.now += ns

    def _call(self, name, end_ns, thread=1):
        self.calls.append((self.rank, self.now, end_ns, name, thread, len(self.calls) + 1))
        self.now = end_ns

    def ready_ns(self, stream=7):
        return max(self.now + 6 * US, self.free.get(stream, 0) + 1500)

    def launch(self, ns, name="gemm", stream=7, thread=1, call="cudaLaunchKernel"):
        start_ns = self.ready_ns(stream)
        self.free[stream] = start_ns + ns
        self.kernels.append((self.rank, start_ns, start_ns + ns, name, stream, len(self.calls) + 1))
        self.ends.append(start_ns + ns)
        room_ns = self.ends[-QUEUE - 1] if len(self.ends) > QUEUE else 0
        self._call(call, max(self.now + 4 * US, room_ns), thread)

    def graph(self, lengths_ns):
        self.launch(sum(lengths_ns) + 200 * len(lengths_ns), call="cudaGraphLaunch")

    def stream_waits(self, stream, other):
        self.free[stream] = max(self.free.get(stream, 0), self.free[other])
        self._call("cudaStreamWaitEvent", self.now + US)

    def sync(self, name="cudaStreamSynchronize"):
        self._call(name, max(self.now, *self.free.values()) + 5 * US)


def all_reduce(ranks):
    end_ns = max(rank.ready_ns() for rank in ranks) + 200 * US
    for rank in ranks:
        rank.launch(end_ns - rank.ready_ns(), "ncclDevKernel_AllReduce_Sum_bf16_RING_LL")


def run(step, steps=24, ranks=1, skew_ns=0):
    """The trace of `step(number, *ranks)`, and its mean step after the first few."""
    every, done_ns = [Rank(rank) for rank in range(ranks)], []
    for number in range(steps):
        starts_ns = [rank.now for rank in every]
        step(number, *every)
        for rank, start_ns in zip(every, starts_ns, strict=True):
            rank.steps.append((rank.rank, start_ns, rank.now, f"ProfilerStep#{number}", 1))
        done_ns.append(max(every[0].now, *every[0].free.values()))

    def table(name, columns):
        rows = [row for rank in every for row in getattr(rank, name)]
        frame = pl.DataFrame(rows, ["rank", "start_ns", "end_ns", "name", *columns], orient="row")
        return frame.with_columns(pl.col("start_ns", "end_ns") + skew_ns * pl.col("rank"))

    trace = gpuscope.from_frames(
        kernels=table("kernels", ["stream", "correlation"]).with_columns(device=0),
        api_calls=table("calls", ["thread", "correlation"]),
        ranges=table("steps", ["thread"]),
    )
    return trace, (done_ns[-1] - done_ns[3]) / (steps - 4)
