"""The processes that do the work, so that no job's crash or hang is the suite's."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from gpuscope.bench._jobs import BuiltIn, Command
from gpuscope.bench._timing import Failure, Timing

_PATIENCE_S = 900
_LAST_WORDS_BYTES = 400
_WAKE_S = 0.2

_T = TypeVar("_T")


class _Child:
    """A process in a group of its own. Closing it ends all that it started."""

    def __init__(self, command: str | list[str], **options: Any) -> None:
        with ExitStack() as stack:
            self._log = stack.enter_context(tempfile.TemporaryFile())
            options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL} | options
            try:
                self.process = subprocess.Popen(
                    command,
                    shell=isinstance(command, str),
                    stderr=self._log,
                    start_new_session=True,
                    **options,
                )
            except OSError as error:
                raise Failure(f"{error.filename or 'cannot start'}: {error.strerror}") from None
            except UnicodeEncodeError as error:
                raise Failure(f"the locale cannot spell {error.object!a}") from None
            stack.enter_context(self.process)
            stack.callback(self._kill)
            self.close = stack.pop_all().close
        self._late_s: float | None = None

    def _kill(self) -> None:
        with suppress(OSError):
            os.killpg(self.process.pid, signal.SIGKILL)

    def within(self, seconds: float, wait: Callable[[], _T]) -> _T:
        """What a blocking call gives. If it takes too long, the process is killed.

        `Popen.wait` has a timeout too, but it polls, which would add up to 50 ms to a time.
        """
        answers: SimpleQueue[_T] = SimpleQueue()
        threading.Thread(target=lambda: answers.put(wait()), daemon=True).start()
        until = time.monotonic() + seconds
        while (left := until - time.monotonic()) > 0:
            # A signal that went to another thread is handled only when this one wakes.
            with suppress(Empty):
                return answers.get(timeout=min(left, _WAKE_S))
        self._late_s = seconds
        self._kill()
        return answers.get()

    def failure(self) -> Failure:
        """Why it ended, with the last line of its stderr."""
        status = self.process.wait()
        if self._late_s is not None:
            return Failure(f"timed out after {self._late_s:g} s")
        cause = f"exit status {status}" if status >= 0 else signal.strsignal(-status)
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - _LAST_WORDS_BYTES))
        lines = self._log.read().decode(errors="replace").strip().splitlines()
        return Failure(": ".join([str(cause), *lines[-1:]]))


def run_command(job: Command, env: Mapping[str, str]) -> None:
    with closing(_Child(job.command, cwd=job.folder, env={**env, **job.env})) as child:
        if child.within(job.timeout_s, child.process.wait):
            raise child.failure()


class Worker:
    """Runs built-in cases. One process serves until it fails, as PyTorch is slow to import."""

    def __init__(self, env: Mapping[str, str]) -> None:
        self._env = env
        self._child: _Child | None = None

    def measure(self, job: BuiltIn, case: str, seconds: float) -> Timing:
        package = str(Path(__file__).parents[2])
        # The user's folder is left off the path, where a random.py would shadow Python's.
        code = f"import sys; sys.path[0] = {package!r}; import gpuscope.bench._worker as w"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        command = [sys.executable, "-c", f"{code}; w.serve()"]
        child = self._child = self._child or _Child(command, env=self._env, **pipes)
        assert child.process.stdin
        assert child.process.stdout
        with suppress(BrokenPipeError):
            child.process.stdin.write(f"{json.dumps([job.name, case, seconds])}\n".encode())
        line = child.within(_PATIENCE_S + 2 * seconds, child.process.stdout.readline)
        answer = json.loads(line) if line else {"error": str(child.failure()), "spent": True}
        if answer.get("spent"):
            self.close()
        if "error" in answer:
            raise Failure(answer["error"])
        return Timing(**answer)

    def close(self) -> None:
        if self._child:
            self._child.close()
            self._child = None
