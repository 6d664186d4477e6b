"""`gpuscope fit`."""

import argparse
import tempfile
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from gpuscope import MissingDataError, Trace, UsageError
from gpuscope._analysis.predict import layers
from gpuscope._analysis.predict.memory import Job, Prediction
from gpuscope._analysis.predict.recording import outside_bytes
from gpuscope._common.units import parse_size
from gpuscope.cli import _input, _output, _plot
from gpuscope.reports.memory import fit
from gpuscope.reports.section import Section

_POINTS = 24
_EXPANDABLE = "expandable_segments:True"


def _sizes(text: str) -> list[int]:
    words = [word.strip() for word in text.split(",")]
    if not all(word.isdecimal() and len(word) < 10 and int(word) for word in words):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of sizes such as 2,4")
    return sorted(set(map(int, words)))


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "gpuscope fit SIZE=TRACE SIZE=TRACE ... [options]\n"
        "       gpuscope fit --sizes 2,4 [options] -- python train.py --batch {}"
    )
    parser.add_argument(
        "words",
        nargs="+",
        metavar="SIZE=TRACE",
        help="recordings or snapshots, by batch size or sequence length; with --sizes, the job",
    )
    add = parser.add_argument_group("predicting").add_argument
    add(
        "--capacity",
        type=parse_size,
        metavar="SIZE",
        help="the GPU's memory, such as 80GiB; default: the recorded cap, or the recorded GPU's",
    )
    add(
        "--outside",
        type=parse_size,
        metavar="SIZE",
        help="the part of it that PyTorch's allocator cannot have; default: estimated",
    )
    add("--at", type=_sizes, metavar="SIZES", help="predict these sizes, such as 24,32")
    add("--checkpoint", action="store_true", help="with every repeated block checkpointed")
    add("--settings", help="such as expandable_segments:True; default: the recorded ones")
    add = parser.add_argument_group("recording").add_argument
    add("--sizes", type=_sizes, help="record the job with each of these in place of {}")
    add("--steps", type=int, default=3, metavar="N", help="end it after this many; default: 3")
    add("--keep", type=Path, metavar="FOLDER", help="keep the recordings here")
    _input.add_options(parser)
    _output.add_arguments(parser)
    _plot.add_arguments(parser, "the peak against the size")


def _paths(args: argparse.Namespace, scratch: ExitStack) -> dict[int, str]:
    if args.sizes:
        from gpuscope.recording._sizes import record_sizes

        if len(args.sizes) < 2 or args.steps < 2:
            raise UsageError("--sizes takes two sizes or more, and --steps two steps or more")
        folder = args.keep or Path(scratch.enter_context(tempfile.TemporaryDirectory()))
        paths = record_sizes(args.words, args.sizes, folder, args.steps, force=args.force)
        return {size: str(path) for size, path in paths.items()}
    pairs = [word.partition("=") for word in args.words]
    for size, equals, path in pairs:
        if not (size.isdecimal() and len(size) < 10 and path):
            raise UsageError(f"{size}{equals}{path} lacks its size, as in 2=small.bin 4=larger.bin")
    found = {int(size): path for size, _, path in pairs}
    if len(found) < len(pairs):
        raise UsageError("two recordings have the same size")
    return found


def _alone(trace: Trace, args: argparse.Namespace) -> list[Section]:
    """One recording shows only whether it fits as it is."""
    outside = outside_bytes(trace, args.capacity) if args.outside is None else args.outside
    return fit.against_capacity(trace, max(args.capacity - outside, 1), outside=outside)


def _predicted(traces: dict[int, Trace], args: argparse.Namespace) -> list[Section]:
    job = Job(traces)
    predict = partial(Prediction, job, args.capacity, args.outside, args.settings)
    plain = predict(False)
    main, other = (predict(True) if args.checkpoint else plain), None
    top = main.largest or (job.sizes[-1] if main.room_bytes is not None else 8 * job.sizes[-1])
    size = args.at[-1] if args.at else top
    expandable = Prediction(job, args.capacity, args.outside, _EXPANDABLE, args.checkpoint)
    sections = [
        fit.answer(
            main.frame([top]), args.checkpoint, None if args.settings else expandable.largest
        ),
        fit.sizes(main.frame(args.at)),
        fit.growth(layers.at_peak(plain, size), size, args.checkpoint),
    ]
    with suppress(MissingDataError):
        other = main if args.checkpoint else predict(True)
        frame = other.frame(sorted({size, other.largest or size}))
        before = plain.frame([size]).row(0, named=True)
        sections.append(fit.checkpointing(before, frame, layers.recomputed_share(job)))
    if args.plot:
        last = 1.2 * max(size, top)
        sizes = sorted({*job.sizes, top, *(1 + int(last * at / _POINTS) for at in range(_POINTS))})
        curves = {main: "allocated"} | ({other: "allocated, with checkpointing"} if other else {})
        output = _plot.output(args, [path for it in traces.values() for path in it.paths])
        fit.draw(output, {label: it.frame(sizes) for it, label in curves.items()}, job.sizes)
    return sections


def run(args: argparse.Namespace) -> int:
    with ExitStack() as stack:
        is_alone = len(args.words) == 1 and args.capacity and not args.sizes
        is_alone = is_alone and not args.words[0].partition("=")[0].isdecimal()
        paths = {0: args.words[0]} if is_alone else _paths(args, stack)
        with _input.working():
            traces = {at: _input.load(args, it) for at, it in paths.items()}
            sections = _alone(traces[0], args) if is_alone else _predicted(traces, args)
        for size, trace in traces.items():
            _input.print_warnings(trace, f"{paths[size]}: ")
    _output.emit(sections, args)
    return 0
