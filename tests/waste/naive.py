"""The ten rules as their definitions read: a graph of dependencies, and a set for each span."""

import statistics
from collections import Counter
from itertools import combinations, pairwise

from waste.programs import Program

FOREVER = 10**9


def spans(spans_, buffer):
    return [span for span in spans_ if span.buffer is buffer]


def touched(spans_, buffer):
    return {byte for span in spans(spans_, buffer) for byte in range(span.start, span.stop)}


class Naive:
    def __init__(self, program: Program):
        self.program = program
        self.work = [call for call in program.calls if call.observed]
        self.before = self._dependencies()
        self.findings = {}
        """By rule and buffer: the figures, and the bytes that a fix removes at each time."""
        self.mended, self.trimmed = {}, {}
        for buffer in program.buffers:
            self._judge(buffer)
        self._reuse()

    def _dependencies(self):
        """For each operation, all those that must be over when it starts."""
        before, streams, events, host = {}, {}, {}, set()

        def enter(stream):
            joined = [s for s in streams if {min(s, 10), min(stream, 10)} == {0, 10}]
            streams[stream] = host.union(streams.get(stream, ()), *(streams[s] for s in joined))
            return streams[stream]

        for call in self.program.calls:
            if call.kind == "record":
                events[call.event] = set(enter(call.stream))
            elif call.kind == "wait":
                enter(call.stream).update(events.get(call.event, ()))
            elif call.kind == "sync" and call.event is not None:
                host |= events.get(call.event, set())
            elif call.kind == "sync":
                host.update(*(streams.values() if call.stream is None else [enter(call.stream)]))
            else:
                now = enter(call.stream)
                for earlier in [other for other in before if self._conflict(other, call)]:
                    now |= before[earlier] | {earlier}
                before[call] = set(now)
                now.add(call)
        return before

    @staticmethod
    def _conflict(a, b):
        pairs = [(x, y) for x in a.writes for y in b.reads + b.writes]
        pairs += [(x, y) for x in a.reads for y in b.writes]
        return any(x.buffer is y.buffer and x.start < y.stop and y.start < x.stop for x, y in pairs)

    def uses(self, buffer):
        return [call for call in self.work if spans(call.reads + call.writes, buffer)]

    def between(self, earlier, later, start_ns=0, end_ns=FOREVER):
        return [
            call
            for call in self.work
            if start_ns < call.time_ns < end_ns
            and all(use in self.before[call] for use in earlier)
            and all(call in self.before[use] for use in later)
        ]

    def _judge(self, buffer):
        uses, size = self.uses(buffer), buffer.size
        start, end = buffer.start_ns, buffer.end_ns or FOREVER
        times = [call.time_ns for call in self.work if start < call.time_ns < end]
        life = self.times(start, end)

        def found(rule, relief=(), bytes_=size, **figures):
            figures["affected_bytes"] = bytes_
            self.findings[rule, buffer] = figures, dict.fromkeys(relief, bytes_)

        if not uses:
            for rule in ["unused-allocation"] + ["memory-leak"] * (end == FOREVER):
                found(rule, life, distance=len(times))
            self.mended[buffer] = self.trimmed[buffer] = dict.fromkeys(life, size)
            return
        gaps = [self.between(uses[:n], uses[n:], start, end) for n in range(len(uses) + 1)]

        def leaves(gap):
            return max(t for t in times if not gap or t < gap[0].time_ns) + 1

        def returns(gap):
            return min(t for t in times if not gap or t > gap[-1].time_ns)

        early, late = self.times(start, returns(gaps[0])), self.times(leaves(gaps[-1]), end)
        self.trimmed[buffer] = dict.fromkeys(early + late, size)
        if gaps[0]:
            found("early-allocation", early, distance=len(gaps[0]))
        if gaps[-1] or end == FOREVER:
            found("memory-leak" if end == FOREVER else "late-free", late, distance=len(gaps[-1]))
        if long := [gap for gap in gaps[1:-1] if len(gap) >= 2]:
            idle = [t for gap in long for t in self.times(leaves(gap), returns(gap))]
            found("temporary-idleness", idle, distance=max(map(len, long)))

        parts = [touched(use.reads + use.writes, buffer) for use in uses]
        if len(used := set().union(*parts)) < 0.8 * size:
            runs = [b - a - 1 for a, b in pairwise([-1, *sorted(used), size])]
            scatter = 1 - max(runs) / sum(runs)
            found("overallocation", life, size - len(used), fragmentation=scatter)
        in_turn = all(a in self.before[b] for a, b in pairwise(uses))
        if len(uses) > 1 and in_turn and not any(a & b for a, b in combinations(parts, 2)):
            found("sliced-access", life, size - max(map(len, parts)), slices=len(uses))
        if dead := self._dead_bytes(buffer, uses):
            found("dead-write", (), dead)
        counts = [self._counts(use, buffer) for use in uses if use.kind == "kernel"]
        variation = max((statistics.pstdev(c) / statistics.mean(c) for c in counts), default=0)
        if variation > 0.2:
            self.findings["uneven-access", buffer] = {"variation": variation}, {}
        reliefs = [relief for (_, other), (_, relief) in self.findings.items() if other is buffer]
        self.mended[buffer] = {t: max([r.get(t, 0) for r in reliefs], default=0) for t in life}

    @staticmethod
    def _counts(use, buffer):
        counts = Counter()
        for span in spans(use.reads + use.writes, buffer):
            counts.update(dict.fromkeys(range(span.start, span.stop), span.touches))
        return list(counts.values())

    @staticmethod
    def _dead_bytes(buffer, uses):
        """The most that one write lost to one later one."""
        writers, lost = {}, Counter()
        for use in uses:
            for byte in touched(use.reads, buffer):
                writers.pop(byte, None)
            for byte in touched(use.writes, buffer) if use.kind != "kernel" else ():
                if byte in writers:
                    lost[writers[byte], use] += 1
                writers[byte] = use
        return max(lost.values(), default=0)

    def _reuse(self):
        """In the order of first uses, each takes the best of what is on offer."""
        offers = []
        used = [buffer for buffer in self.program.buffers if self.uses(buffer)]
        for buffer in sorted(used, key=lambda buffer: self.uses(buffer)[0].time_ns):
            uses, end = self.uses(buffer), buffer.end_ns or FOREVER

            def gone(owner, first_ns=uses[0].time_ns):
                return (owner.end_ns or FOREVER) < first_ns

            fitting = [
                (gone(owner), owner.size, -(owner.end_ns or FOREVER), owner.start_ns, owner, user)
                for owner, user in offers
                if owner.layer == buffer.layer
                and buffer.size <= owner.size <= buffer.size * 1.1
                and all(last in self.before[use] for last in self.uses(user) for use in uses)
                and not (gone(owner) and owner.layer != "driver")
            ]
            stands_for = buffer
            if fitting:
                *_, owner, user = min(fitting)
                offers.remove((owner, user))
                stands_for = owner if (owner.end_ns or FOREVER) >= end else buffer
                life = self.times(buffer.start_ns, end)
                shared = set(life) & set(self.times(owner.start_ns, owner.end_ns or FOREVER))
                relief = {t: buffer.size - owner.size * (t not in shared) for t in life if shared}
                figures = {"other_site": owner.name}
                figures["distance"] = len(self.between(self.uses(user), uses))
                self.findings["redundant-allocation", buffer] = figures, relief
            offers.append((stands_for, buffer))

    def times(self, start_ns, end_ns):
        """The instants in a span at which anything happens, and one just after each."""
        return [t for t in range(0, self.program.now + 10, 5) if start_ns <= t < end_ns]

    def peak(self, layer, reliefs=()):
        levels = Counter()
        for buffer in [buffer for buffer in self.program.buffers if buffer.layer == layer]:
            life = self.times(buffer.start_ns, buffer.end_ns or FOREVER)
            levels.update(dict.fromkeys(life, buffer.size))
        for relief in reliefs:
            levels.subtract(relief)
        return max(levels.values())

    def saving(self, keys):
        layer = keys[0][1].layer
        return max(self.peak(layer) - self.peak(layer, [self.findings[k][1] for k in keys]), 0)
