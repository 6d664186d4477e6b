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
from importlib import import_module

from gpuscope import GpuscopeError, __version__
from gpuscope.reports.text import printable

BAD_INPUT = 2

_COMMANDS = {
    "record": "run a command and record what its GPUs do",
    "report": "show where the time, the memory and the energy went",
    "tui": "explore a trace in the terminal",
    "kernels": "list kernels, copies, API calls or ranges by the time they took",
    "memory": "show peak memory, what holds it, and why it ran out",
    "energy": "show the energy of the run and of each kernel",
    "info": "show what a trace holds, and what is wrong with it",
    "batch": "analyse many traces into Parquet tables, here or on Dask",
    "convert": "save any readable trace in gpuscope's format",
    "export": "write a trace as Parquet, CSV, a Perfetto trace or folded stacks",
    "tune": "find the GPU clock that saves a job the most energy",
    "doctor": "say what this machine can record, and how to mend what it cannot",
}


def _parser(chosen: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="gpuscope",
        description="A GPU profiler that says where the memory, the time and the energy went.",
        epilog="Start with: gpuscope record -o trace.bin -- python train.py",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"gpuscope {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, summary in _COMMANDS.items():
        description = f"{summary[0].upper()}{summary[1:]}."
        command = commands.add_parser(
            name, help=summary, description=description, allow_abbrev=False
        )
        if name == chosen:
            module = import_module(f"gpuscope.cli.{name}")
            module.configure(command)
            command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv) or ["--help"]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    try:
        args = _parser(arguments[0]).parse_args(arguments)
        status: int = args.run(args)
        sys.stdout.flush()
    except GpuscopeError as error:
        print(f"gpuscope: {printable(str(error))}", file=sys.stderr)
        return BAD_INPUT
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # Python would otherwise complain of the pipe again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        print(f"gpuscope: {printable(f'{where}{error.strerror or error}')}", file=sys.stderr)
        return BAD_INPUT
    return status
