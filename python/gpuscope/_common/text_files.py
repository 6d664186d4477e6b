"""What the readers of small files that people edit share: suites, results and tables of runs."""

import difflib
import json
from collections.abc import Iterable
from pathlib import Path

from gpuscope.errors import ReadError


class Mistake(Exception):
    """Something is wrong in a file. The reader adds the file's name."""


def read_text(path: Path, most_mib: int = 16, errors: str = "strict") -> str:
    """A file's text, however an editor or a Windows shell saved it."""
    try:
        with path.open("rb") as file:
            content = file.read((most_mib << 20) + 1)
    except OSError as error:
        raise ReadError(f"cannot read {path}: {error.strerror}") from None
    if len(content) > most_mib << 20:
        raise ReadError(f"cannot read {path}: it is over the limit of {most_mib} MiB")
    try:
        text = content.decode(json.detect_encoding(content), errors)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ReadError(f"cannot read {path}: line {line} is not text in UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def suggestion(word: str, known: Iterable[str]) -> str:
    choices = list(known)
    close = difflib.get_close_matches(word, choices, 1)
    return f"did you mean {close[0]}?" if close else f"choose from {', '.join(choices)}"


def shown(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:59]}…"
