"""The table of options for `gpuscope record`, `gpuscope.record()` and the collector.

A field is a flag of the command. Unless it has its default, the collector and the hooks get it as
`GPUSCOPE_<NAME>`. `gpuscope.record()` takes some of the fields as keywords.
"""

import argparse
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar

from gpuscope._common.units import parse_duration, parse_size
from gpuscope.errors import UsageError

_T = TypeVar("_T")
_LONGEST_NS = 10**18
_MOST = 10**9
_LEAST_KEPT = 2**20
_WHEN, _WHAT = "when to record", "what to record"
_MEMORY = "which memory is used (distorts times and energy)"
# What the launcher works out for the collector.
_DERIVED = "output replace permissions run_id packages start_ns end_ns command devices"


def seconds(text: str) -> float:
    if (ns := parse_duration(text)) is None or ns > _LONGEST_NS:
        raise argparse.ArgumentTypeError(f"{text!r} is not a time such as 2.5, 300ms or 10m")
    return ns / 1e9


def _option(default: _T, group: str, flag: str, help: str, excludes: str = "", **more: Any) -> _T:
    """`excludes` names the options that it cannot go with, and `more` is for `add_argument`."""
    if isinstance(default, bool):
        more["action"] = "store_false" if default else "store_true"
    about = {"group": group, "flag": flag, "excludes": excludes, "more": {"help": help, **more}}
    return field(default=default, metadata=about)


@dataclass(frozen=True)
class Options:
    delay: float = _option(
        0.0, _WHEN, "--delay", "start this long into the job", type=seconds, metavar="SECONDS"
    )
    duration: float | None = _option(
        None,
        _WHEN,
        "--duration",
        "stop after this; the job runs on",
        type=seconds,
        metavar="SECONDS",
    )
    continuous: bool = _option(
        False,
        _WHEN,
        "--continuous",
        "for long runs: always keep step times, memory and power, and trace only a few steps now "
        "and then",
        excludes="delay duration operators counters separate_energy sensors_only accesses",
    )
    keep: int | None = _option(
        None,
        _WHEN,
        "--keep",
        "with --continuous, the most disk for the whole job; the oldest detail goes first "
        "(default: 256M for each process)",
        type=parse_size,
        metavar="SIZE",
    )
    window_every: int | None = _option(
        None,
        _WHEN,
        "--window-every",
        "with --continuous, trace 4 in every N steps (default: 512 or more)",
        type=int,
        metavar="N",
    )
    tensors: bool = _option(True, _WHAT, "--no-tensors", "leave out PyTorch's and CuPy's pools")
    host: bool = _option(True, _WHAT, "--no-host", "leave out samples of the threads' stacks")
    operators: bool = _option(
        False,
        _WHAT,
        "--operators",
        "record PyTorch's operators and modules in every step, at some cost in speed",
    )
    sample_operators: bool = _option(
        True,
        _WHAT,
        "--no-operators",
        "leave them out even in the few steps that have them by default",
        excludes="operators",
    )
    counters: bool = _option(
        False,
        _WHAT,
        "--counters",
        "read occupancy, memory traffic and FLOPs at a few launches of each kernel",
    )
    activity: bool = _option(
        False, _WHAT, "--activity", "read how active the SMs, tensor cores and DRAM are over time"
    )
    separate_energy: float | None = _option(
        None,
        _WHAT,
        "--separate-energy",
        "slow a steady loop for a while, unevenly, to tell its kernels' energy apart "
        "(default: %(const)g s)",
        type=seconds,
        nargs="?",
        const=10.0,
        metavar="SECONDS",
    )
    sensors_only: bool = _option(
        False,
        _WHAT,
        "--sensors-only",
        'only power, energy and clocks, around any command; `echo LABEL > "$GPUSCOPE_MARKS"` '
        "adds a mark",
        excludes="operators counters separate_energy accesses",
    )
    accesses: str | None = _option(
        None,
        _MEMORY,
        "--accesses",
        "args: the objects that each kernel is given; objects: those that it reads and writes; "
        "addresses: which parts, and how often",
        excludes="counters separate_energy",
        choices=("args", "objects", "addresses"),
        metavar="LEVEL",
    )
    accesses_kernels: Sequence[str] | None = _option(
        None,
        _MEMORY,
        "--kernel",
        "patch only kernels whose names hold this; repeat it for several",
        action="append",
        metavar="TEXT",
    )
    every_launch: int = _option(
        1,
        _MEMORY,
        "--every-launch",
        "count addresses in one in N launches of each kernel",
        type=int,
        metavar="N",
    )
    every_block: int = _option(
        1, _MEMORY, "--every-block", "count addresses in one in N blocks", type=int, metavar="N"
    )

    def __post_init__(self) -> None:
        settings = self.settings()
        given = {it.name: it.metadata for it in fields(self) if it.name in settings}
        for about in given.values():
            for other in filter(None, map(given.get, about["excludes"].split())):
                raise UsageError(f"{about['flag']} cannot be used with {other['flag']}")
        if self.duration == 0:
            raise UsageError("--duration must be more than zero")
        if (self.keep, self.window_every) != (None, None) and not self.continuous:
            raise UsageError("--keep and --window-every need --continuous")
        if self.keep is not None and not _LEAST_KEPT <= self.keep < 2**63:
            raise UsageError("--keep takes a size of at least 1M, such as 2G")
        if self.window_every is not None and not 1 <= self.window_every <= _MOST:
            raise UsageError(f"--window-every takes a number from 1 to {_MOST:,}")
        if self.accesses_kernels and self.accesses not in ("objects", "addresses"):
            raise UsageError("--kernel needs --accesses objects or addresses")
        if not all(name and name.isprintable() for name in self.accesses_kernels or ()):
            raise UsageError("--kernel takes a part of a kernel's name")
        if (self.every_launch, self.every_block) != (1, 1) and self.accesses != "addresses":
            raise UsageError("--every-launch and --every-block need --accesses addresses")
        if not all(1 <= every <= _MOST for every in (self.every_launch, self.every_block)):
            raise UsageError(f"--every-launch and --every-block take a number from 1 to {_MOST:,}")

    def settings(self) -> dict[str, object]:
        """The options that differ from their defaults."""
        values = ((it, getattr(self, it.name)) for it in fields(self))
        return {it.name: value for it, value in values if value != it.default}


def add_flags(parser: argparse.ArgumentParser) -> None:
    groups = {title: parser.add_argument_group(title) for title in (_WHEN, _WHAT, _MEMORY)}
    for it in fields(Options):
        add = groups[it.metadata["group"]].add_argument
        add(it.metadata["flag"], dest=it.name, default=it.default, **it.metadata["more"])


def from_flags(args: argparse.Namespace) -> Options:
    return Options(**{it.name: getattr(args, it.name) for it in fields(Options)})


def variables(settings: dict[str, object]) -> dict[str, str]:
    """Settings as the collector and the hooks read them. `None` leaves one out."""
    return {
        f"GPUSCOPE_{name.upper()}": "\n".join(value) if isinstance(value, list) else str(value)
        for name, value in settings.items()
        if value is not None
    }


def environment(settings: dict[str, object]) -> dict[str, str]:
    """This process's environment, with these settings in place of an outer recording's."""
    stale = variables(dict.fromkeys([*_DERIVED.split(), *(it.name for it in fields(Options))], ""))
    kept = {key: value for key, value in os.environ.items() if key not in stale}
    return kept | variables(settings)
