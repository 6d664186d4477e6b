"""`gpuscope completion`."""

import argparse

import shtab

from gpuscope.cli import COMMANDS, parser_for

_PLACES = {
    "bash": "~/.local/share/bash-completion/completions/gpuscope",
    "zsh": "_gpuscope in a folder on $fpath",
    "fish": "~/.config/fish/completions/gpuscope.fish",
}
# Arguments that are shown by one of these words complete to paths.
_PATH_WORDS = ("TRACE", "PATH", "FILE", "DIR", "FOLDER", "CSV", "BEFORE", "AFTER")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shell", choices=list(_PLACES))
    places = "; ".join(f"for {shell} as {place}" for shell, place in _PLACES.items())
    parser.epilog = f"Save the output: {places}."


def _mark_paths(parser: argparse.ArgumentParser) -> None:
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                _mark_paths(command)
        elif action.metavar in _PATH_WORDS or action.nargs == argparse.REMAINDER:
            vars(action)["complete"] = shtab.FILE


def run(args: argparse.Namespace) -> int:
    parser = parser_for(*COMMANDS)
    _mark_paths(parser)
    print(shtab.complete(parser, args.shell))
    return 0
