"""What a trace must hold before the absence of a finding means anything."""

from gpuscope._findings import SEVERITIES, memory, operators, power, ranks, throttling, waste
from gpuscope._findings import kernels as kernel_rules
from gpuscope._trace import Trace
from gpuscope.errors import MissingDataError

# The recorders that would have shown any kernel that ran.
_TIMELINES = ("gpuscope", "kineto", "nsys", "xla")


def missing(trace: Trace, name: str) -> str | None:
    """Why the rule of this name, or the rules of this severity, cannot judge the trace."""
    on_memory = name in (*memory.RULES, *waste.RULES)
    if name in (*SEVERITIES, "hang") and trace._handle.has("communicators"):
        try:
            trace.explain_hang()
        except MissingDataError as error:
            return str(error)
        return None
    sources = trace.metadata.filter(key="source").collect()["value"]
    if name == "hang" and "gpuscope" in sources and trace._handle.has("api_calls"):
        return None
    if name in SEVERITIES:
        others = [] if sources.is_in(_TIMELINES).any() else ["memory_events", "counters", "sensors"]
        tables = ["kernels", *others]
    elif on_memory:
        tables = ["accesses" if name in waste.RULES and name != "memory-leak" else "memory_events"]
    elif name in (*power.RULES, *throttling.RULES):
        tables = ["sensors"]
    else:
        tables = ["kernels", "counters"] if name in kernel_rules.RULES else ["kernels"]
    if not any(map(trace._handle.has, tables)):
        return f"{trace._handle.label} has no {tables[0].replace('_', ' ')}"
    if name in operators.RULES and not trace.operator_summary()["shapes"].count():
        return f"{trace._handle.label} has no operators with shapes"
    if name in ranks.RULES and len(trace.ranks) < 2 and trace.gpu_time().height < 2:
        return f"{trace._handle.label} has only one rank"
    return None if on_memory or name in (*SEVERITIES, "hang") else trace._handle.distortion()
