"""Where a recording goes, and what must happen to an earlier one there."""

import contextlib
import glob
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

from gpuscope.errors import UsageError, WriteError

_FIELD = re.compile("(%[hpr%])")

# The rank and the size that each launcher sets, innermost launcher first.
_WORLDS = [
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("PMIX_RANK", "SLURM_STEP_NUM_TASKS"),
    ("PALS_RANKID", "PALS_APID"),
    ("FLUX_TASK_RANK", "FLUX_JOB_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
]
# What tells one parallel run from the next, and is the same on all its hosts.
_RUN_IDS = [
    "SLURM_JOB_ID",
    "SLURM_STEP_ID",
    "PMIX_NAMESPACE",
    "OMPI_MCA_ess_base_jobid",
    "TORCHELASTIC_RUN_ID",
    "FLUX_JOB_ID",
    "PBS_JOBID",
    "LSB_JOBID",
]


def parallel_rank() -> tuple[str, str] | None:
    """This process's rank and the name of its run, if it is one of several started alike."""
    for rank, size in _WORLDS:
        if rank in os.environ and os.environ.get(size, "1") != "1":
            return os.environ[rank], repr([os.environ.get(name) for name in (size, *_RUN_IDS)])
    return None


class Target:
    """An output path, in which %h, %p and %r stand for the host, the process id and the rank."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.given = os.fspath(path)
        if not os.path.basename(self.given) or "\0" in self.given or os.path.isdir(self.given):
            raise UsageError(f"{self.given!r} is not a file's name: give one such as trace.bin")
        path = os.path.expanduser(self.given)
        if os.path.islink(path) and (os.path.isfile(path) or not os.path.exists(path)):
            path = os.path.realpath(path).replace("%", "%%")
        # Absolute, because the job may change its folder before it starts CUDA.
        self.pattern = os.path.join(os.getcwd().replace("%", "%%"), path)

    def glob(self) -> str:
        """A path that opens all of the recording."""
        return _FIELD.sub(lambda field: "%" if field[0] == "%%" else "*", self.given)

    def files(self) -> list[Path]:
        """The traces at this path now. With %h, only those of this host."""
        literal = {"%h": os.uname().nodename, "%%": "%"}
        pieces = [
            None if piece in ("%p", "%r") else literal.get(piece, piece)
            for piece in _FIELD.split(self.pattern)
        ]
        wide = "".join("*" if piece is None else glob.escape(piece) for piece in pieces)
        exact = "".join(r"\d+" if piece is None else re.escape(piece) for piece in pieces)
        found = glob.glob(wide) + glob.glob(f"{wide}.parts/*.bin")
        ours = re.compile(rf"{exact}(\.parts/[^/]+)?", re.DOTALL)
        return sorted(Path(name) for name in found if ours.fullmatch(name) and os.path.isfile(name))

    def _folder(self) -> Path:
        """The deepest folder that all processes share."""
        fixed = re.match("(?:[^%]|%%|%(?![hpr]))*", self.pattern)
        assert fixed
        return Path(os.path.dirname(fixed[0].replace("%%", "%")))

    def prepare(self, *, force: bool, how_to_force: str) -> None:
        """Make way for a new trace. Raises OSError if the place cannot be written."""
        if os.path.exists(self.pattern) and not os.path.isfile(self.pattern):
            return
        folder = self._folder()
        folder.mkdir(parents=True, exist_ok=True)
        # Only a write finds a full disk, a quota, or a file system that takes no files.
        with tempfile.TemporaryFile(dir=folder, buffering=0) as trial:
            trial.write(b"?")
        # A process id is new in each run, so it takes no earlier trace's name.
        if "%p" in _FIELD.findall(self.pattern):
            return
        with self._first_of_its_run(folder) as first:
            earlier = self.files() if first else []
            if earlier and not force:
                name = self.given if Path(self.pattern) in earlier else earlier[0]
                raise WriteError(f"{name} exists: {how_to_force} to replace it")
            for file in earlier:
                file.unlink(missing_ok=True)
            for parts in {file.parent for file in earlier if file.parent.suffix == ".parts"}:
                with contextlib.suppress(OSError):
                    parts.rmdir()

    @contextlib.contextmanager
    def _first_of_its_run(self, folder: Path) -> Iterator[bool]:
        """Whether what is at the path is older than this run.

        `srun gpuscope record` starts many launchers, and a late one must neither refuse nor
        delete what an early one's job has written. So each signs a hidden list. One that finds
        the name of another run there, or its own rank, is the first of a new run.
        """
        import fcntl

        member = parallel_rank()
        if member is None:
            yield True
            return
        rank, run = member
        name = os.path.relpath(self.pattern, folder).replace("%h", os.uname().nodename)
        with open(folder / f".{name.replace('/', '-')}.ranks", "a+", errors="replace") as roll:
            # Some cluster file systems have no locks. Starting CUDA takes far longer than this.
            with contextlib.suppress(OSError):
                fcntl.flock(roll, fcntl.LOCK_EX)
            roll.seek(0)
            lines = roll.read().splitlines()
            first = lines[:1] != [run] or rank in lines
            yield first
            if first:
                roll.truncate(0)
            roll.write(f"{run}\n{rank}\n" if first else f"{rank}\n")
