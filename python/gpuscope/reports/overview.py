"""The whole report: where the time, the memory and the energy went."""

from gpuscope import Trace
from gpuscope._concurrent import side_by_side
from gpuscope.reports import counters, energy, info, memory, ranks, time
from gpuscope.reports.section import Section, or_missing

_TOP = 8


def report(trace: Trace) -> list[Section]:
    """Every section that the trace has data for, and a note on each kind that it lacks."""
    memories, gpu_time, energies = side_by_side(
        lambda: or_missing("memory", "Memory", lambda: memory.overview(trace)),
        lambda: [time.gpu_time(trace)],
        lambda: or_missing("energy", "Energy", lambda: energy.overview(trace)),
    )
    # These reuse what the passes above have worked out.
    ranges, across, summaries = side_by_side(
        lambda: [time.ranges(trace, _TOP)],
        lambda: ranks.overview(trace) if len(trace.ranks) > 1 else [],
        lambda: [time.kernels(trace, _TOP), time.copies(trace, _TOP), time.api_calls(trace, 5)],
    )
    summaries.append(counters.means(trace, 2 * _TOP))
    filled = [section for section in summaries + ranges if not section.frame.is_empty()]
    return [info.run(trace), *gpu_time, *filled, *memories, *energies, *across]
