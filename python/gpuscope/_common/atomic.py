"""Output files that appear whole or not at all."""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gpuscope.errors import WriteError


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A scratch path to write to. It replaces `path` if the block ends without an error."""
    # A rename would replace a link or a device, where the user meant what it leads to.
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise WriteError(f"cannot write {path}: it exists and is not a regular file")
    try:
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".gpuscope-") as folder:
            yield Path(folder, target.name)
            os.replace(Path(folder, target.name), target)
    except Exception as error:
        # polars has an error of its own for a full disk. A GPU node may not have polars.
        polars = sys.modules.get("polars")
        if not isinstance(error, (OSError, polars.exceptions.ComputeError) if polars else OSError):
            raise
        cause = getattr(error, "strerror", None) or str(error).partition("\n")[0]
        raise WriteError(f"cannot write {path}: {cause}") from None
