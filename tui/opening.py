"""Opens the trace, and opens it again when its files grow."""

import glob
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from gpuscope import Trace
from gpuscope.tui.scope import Scope


def _files(pattern: str) -> Iterator[str]:
    for path in [pattern] if os.path.exists(pattern) else glob.glob(pattern):
        yield path
        for folder in (path, f"{path}.parts"):
            yield from glob.glob(os.path.join(glob.escape(folder), "*"))


class Opener:
    """`load` gives the trace. `paths` are the files, folders or globs that it reads."""

    def __init__(self, load: Callable[[], Trace], paths: Sequence[str]) -> None:
        self._load, self._paths = load, paths
        self._seen: dict[str, tuple[int, int]] | None = None

    @property
    def label(self) -> str:
        more = f" +{len(self._paths) - 1}" if len(self._paths) > 1 else ""
        return "".join(Path(path).name for path in self._paths[:1]) + more

    def open_if_changed(self) -> Scope | None:
        """The trace, unless its files are as they were last time. Call it from a job."""
        found = {}
        for file in (file for pattern in self._paths for file in _files(pattern)):
            try:
                status = os.stat(file)
            except OSError:
                continue
            found[file] = status.st_size, status.st_mtime_ns
        if found == self._seen:
            return None
        self._seen = found
        return self.open()

    def open(self) -> Scope:
        return Scope(self._load())
