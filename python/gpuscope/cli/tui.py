"""`gpuscope tui`."""

import argparse
import os
import sys
from functools import partial

import gpuscope
from gpuscope._engine.handle import no_trace_warnings
from gpuscope.cli import _input
from gpuscope.tui import jobs
from gpuscope.tui.app import Explorer
from gpuscope.tui.opening import Opener


def configure(parser: argparse.ArgumentParser) -> None:
    _input.add_arguments(parser)
    parser.add_argument("--follow", action="store_true", help="keep up with a growing trace")
    parser.add_argument(
        "--against", metavar="BEFORE", help="open on what has changed since this earlier trace"
    )
    parser.add_argument(
        "--theme", choices=["dark", "light"], help="default: dark, unless COLORFGBG says otherwise"
    )
    parser.epilog = "Press ? for the keys, and q to quit."


def _terminal_theme() -> str:
    """Some terminals give their colours' numbers in COLORFGBG. 7 and 15 are the whites."""
    return "light" if os.environ.get("COLORFGBG", "").endswith((";7", ";15")) else "dark"


def run(args: argparse.Namespace) -> int:
    load = partial(_input.load, args)
    # The Overview lists the damage.
    with no_trace_warnings():
        # Textual draws on stderr.
        if not (os.isatty(0) and sys.stderr.isatty()):
            for path in {None, args.against}:
                load(path)
            raise gpuscope.UsageError(
                "tui needs a terminal. Use `ssh -t` or `srun --pty`, or else `gpuscope report`"
            )
        theme = args.theme or _terminal_theme()
        against = Opener(partial(load, args.against), [args.against]) if args.against else None
        opener = Opener(load, args.traces)
        app = Explorer(opener, follow=args.follow, theme=theme, against=against)
        error = app.run()
    if jobs.faults:
        raise jobs.faults[0]
    if error:
        raise error
    return app.return_code or 0
