"""Reads a user's suite from TOML. Every mistake is named with its key."""

import os
import re
import tomllib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from gpuscope._common.text_files import Mistake, read_text, shown, suggestion
from gpuscope.bench._jobs import BUILT_IN, BuiltIn, Command
from gpuscope.errors import ReadError

_MOST_RUNS = 100_000
_LONGEST_S = 10_000_000


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and "\0" not in value


def _is_word(value: Any) -> bool:
    return _is_text(value) or type(value) in (int, float)


def _is_command(value: Any) -> bool:
    words = value if isinstance(value, list) else [value]
    return bool(words and _is_text(words[0]) and words[0].strip()) and all(map(_is_word, words))


def _count(least: int) -> tuple[str, Callable[[Any], bool]]:
    wanted = f"a whole number from {least} to {_MOST_RUNS:,}"
    return wanted, lambda value: type(value) is int and least <= value <= _MOST_RUNS


# What each setting must be. Those at the top of a file are the defaults of its jobs.
_SETTINGS: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "command": ("a string for the shell, or a list of words", _is_command),
    "folder": ("a path", _is_text),
    "env": ("a table of variables", lambda value: isinstance(value, dict)),
    "warmup": _count(0),
    "repeats": _count(1),
    "timeout_s": (
        f"a number of seconds, above 0 and up to {_LONGEST_S:,}",
        lambda value: type(value) in (int, float) and 0 < value <= _LONGEST_S,
    ),
}
_SHARED = [name for name in _SETTINGS if name != "command"]


def read_suite(path: Path) -> list[BuiltIn | Command]:
    text = read_text(path)
    try:
        return _jobs(tomllib.loads(text), path.absolute().parent)
    except Mistake as error:
        raise ReadError(f"cannot read {path}: {error}") from None
    except (ValueError, RecursionError) as error:
        # The parser gives a line's number, and the line itself has the key.
        at = re.search(r"at line (\d+)", str(error))
        line = (text.split("\n")[int(at[1]) - 1] if at else text.rpartition("\n")[2]).strip()
        where = f": {shown(line)}" if line else ""
        raise ReadError(f"cannot read {path}: it is not TOML. {error}{where}") from None


def _jobs(content: dict[str, Any], home: Path) -> list[BuiltIn | Command]:
    _check_keys(content, ["builtin", "jobs", *_SHARED], "")
    names, tables = content.pop("builtin", []), content.pop("jobs", {})
    if isinstance(names, bool):
        names = list(BUILT_IN) if names else []
    if not isinstance(names, list) or not all(map(_is_text, names)):
        raise Mistake(f"builtin must be true or a list of jobs' names, not {shown(names)}")
    for name in names:
        if name not in BUILT_IN:
            raise Mistake(f"builtin has no job {shown(name)}: {suggestion(name, BUILT_IN)}")
    if not isinstance(tables, dict):
        raise Mistake("jobs must hold a table for each job, which starts with [jobs.NAME]")
    if not names and not tables:
        raise Mistake("it has no jobs: add [jobs.NAME] with a command")
    _check_settings(content, "")
    own = [_command(name, table, content, home) for name, table in tables.items()]
    return [*(BUILT_IN[name] for name in dict.fromkeys(names)), *own]


def _command(name: str, table: object, shared: dict[str, Any], home: Path) -> Command:
    where = f"jobs.{name}"
    if not isinstance(table, dict):
        raise Mistake(f"{where} must be a table with a command, under [jobs.NAME]")
    if name in BUILT_IN:
        raise Mistake(f"{where} has the name of a built-in job: choose another")
    _check_keys(table, _SETTINGS, f"{where}.")
    _check_settings(table, f"{where}.")
    if "command" not in table:
        raise Mistake(f"{where}.command is missing")
    settings = shared | table
    env = shared.get("env", {}) | table.get("env", {})
    settings["env"] = {variable: str(value) for variable, value in env.items()}
    settings["folder"] = home / os.path.expanduser(settings.get("folder", ""))
    if isinstance(table["command"], list):
        settings["command"] = list(map(str, table["command"]))
    return Command(name, **settings)


def _check_keys(table: dict[str, Any], known: Iterable[str], where: str) -> None:
    for key in table:
        if key not in known:
            raise Mistake(f"{where}{key} is not a setting: {suggestion(key, known)}")


def _check_settings(table: dict[str, Any], where: str) -> None:
    for key, value in table.items():
        wanted, holds = _SETTINGS[key]
        if not holds(value):
            raise Mistake(f"{where}{key} must be {wanted}, not {shown(value)}")
    for variable, value in table.get("env", {}).items():
        if not re.fullmatch("[^=\0]+", variable) or not _is_word(value):
            raise Mistake(f"{where}env.{variable} must be a variable's name, with text or a number")
