"""`gpuscope memory`."""

import argparse
from collections.abc import Callable
from functools import cache, partial

from gpuscope import Trace
from gpuscope._common.units import parse_size
from gpuscope._engine.arguments import check_name
from gpuscope.cli import _input, _output, _plot
from gpuscope.reports import series, text
from gpuscope.reports.memory import fit, instant, replay, waste
from gpuscope.reports.memory import run as whole_run
from gpuscope.reports.plots import picture
from gpuscope.reports.section import Section

_USUAL = ("memory", "failures", "ledger", "call_sites", "kinds", "ranges", "pools", "culprits")
_OVER_TIME = ("growth", "timeline", "fragmentation")

# The tables that explain a fatal failure.
_BY_CAUSE = {
    "capacity": ("kinds", "call_sites"),
    "fragmentation": ("ledger", "culprits", "call_sites"),
    "other_pool": ("pools", "culprits", "call_sites"),
    "outside_allocator": ("ledger", "call_sites"),
}


def _threshold(words: str) -> tuple[str, float]:
    rule, _, value = words.partition("=")
    try:
        return rule, float(value)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{words!r} is not like temporary-idleness=5") from None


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
        type=parse_size,
        metavar="SIZE",
        help="the cap or the device's size, such as 80GiB; alone, it asks whether the job fits",
    )
    group = parser.add_argument_group("waste, for a recording with --accesses")
    group.add_argument(
        "--waste", action="store_true", help="only what was held but not needed, and what to fix"
    )
    group.add_argument(
        "--threshold",
        type=_threshold,
        action="append",
        default=[],
        metavar="RULE=VALUE",
        help="change a rule's threshold, such as temporary-idleness=5; may be repeated",
    )
    group.add_argument(
        "--heatmap",
        metavar="OBJECT",
        help="the accesses to an object: by rule, call site (app.cu:42) or 0xADDRESS; see --at",
    )
    _output.add_arguments(parser)
    _plot.add_arguments(parser, "memory over time and the call sites that hold it")
    parser.epilog = (
        "A failure or --capacity leaves out most tables: --format json has them all. "
        "--section by_range gives the pool's counters after each range, "
        "--section blocks the live blocks, --section map the address map, "
        "and --section waste every finding on wasted memory."
    )


def _builders(
    trace: Trace, focus: Callable[[], instant.Focus], args: argparse.Namespace
) -> dict[str, Callable[[], Section]]:
    """Each section by its key. Some take a pass over the trace, so none is built until wanted."""
    layer, capacity = args.layer, args.capacity
    time_ns = args.at and args.at.on(trace)
    thresholds, drawn = dict(args.threshold), _output.for_people(args)
    heat = partial(waste.heatmap, trace, args.heatmap, time_ns, layer, drawn=drawn)
    return ({} if args.heatmap is None else {"heatmap": heat}) | {
        "memory": partial(whole_run.summary, trace, layer),
        "failures": partial(replay.failures, trace, capacity, layer),
        "ways_out": partial(fit.ways_out, trace, capacity),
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
        "needed": partial(waste.needed, trace, thresholds, layer),
        "fixes": partial(waste.advice, trace, thresholds, layer),
        "waste": partial(waste.findings, trace, thresholds, layer),
    }


def _answer_first(
    trace: Trace, keys: list[str], args: argparse.Namespace
) -> tuple[list[Section], list[str]]:
    """The answer to a failure or to `--capacity`, and the other tables that are still wanted."""
    fatal = trace.explain_oom(args.capacity, layer=args.layer).filter("fatal")
    if fatal.height and args.at is None and _output.for_people(args):
        cause = fatal["cause"][0]
        ways = ["ways_out"] * (cause == "capacity" and args.layer is None)
        keys = ["failures", *ways, *_BY_CAUSE[cause]]
    elif "capacity" in fatal["cause"] and args.layer is None:
        keys = [*keys, "ways_out"]
    if args.capacity is None:
        return [], keys
    found = fit.against_capacity(trace, args.capacity, args.layer)
    if _output.for_people(args) and not fatal.height and args.at is None:
        keys = ["kinds"]
    return [section for section in found if section.key not in keys], keys


def _draw(trace: Trace, focus: instant.Focus, args: argparse.Namespace) -> None:
    title = f"Memory: {text.size(int(focus.live['size_bytes'].sum()))} allocated {focus.label}"
    levels = series.MEMORY._replace(
        title=title, read=partial(Trace.memory_timeline, layer=args.layer)
    )
    sites = instant.call_sites(focus)
    picture.draw(
        _plot.output(args, trace.paths), focus.trace, levels, sites, args.top, focus.shown_ns
    )


def run(args: argparse.Namespace) -> int:
    with _input.opened(args) as trace:
        focus = cache(lambda: instant.Focus.on(trace, args.layer, args.at and args.at.on(trace)))
        builders = _builders(trace, focus, args)
        keys = ["advice"] * args.advise + ["replay"] * (args.replay is not None)
        wasted = ["fixes", "needed"] if waste.is_recorded(trace) else []
        keys += (wasted or ["fixes"]) * (args.waste or bool(args.threshold))
        keys += ["heatmap"] * (args.heatmap is not None)
        first: list[Section] = []
        if args.section is not None:
            check_name("section", args.section, builders)
            keys = [args.section]
        elif keys:
            keys += ["failures"] * args.advise
        else:
            # The tables over time have rows for each device, so they are kept for a single one.
            single = trace.memory_summary(layer=args.layer).height == 1
            keys = [*_USUAL, *_OVER_TIME[: None if single else 1], *wasted]
            first, keys = _answer_first(trace, keys, args)
        sections = [builders[key]() for key in keys]
        # Scripts find the tables where they were, and people find the answer at the top.
        sections = [*first, *sections] if _output.for_people(args) else [*sections, *first]
        if args.plot:
            _draw(trace, focus(), args)
    _output.emit(sections, args)
    return 0
