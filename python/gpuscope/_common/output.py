"""The one way in which files are written: whole or not at all, and never over another's work.

An output replaces only an empty file or an earlier output of its own kind, unless it is forced.
It never replaces an input.
"""

import gzip
import os
import re
import stat
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from gpuscope._common.signals import unwinding
from gpuscope.errors import WriteError

_HEAD_BYTES = 1 << 16


@dataclass(frozen=True)
class Kind:
    """A kind of output: what messages call it, and whether a file is an earlier one."""

    name: str
    recognises: Callable[[Path], bool]

    @staticmethod
    def starting(name: str, pattern: bytes) -> "Kind":
        """The kind whose files begin with a match of `pattern`, plain or gzipped."""

        def recognises(path: Path) -> bool:
            with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
                return bool(re.match(pattern, file.read(_HEAD_BYTES), re.DOTALL))

        return Kind(name, recognises)


@dataclass(frozen=True)
class Output:
    """A file to write. With no `kind`, nothing counts as an earlier output."""

    path: Path
    kind: Kind | None = None
    force: bool = False
    inputs: Sequence[Path] = ()
    """The files, or folders of Parquet tables, that it is made from."""

    def check(self) -> None:
        """Refuse now, before any long work, what `writing` would refuse."""
        if not os.path.exists(self.path):
            return
        found = self.path.stat()
        if not stat.S_ISREG(found.st_mode):
            cause = "it exists and is not a regular file"
        elif any(os.path.samestat(found, one) for one in self._input_stats):
            cause = "it is one of the inputs"
        elif self.force or not found.st_size:
            return
        elif not self._is_own():
            unlike = f", and is not {self.kind.name} from gpuscope" if self.kind else ""
            cause = f"it exists{unlike}. --force, or force=True, replaces it"
        elif not found.st_mode & stat.S_IWUSR:
            cause = "it is read-only. --force, or force=True, replaces it"
        else:
            return
        raise WriteError(f"cannot write {self.path}: {cause}")

    @contextmanager
    def writing(self) -> Iterator[Path]:
        """A scratch path to write to. It becomes `path` if the block ends without an error."""
        # A rename would replace a link, where the user meant what it leads to.
        target = Path(os.path.realpath(self.path))
        with write_errors(self.path), unwinding():
            self.check()
            with tempfile.TemporaryDirectory(dir=target.parent, prefix=".gpuscope-") as folder:
                scratch = Path(folder, self.path.name)
                try:
                    yield scratch
                except WriteError as error:
                    raise WriteError(str(error).replace(str(scratch), str(self.path))) from None
                with scratch.open("rb") as file:
                    os.fsync(file.fileno())
                # Some file systems have no modes.
                with suppress(OSError):
                    scratch.chmod(self._mode(target if target.exists() else scratch))
                # A file may have appeared there meanwhile.
                self.check()
                scratch.replace(target)

    def _is_own(self) -> bool:
        # Each reader has errors of its own for a foreign file.
        with suppress(Exception):
            return self.kind is not None and self.kind.recognises(self.path)
        return False

    @cached_property
    def _input_stats(self) -> list[os.stat_result]:
        found = []
        for path in self.inputs:
            for file in path.glob("*.parquet") if os.path.isdir(path) else [path]:
                # A file in an archive is named as in job.zip/rank0.json.
                with suppress(OSError):
                    found.append(next(filter(os.path.exists, (file, *file.parents)), file).stat())
        return found

    def _mode(self, model: Path) -> int:
        """The mode of `model`, closed to the group and to others if any input is."""
        mode = stat.S_IMODE(model.stat().st_mode)
        for found in self._input_stats:
            for read, every in ((stat.S_IRGRP, stat.S_IRWXG), (stat.S_IROTH, stat.S_IRWXO)):
                if stat.S_ISREG(found.st_mode) and not found.st_mode & read:
                    mode &= ~every
        return mode


@contextmanager
def write_errors(path: Path) -> Iterator[None]:
    """Turn the system's errors, and polars' for a full disk, into one that names `path`."""
    try:
        yield
    except Exception as error:
        # A GPU node may not have polars.
        polars = sys.modules.get("polars")
        if not isinstance(error, (OSError, polars.exceptions.PolarsError) if polars else OSError):
            raise
        cause = getattr(error, "strerror", None) or str(error).partition("\n")[0]
        raise WriteError(f"cannot write {path}: {cause}") from None
