"""Holds findings against the comments of a CUDA source."""

import re
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"
NEED_ADDRESSES = {"overallocation", "uneven-access", "sliced-access"}


def planted(source):
    """The rule and the place of each `// planted: RULE`."""
    lines = enumerate(source.read_text().splitlines(), 1)
    rules = ((number, line.partition("planted: ")[2].split()) for number, line in lines)
    return sorted((rule, f"{source.name}:{number}") for number, named in rules for rule in named)


def found(trace):
    rows = trace.memory_waste().select("rule", "call_site").rows()
    return sorted((rule, re.search(r"[^/]*:\d+", site)[0]) for rule, site in rows)


def check_twin(wasteful, mended):
    assert found(mended) == []
    predicted = wasteful.memory_needed()["mended_peak_bytes"].item()
    assert abs(mended.memory_summary()["peak_allocated_bytes"].item() / predicted - 1) < 0.05
