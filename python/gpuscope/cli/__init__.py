"""The `gpuscope` command.

Each command is a module with `configure(parser)` and `run(args) -> int`. Only the chosen one
is imported, so `gpuscope record` and `gpuscope --help` load neither polars nor Textual.
"""

import argparse
import io
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from importlib import import_module
from typing import NoReturn

from gpuscope import GpuscopeError, __version__
from gpuscope._common.sanitize import printable
from gpuscope._common.signals import prompt_exit
from gpuscope.cli import _ulimits

BAD_INPUT = 2

COMMANDS = {
    "record": "run a command and record what its GPUs do",
    "capture": "have a running --continuous recording trace the next seconds in full",
    "report": "show where the time, the memory and the energy went",
    "tui": "explore a trace in the terminal",
    "operators": "show the MFU, and the time and FLOP/s of each operator and layer",
    "kernels": "show where the time went: kernels, ranges, idle time, rooflines",
    "memory": "show peak memory, what holds it, and why it ran out",
    "fit": "predict the largest batch that fits, from recordings of small ones",
    "energy": "show the energy of the run and of each kernel",
    "ranks": "show which rank the others wait for, or which made the job hang",
    "check": "rank what to fix, with evidence and savings; fail a build on it",
    "diff": "show what changed between two runs; fail a build on it",
    "sql": "query the tables and analyses in SQL, or list their columns",
    "info": "show what a trace holds, and what is wrong with it",
    "batch": "analyse many traces into Parquet tables, here or on Dask",
    "convert": "save any readable trace in gpuscope's format",
    "export": "write a trace as Parquet, CSV, a Perfetto trace or folded stacks",
    "tune": "find the GPU clock that saves a job the most energy",
    "bench": "time a suite of jobs on this machine, with their memory and energy",
    "bench compare": "compare machines by their results, in tables and charts",
    "doctor": "say what this machine can record, and how to mend what it cannot",
    "completion": "print a script for your shell's Tab key",
}
# The others analyse. These leave signals, limits and the environment as a job must find them.
_UNGUARDED = ("record", "capture", "tune", "bench", "doctor", "completion")


def _shown(message: str) -> str:
    """An error may quote a job's command line."""
    from gpuscope._core import mask_secrets

    return mask_secrets(printable(message))


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(_shown(message))


def parser_for(*chosen: str) -> argparse.ArgumentParser:
    """A parser that lists every command, and knows the arguments of those chosen."""
    parser = _Parser(
        prog="gpuscope",
        description="A GPU profiler that says where the memory, the time and the energy went.",
        epilog="Start with: gpuscope record -o trace.bin -- python train.py",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"gpuscope {__version__}")
    groups = {"": parser.add_subparsers(metavar="COMMAND", required=True)}
    for name, summary in COMMANDS.items():
        parent, _, word = name.rpartition(" ")
        if parent not in groups:
            outer = groups[""].choices[parent]
            groups[parent] = outer.add_subparsers(metavar="COMMAND", prog=f"gpuscope {parent}")
        description = f"{summary[0].upper()}{summary[1:]}."
        command = groups[parent].add_parser(
            word, help=summary, description=description, allow_abbrev=False
        )
        if name in chosen:
            module = import_module(f"gpuscope.cli.{name.replace(' ', '_')}")
            module.configure(command)
            command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv) or ["--help"]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    try:
        status = _run(arguments)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # Python would otherwise complain of the pipe again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    # A panic in Rust is no `Exception`.
    except BaseException as error:
        if not (message := _explain(error)):
            raise
        print(f"gpuscope: {_shown(message)}", file=sys.stderr)
        return BAD_INPUT
    return status


def _run(arguments: list[str]) -> int:
    first, *rest = arguments
    command = words if (words := " ".join(arguments[:2])) in COMMANDS else first
    with ExitStack() as stack:
        if command in COMMANDS and command not in _UNGUARDED:
            import_module("gpuscope.cli._limits").size_polars(arguments)
            # Textual has its own way with signals, and must restore the terminal.
            if command != "tui":
                stack.enter_context(prompt_exit())
        args = parser_for(first, *(f"{first} {word}" for word in rest)).parse_args(arguments)
        return int(args.run(args))


def _explain(error: BaseException) -> str | None:
    """What to tell the user, unless the error is a bug."""
    limit = _ulimits.explain(error)
    if isinstance(error, GpuscopeError):
        cause = str(error)
    elif isinstance(error, OSError):
        cause = f"{error.filename}: " * bool(error.filename) + str(error.strerror or error)
    else:
        return limit
    return f"{cause}. {limit}" if limit else cause
