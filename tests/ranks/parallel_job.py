"""A simulated job with tensor, pipeline and data parallelism, in which delays can be planted."""

import random
from collections import defaultdict

import polars as pl

COMPUTE_NS, TRANSFER_NS, MESSAGE_BYTES = 2_000_000, 100_000, 1 << 22
_KERNELS = {"all_reduce": "ncclDevKernel_AllReduce_Sum_bf16_RING_LL"}


class Job:
    """Every microbatch goes forward and then backward, and the step ends with a data all-reduce.

    `slow(step, rank)` scales a rank's kernels, and `pause(step, rank)` delays its host.
    """

    def __init__(self, tensor, stages, data, steps, *, slow=None, pause=None, skew_ns=0, seed=0):
        self.rng = random.Random(seed)
        self.count = tensor * stages * data
        # Each tensor group has a host.
        skews = [0] + [self.rng.randint(-skew_ns, skew_ns) for _ in range(stages * data - 1)]
        self.skews = [skews[rank // tensor] for rank in range(self.count)]
        self.hosts = [f"node{rank // tensor}" for rank in range(self.count)]
        self.now, self.waits = [10**12] * self.count, [0] * self.count
        self.kernels, self.calls, self.ranges = [], [], []
        self.groups, self.names = defaultdict(dict), {}
        grid = [
            [[(s * data + d) * tensor + t for t in range(tensor)] for d in range(data)]
            for s in range(stages)
        ]
        for step in range(steps):
            began = self.now.copy()
            for rank in range(self.count) if pause else ():
                self.now[rank] += pause(step, rank)
            for order, cost in ((grid, 1), (grid, 1), (grid[::-1], 2), (grid[::-1], 2)):
                for stage, following in zip(order, [*order[1:], None], strict=True):
                    for d, ranks in enumerate(stage):
                        for rank in ranks:
                            self._compute(rank, cost * (slow(step, rank) if slow else 1))
                        self._meet("tensor", ranks, ranks)
                        for t in range(tensor) if following else ():
                            members = [each[d][t] for each in grid]
                            self._meet("pipeline", members, [ranks[t], following[d][t]])
            for stage in grid:
                for ranks in zip(*stage, strict=True):
                    self._meet("data", ranks, ranks)
            for rank in range(self.count):
                span = began[rank] + self.skews[rank], self.now[rank] + self.skews[rank]
                self.ranges.append((rank, f"ProfilerStep#{step}", *span))

    def _run(self, rank, name, end_ns, blocks=1):
        skew = self.skews[rank]
        row = rank, name, self.now[rank] + skew, end_ns + skew, len(self.kernels) + 1, blocks
        self.kernels.append(row)
        self.now[rank] = end_ns + 2000

    def _compute(self, rank, cost):
        self._run(
            rank, "gemm", self.now[rank] + int(COMPUTE_NS * cost * self.rng.gauss(1, 0.01)), 128
        )

    def _meet(self, description, members, ranks):
        if len(ranks) < 2:
            return
        name = self.names.setdefault((description, *members), str(len(self.names) + 1))
        last_ns = max(self.now[rank] for rank in ranks)
        for at, rank in enumerate(ranks):
            self.groups[rank][name] = description, members
            kind, peer = "all_reduce", None
            if description == "pipeline":
                kind, peer = ("send", "recv")[at], ranks[1 - at]
            self.waits[rank] += last_ns - self.now[rank]
            end_ns = last_ns + TRANSFER_NS + self.rng.randrange(1000)
            self._run(rank, _KERNELS.get(kind, "ncclDevKernel_SendRecv"), end_ns)
            time_ns, correlation = self.kernels[-1][2], self.kernels[-1][4]
            self.calls.append((rank, time_ns, kind, name, MESSAGE_BYTES, peer, correlation))

    def tables(self):
        groups = [
            (rank, name, description, len(members), ",".join(map(str, members)))
            for rank, own in self.groups.items()
            for name, (description, members) in own.items()
        ]
        tables = {
            "kernels": (self.kernels, "name start_ns end_ns correlation grid_x"),
            "collective_calls": (
                self.calls,
                "time_ns kind communicator size_bytes peer_rank correlation",
            ),
            "communicators": (groups, "communicator description size members"),
            "ranges": (self.ranges, "name start_ns end_ns"),
            "metadata": ([(r, "host", host) for r, host in enumerate(self.hosts)], "key value"),
        }
        return {
            name: pl.DataFrame(
                rows, ["rank", *names.split()], orient="row", infer_schema_length=None
            )
            for name, (rows, names) in tables.items()
        }
