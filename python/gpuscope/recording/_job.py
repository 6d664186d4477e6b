"""Runs the job, and passes on its signals and its exit status."""

import contextlib
import ctypes
import os
import resource
import signal
import subprocess
from collections.abc import Callable, Mapping, Sequence

from gpuscope.errors import UsageError

_FORWARDED = {
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGQUIT,
    signal.SIGTERM,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGALRM,
}
_PR_SET_PDEATHSIG = 1
_SI_KERNEL = 0x80
# How long a sender may take between signalling us and signalling the rest of the job.
_SPREAD_S = 0.05


class Supervisor:
    """Holds back this process's signals, so that it outlives the job and can pass them on.

    Enter it before starting any thread, since a thread inherits what is held back.
    """

    def __enter__(self) -> "Supervisor":
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*_FORWARDED, signal.SIGCHLD})
        self._prctl = ctypes.CDLL(None).prctl
        self._sentinel: subprocess.Popen[bytes] | None = None
        return self

    def __exit__(self, *_: object) -> None:
        # What came too late for the job must not replace its exit status with ours.
        while signal.sigtimedwait(_FORWARDED, 0):
            pass
        signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)

    def run(
        self, command: Sequence[str], env: Mapping[str, str], on_start: Callable[[], object] = tuple
    ) -> int:
        """The job's exit status, or minus the signal that ended it."""
        self._replace_sentinel()
        try:
            job = self._start(command, env)
            on_start()
            while job.poll() is None:
                info = signal.sigwaitinfo({*_FORWARDED, signal.SIGCHLD})
                if info.si_signo != signal.SIGCHLD and not self._job_has_it(job.pid, info):
                    job.send_signal(info.si_signo)
        finally:
            self._stop_sentinel()
        return job.returncode

    def _start(self, command: Sequence[str], env: Mapping[str, str]) -> subprocess.Popen[bytes]:
        try:
            # MPI and make hand their children open files.
            return subprocess.Popen(command, env=env, close_fds=False, preexec_fn=self._in_job)
        except OSError as error:
            raise UsageError(f"{command[0]}: cannot be run: {error.strerror}") from None

    def _in_job(self) -> None:
        # SIGKILL cannot be forwarded, so the kernel does that.
        self._prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)

    def _job_has_it(self, pid: int, info: "signal.struct_siginfo") -> bool:
        """Whether a signal went to the whole process group.

        Ctrl-C, `timeout` and Slurm signal the job as well as us, and a second SIGINT or SIGTERM
        would cut short its saving of a checkpoint. Nothing in a signal tells, so an
        idle sentinel process waits in the group: if the signal has killed it, the job got one too.
        """
        to_all = info.si_code == _SI_KERNEL and info.si_signo in (signal.SIGINT, signal.SIGQUIT)
        if self._sentinel is not None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                to_all |= self._sentinel.wait(_SPREAD_S) == -info.si_signo
                self._replace_sentinel()
        return to_all and os.getpgid(pid) == os.getpgrp()

    def _replace_sentinel(self) -> None:
        def unguard() -> None:
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            for number in _FORWARDED:
                signal.signal(number, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_SETMASK, [])

        self._stop_sentinel()
        with contextlib.suppress(OSError):
            nowhere = subprocess.DEVNULL
            self._sentinel = subprocess.Popen(
                ["/bin/cat"],
                stdin=subprocess.PIPE,
                stdout=nowhere,
                stderr=nowhere,
                preexec_fn=unguard,
            )

    def _stop_sentinel(self) -> None:
        if self._sentinel is not None:
            self._sentinel.communicate()
            self._sentinel = None


def pass_on(status: int) -> int:
    """Our own exit status. If a signal ended the job, the same one ends this process."""
    if status >= 0:
        return status
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if -status != signal.SIGKILL:
        signal.signal(-status, signal.SIG_DFL)
    signal.raise_signal(-status)
    # Only the first process of a container survives that.
    return 128 - status
