"""`gpuscope energy`."""

import argparse

from gpuscope.cli import _input, _output
from gpuscope.reports import energy

_TOP = 30


def configure(parser: argparse.ArgumentParser) -> None:
    _input.add_arguments(parser)
    _output.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    with _input.opened(args) as trace:
        totals = energy.summary(trace)
        if totals.frame["kernel_j"].is_null().all():
            sections = [energy.sensors(trace, _TOP), totals]
        else:
            sections = [energy.kernels(trace, _TOP), totals]
    _output.emit(sections, args)
    return 0
