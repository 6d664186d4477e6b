"""Where a recording goes, and how runs that are given the same path keep apart."""

import functools
import glob
import hashlib
import operator
import os
import re
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple, TextIO

from gpuscope.errors import UsageError, WriteError
from gpuscope.recording import _library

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
    "TORCHELASTIC_RESTART_COUNT",
    "MASTER_PORT",
    "FLUX_JOB_ID",
    "PBS_JOBID",
    "LSB_JOBID",
]
# The id of an array job and of its task, under Slurm, PBS, LSF and Grid Engine.
_ARRAYS = [
    ("SLURM_ARRAY_JOB_ID", "SLURM_ARRAY_TASK_ID"),
    ("PBS_ARRAY_ID", "PBS_ARRAY_INDEX"),
    ("LSB_JOBID", "LSB_JOBINDEX"),
    ("JOB_ID", "SGE_TASK_ID"),
]
# The bytes of a run file that are locked: one while it is read and changed, one while a run lasts.
_EDITING, _RUNNING = 0, 1


class Run(NamedTuple):
    """The run that this process records."""

    id: str
    rank: str | None  # set where a launcher has started several recorders alike
    array: str
    task: str

    @property
    def is_shared(self) -> bool:
        return self.rank is not None

    @classmethod
    def here(cls) -> "Run":
        env = os.environ
        tasks = (
            (_digest(env.get(job)), env[task])
            for job, task in _ARRAYS
            if env.get(task, "").isdecimal()
        )
        array, task = next(tasks, ("", ""))
        for rank, size in _WORLDS:
            if rank in env and env.get(size, "1") != "1":
                ids = [array, task, *map(env.get, (size, *_RUN_IDS))]
                return cls(_digest(ids), env[rank], array, task)
        return cls(os.urandom(8).hex(), None, array, task)


def _digest(value: object) -> str:
    return hashlib.blake2b(ascii(value).encode(), digest_size=8).hexdigest()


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

    def files(self) -> dict[str, os.stat_result]:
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
        files = {}
        for name in sorted(filter(os.path.isfile, filter(ours.fullmatch, found))):
            # Another rank may be replacing it just now.
            with suppress(FileNotFoundError):
                files[name] = os.stat(name)
        return files

    def is_stream(self) -> bool:
        """Whether it is a pipe or a device."""
        return os.path.exists(self.pattern) and not os.path.isfile(self.pattern)

    def _folder(self) -> Path:
        """The deepest folder that all processes share."""
        fixed = re.match("(?:[^%]|%%|%(?![hpr]))*", self.pattern)
        assert fixed
        return Path(os.path.dirname(fixed[0].replace("%%", "%")))

    def _hidden(self, suffix: str) -> Path:
        name = os.path.relpath(self.pattern, self._folder()).replace("%h", os.uname().nodename)
        return self._folder() / f".{name.replace('/', '-')}.{suffix}"

    def _beside(self, run: Run) -> "Target":
        stem, extension = os.path.splitext(self.given)
        return Target(f"{stem}.{f'task{run.task}' if run.array else run.id[:8]}{extension}")

    def claim(
        self, stack: ExitStack, run: Run, *, force: bool, how_to_force: str
    ) -> tuple["Target", dict[str, object]]:
        """Take the path, or one beside it if another run has it, until `stack` closes.

        Returns the target and the collector's settings. It deletes no trace: the collector does,
        once it has a new one to write. Raises OSError if the place cannot be written.

        A hidden run file names the run that has the path, and then the ranks that have joined it.
        So a late rank neither refuses nor replaces what an early one has written.
        """
        settings: dict[str, object] = {"output": self.pattern}
        if self.is_stream():
            return self, settings
        self._folder().mkdir(parents=True, exist_ok=True)
        # Only a write finds a full disk, a quota, or a file system that takes no files.
        with tempfile.TemporaryFile(dir=self._folder(), buffering=0) as trial:
            trial.write(b"?")
        # A process id is new in each run, so it takes no earlier trace's name.
        if "%p" in _FIELD.findall(self.pattern):
            return self, settings
        run_file, old_list, beside = self._hidden("run"), self._hidden("replace"), self._beside(run)
        with ExitStack() as opened:
            file = opened.enter_context(_open_locked(run_file))
            lines, earlier = file.read().splitlines(), self.files()
            if not _can_join(run, lines):
                _, array, task = [*" ".join(lines[:1]).split(" "), "", ""][:3]
                is_taken = bool(run.array) and array == run.array and task != run.task
                with suppress(FileNotFoundError):
                    is_taken |= _can_join(run, beside._hidden("run").read_text().splitlines())
                if earlier and not force and not is_taken:
                    if not lines:
                        run_file.unlink()
                    name = self.given if self.pattern in earlier else next(iter(earlier))
                    raise WriteError(f"{name} exists: {how_to_force} to replace it")
                if is_taken or not _lock(file, _RUNNING, "EX", "NB"):
                    if run.rank in (None, "0"):
                        _library.warn(
                            f"another run has {self.given}, so this one writes {beside.given}"
                        )
                    return beside.claim(stack, run, force=force, how_to_force=how_to_force)
                old_list.unlink(missing_ok=True)
                if earlier:
                    with open(old_list, "xb") as names:
                        names.write(b"\0".join(map(os.fsencode, earlier)))
                file.truncate(0)
                file.write(f"{run.id} {run.array} {run.task}\n")
            file.write(f"{run.rank}\n")
            file.flush()
            _lock(file, _RUNNING, "SH")
            _lock(file, _EDITING, "UN")
            stack.enter_context(opened.pop_all())
        if not run.is_shared:
            stack.callback(_remove, os.getpid(), [old_list] if run.array else [old_list, run_file])
        modes = (status.st_mode for status in earlier.values())
        settings["permissions"] = functools.reduce(operator.and_, modes, 0o666) | 0o600
        return self, settings | {"replace": old_list if old_list.exists() else None}


def _can_join(run: Run, lines: list[str]) -> bool:
    """A rank that has joined before is the first of a new run with the same ids."""
    return bool(lines) and lines[0].startswith(f"{run.id} ") and run.rank not in lines


def _lock(file: TextIO, byte: int, *kinds: str) -> bool:
    """False if another process holds it. Some cluster file systems have no locks."""
    import fcntl

    try:
        fcntl.lockf(file, sum(getattr(fcntl, f"LOCK_{kind}") for kind in kinds), 1, byte)
    except OSError as error:
        return not isinstance(error, BlockingIOError | PermissionError)
    return True


def _open_locked(path: Path) -> TextIO:
    while True:
        flags = os.O_RDWR | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW
        file = os.fdopen(os.open(path, flags, 0o666), "r+", errors="replace")
        _lock(file, _EDITING, "EX")
        # A run that has just ended may have removed it.
        if os.fstat(file.fileno()).st_nlink:
            return file
        file.close()


def _remove(pid: int, paths: list[Path]) -> None:
    # A forked child may leave the parent's block too.
    for path in paths if os.getpid() == pid else ():
        with suppress(OSError):
            path.unlink()
