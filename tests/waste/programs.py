"""Writes the tables that a recording of a CUDA program would have."""

from dataclasses import dataclass, field

import polars as pl

import gpuscope


@dataclass(eq=False)
class Buffer:
    name: str
    address: int
    size: int
    layer: str
    start_ns: int
    end_ns: int | None = None

    def __getitem__(self, part):
        return Span(self, part.start or 0, part.stop or self.size, part.step or 1)


@dataclass
class Span:
    """`buffer[start:stop:touches]`."""

    buffer: Buffer
    start: int
    stop: int
    touches: float = 1


@dataclass(eq=False)
class Call:
    time_ns: int
    kind: str
    stream: int | None
    event: int | None = None
    name: str | None = None
    reads: list = field(default_factory=list)
    writes: list = field(default_factory=list)
    observed: str | None = None
    share: float | None = None


class Program:
    """Stream 0 is the legacy default stream. Those from 10 on wait for it, and the rest do not."""

    def __init__(self, level="addresses"):
        self.level, self.now, self.buffers, self.calls = level, 0, [], []

    def _tick(self):
        self.now += 10
        return self.now

    def alloc(self, name, size, layer="driver", address=None):
        address = address or (len(self.buffers) + 1) << 32
        self.buffers.append(Buffer(name, address, size, layer, self._tick()))
        return self.buffers[-1]

    def free(self, *buffers):
        for buffer in buffers:
            buffer.end_ns = self._tick()

    def _work(self, kind, stream, reads, writes, **more):
        reads, writes = ([s if isinstance(s, Span) else s[:] for s in x] for x in (reads, writes))
        self.calls.append(Call(self._tick(), kind, stream, reads=reads, writes=writes, **more))

    def kernel(self, reads=(), writes=(), stream=0, name="work", observed=None, share=None):
        observed = observed or self.level
        self._work("kernel", stream, reads, writes, name=name, observed=observed, share=share)

    def copy(self, source=None, target=None, stream=0):
        spans = [source] * (source is not None), [target] * (target is not None)
        self._work("copy", stream, *spans, name="cuMemcpy", observed="addresses")

    def memset(self, target, stream=0):
        self._work("set", stream, [], [target], name="cuMemset", observed="addresses")

    def order(self, kind, stream=None, event=None):
        self.calls.append(Call(self._tick(), kind, stream, event))

    def _accesses(self, call):
        for mode, spans in (("read", call.reads), ("write", call.writes)):
            for span in spans if call.observed != "none" else ():
                buffer, size = span.buffer, span.stop - span.start
                if call.observed == "addresses":
                    traffic = round(size * span.touches)
                    yield call.time_ns, buffer.address + span.start, size, mode, True, traffic
                if call.observed != "addresses" or call.share:
                    vague = "argument" if call.observed == "args" else mode
                    yield call.time_ns, buffer.address, buffer.size, vague, False, None

    def tables(self):
        def frame(columns, rows):
            return pl.DataFrame(list(rows), columns.split(), orient="row", infer_schema_length=None)

        def kind(stream):
            return "legacy" if stream == 0 else "blocking" if (stream or 0) > 9 else "non_blocking"

        stacks = {name: n for n, name in enumerate(dict.fromkeys(b.name for b in self.buffers))}
        events = [
            (time_ns, action, b.address, b.size, b.layer, stacks[b.name], 0)
            for b in self.buffers
            for time_ns, action in ((b.start_ns, "alloc"), (b.end_ns, "free"))
            if time_ns is not None
        ]
        calls = (
            (c.time_ns, c.kind, c.name, 0, c.stream, kind(c.stream), c.event, c.observed, c.share)
            for c in self.calls
        )
        accesses = (row for call in self.calls for row in self._accesses(call))
        return {
            "memory_events": frame(
                "time_ns action address size_bytes layer stack device", sorted(events)
            ),
            "operations": frame(
                "time_ns kind name device stream stream_kind event observed sampled_share", calls
            ),
            "accesses": frame("time_ns address size_bytes mode exact traffic_bytes", accesses),
            "stacks": frame("stack depth function", ((n, 0, name) for name, n in stacks.items())),
            "metadata": frame("key value", [("accesses", self.level)]),
        }

    def trace(self):
        return gpuscope.from_frames(**self.tables())

    def findings(self, thresholds=None, **selection):
        """Each row of `memory_waste`, by its rule and the name of its buffer."""
        rows = self.trace().select(**selection).memory_waste(thresholds).to_dicts()
        return {(row["rule"], row["call_site"]): row for row in rows}
