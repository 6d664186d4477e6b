"""Reads the source files that a trace names. A trace may name anything, so each is checked."""

import os
import stat
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from rich.syntax import Syntax
from rich.text import Text

from gpuscope import ReadError
from gpuscope.reports.text import printable

MOST_BYTES = 4 << 20
_CONTEXT_LINES = 120
_LONGEST_LINE = 400
_MOST_PARTS = 32


@dataclass(frozen=True)
class Excerpt:
    path: Path
    first_line: int
    lines: list[Text]
    line: int


def _candidates(file: str, folders: Sequence[Path]) -> Iterator[Path]:
    """The path as recorded, then ever shorter tails of it: the job may have run elsewhere."""
    yield Path(file)
    parts = PurePosixPath(file.replace("\\", "/").lstrip("/")).parts[-_MOST_PARTS:]
    for first in range(len(parts)):
        yield from (folder.joinpath(*parts[first:]) for folder in folders)


def _read(path: Path) -> str:
    # With O_NONBLOCK, a file swapped for a pipe since it was checked cannot make us wait.
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY), "rb") as file:
        status = os.fstat(file.fileno())
        if not stat.S_ISREG(status.st_mode):
            raise ReadError(f"{path} is not a regular file.")
        if status.st_size > MOST_BYTES:
            raise ReadError(f"{path} is over {MOST_BYTES >> 20} MiB, too large to be source.")
        # Files under /proc claim no size, and some never end.
        content = file.read(status.st_size)
    if b"\0" in content:
        raise ReadError(f"{path} is not text.")
    return content.decode("utf-8-sig", errors="replace")


def excerpt(file: str, line: int, folders: Sequence[Path], theme: str) -> Excerpt:
    """The lines around `line`, highlighted, from wherever the file is found first."""
    path = next((path for path in _candidates(file, folders) if os.path.isfile(path)), None)
    if path is None:
        raise ReadError(f"To see the source, start in the project's folder: {file} is not here.")
    try:
        lines = _read(path).replace("\r\n", "\n").split("\n")
    except OSError as error:
        raise ReadError(f"Cannot read {path}: {error.strerror}.") from None
    if not 1 <= line <= len(lines):
        raise ReadError(f"{path} has no line {line}, so it is not the version that ran.")
    # Starting inside a string would turn the colours inside out, so begin at a definition.
    starts = range(max(0, line - _CONTEXT_LINES), -1, -1)[:_CONTEXT_LINES]
    tops = (n for n in starts if lines[n].lstrip().startswith(("def ", "class ")))
    first = next(tops, starts[-1])
    shown = lines[first : line + _CONTEXT_LINES]
    code = "\n".join(printable(text[:_LONGEST_LINE].expandtabs(4)) for text in shown)
    lexer = "python" if path.suffix == ".py" else "cuda"
    colored = Syntax("", lexer, theme=theme, background_color="default").highlight(code)
    return Excerpt(path, first + 1, list(colored.split(allow_blank=True)), line)
