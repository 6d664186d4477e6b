"""The whole report: where the time, the memory and the energy went."""

from gpuscope import Trace
from gpuscope._common.concurrent import side_by_side
from gpuscope.reports import counters, energy, findings, info, memory, performance, ranks, time
from gpuscope.reports.section import Section, or_missing

_TOP = 8
_FINDINGS = 3


def report(trace: Trace) -> list[Section]:
    """Every section that the trace has data for, and a note on each kind that it lacks."""
    energies, summaries = side_by_side(
        lambda: or_missing("energy", "Energy", lambda: energy.overview(trace)),
        lambda: [time.kernels(trace, _TOP), time.copies(trace, _TOP), time.api_calls(trace, 5)],
    )
    # Each of these reuses what the passes before it have worked out.
    ranges = [time.ranges(trace, _TOP)]
    memories = or_missing("memory", "Memory", lambda: memory.overview(trace))
    gpu_time = time.gpu_time(trace)
    across = ranks.overview(trace) if len(trace.ranks) > 1 else []
    large = findings.is_large(trace)
    advice = findings.ranked(trace, _FINDINGS, quick=large)
    if not large:
        summaries.insert(0, performance.idle(trace, _TOP))
    summaries.append(performance.roofline(trace, _TOP))
    summaries.append(counters.means(trace, 2 * _TOP))
    filled = [section for section in summaries + ranges if not section.frame.is_empty()]
    return [info.run(trace), advice, gpu_time, *filled, *memories, *energies, *across]
