"""Short recordings of one command at several sizes: what `gpuscope fit --sizes` makes."""

import os
import subprocess
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from gpuscope import hooks
from gpuscope.errors import MissingDataError, UsageError


def record_sizes(
    command: Sequence[str], sizes: Iterable[int], folder: Path, steps: int, *, force: bool = False
) -> dict[int, Path]:
    """Run a command with each size in place of `{}`, and end it after `steps` optimizer steps."""
    if not any("{}" in word for word in command):
        raise UsageError(
            "put {} where the size goes: gpuscope fit --sizes 2,4 -- python train.py --batch {}"
        )
    folder.mkdir(parents=True, exist_ok=True)
    paths = {size: folder / f"size-{size}.bin" for size in sizes}
    env = os.environ | {hooks.EXIT_AFTER_STEPS: str(steps)}
    for size, path in paths.items():
        record = [sys.executable, "-m", "gpuscope", "record", "-o", str(path), *["-f"] * force]
        job = [word.replace("{}", str(size)) for word in command]
        # Standard output is kept for the answer.
        status = subprocess.run([*record, "--", *job], env=env, stdout=2).returncode
        if status or not path.exists():
            why = f"ended with status {status}" if status else "left no trace"
            raise MissingDataError(f"the job {why} at size {size}")
    return paths
