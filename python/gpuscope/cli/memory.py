"""`gpuscope memory`."""

import argparse
import re
from collections.abc import Callable
from decimal import Decimal
from functools import cache, partial

from gpuscope import Trace, UsageError
from gpuscope.cli import _input, _output
from gpuscope.reports.memory import instant, replay
from gpuscope.reports.memory import run as whole_run
from gpuscope.reports.section import Section

_SIZE = re.compile(r"(\d{1,19}\.?\d*)\s*(?:([KMGT])(i?B)?|B)?", re.IGNORECASE)
_USUAL = ("memory", "failures", "ledger", "call_sites", "kinds", "ranges", "pools", "culprits")
_OVER_TIME = ("growth", "timeline", "fragmentation")


def _size(text: str) -> int:
    if not (found := _SIZE.fullmatch(text.strip())):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 80GiB or 7500MiB")
    base = 1000 if (found[3] or "").upper() == "B" else 1024
    return int(Decimal(found[1]) * base ** " KMGT".index((found[2] or " ").upper()))


def configure(parser: argparse.ArgumentParser) -> None:
    _input.add_arguments(parser)
    group = parser.add_argument_group("memory")
    group.add_argument(
        "--at",
        type=_input.parse_time,
        metavar="TIME",
        help="the instant to describe, as for --from; default: the fatal failure, or the peak",
    )
    group.add_argument(
        "--layer", metavar="NAME", help="driver, host or a pool; default: each device's main pool"
    )
    group.add_argument(
        "--buckets", type=int, default=8, metavar="N", help="rows in the tables over time"
    )
    group.add_argument(
        "--advise", action="store_true", help="replay many allocator settings, and rank them"
    )
    group.add_argument(
        "--replay",
        metavar="SETTINGS",
        help="replay these, such as expandable_segments:True or backend:cub",
    )
    group.add_argument(
        "--capacity",
        type=_size,
        metavar="SIZE",
        help="the cap or the device's size, such as 80GiB; default: the one the job ran under",
    )
    _output.add_arguments(parser)
    parser.epilog = (
        "--section by_range gives the pool's counters after each range, "
        "--section blocks the live blocks, and --section map the address map."
    )


def _builders(trace: Trace, args: argparse.Namespace) -> dict[str, Callable[[], Section]]:
    """Each section by its key. Some take a pass over the trace, so none is built until wanted."""
    layer, capacity = args.layer, args.capacity
    time_ns = args.at and args.at.ns + (0 if args.at.absolute else trace.origin_ns)
    focus = cache(lambda: instant.Focus.on(trace, layer, time_ns))
    return {
        "memory": partial(whole_run.summary, trace, layer),
        "failures": partial(replay.failures, trace, capacity, layer),
        "ledger": lambda: instant.ledger(focus()),
        "call_sites": lambda: instant.call_sites(focus()),
        "kinds": lambda: instant.kinds(focus()),
        "ranges": lambda: instant.ranges(focus()),
        "pools": lambda: instant.pools(focus()),
        "culprits": lambda: instant.culprits(focus()),
        "blocks": lambda: instant.blocks(focus()),
        "map": lambda: instant.address_map(focus()),
        "growth": partial(whole_run.growth, trace, layer),
        "timeline": lambda: whole_run.timeline(trace, args.buckets, layer),
        "fragmentation": lambda: whole_run.fragmentation(trace, args.buckets, layer),
        "by_range": partial(whole_run.by_range, trace, layer),
        "advice": partial(replay.advice, trace, capacity, layer),
        "replay": partial(replay.replayed, trace, args.replay or "", capacity, layer),
    }


def run(args: argparse.Namespace) -> int:
    with _input.opened(args) as trace:
        builders = _builders(trace, args)
        keys = ["advice"] * args.advise + ["replay"] * (args.replay is not None)
        if args.section in builders:
            keys = [args.section]
        elif args.section is not None:
            known = ", ".join(builders)
            raise UsageError(f"no section is named {args.section!r}: choose from {known}")
        elif keys:
            keys += ["failures"] * args.advise
        else:
            # The tables over time have rows for each device, so they are kept for a single one.
            single = trace.memory_summary(layer=args.layer).height == 1
            keys = [*_USUAL, *_OVER_TIME[: None if single else 1]]
        sections = [builders[key]() for key in keys]
    _output.emit(sections, args)
    return 0
