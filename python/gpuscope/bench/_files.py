"""What the readers of suites and of results share."""

import codecs
import difflib
from collections.abc import Iterable
from pathlib import Path

from gpuscope.errors import ReadError

_MOST_MIB = 16


class Mistake(Exception):
    """Something is wrong in a file. The reader adds the file's name."""


def read_text(path: Path) -> str:
    """A file's text, however an editor or a Windows shell saved it."""
    try:
        with path.open("rb") as file:
            content = file.read((_MOST_MIB << 20) + 1)
    except OSError as error:
        raise ReadError(f"cannot read {path}: {error.strerror}") from None
    if len(content) > _MOST_MIB << 20:
        raise ReadError(f"cannot read {path}: it is over the limit of {_MOST_MIB} MiB")
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = content.decode("utf-16" if wide else "utf-8-sig")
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
