"""Locks clocks, and sees that they are restored however this process ends.

A guardian process learns of each lock before it is taken. When its pipe closes or its parent is
gone, it resets whatever is still locked. Running this module starts the guardian.
"""

import os
import select
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from gpuscope._common.nvml import Gpu as ReadOnlyGpu
from gpuscope._common.nvml import Nvml, NvmlError

SM, MEMORY = "Gpu", "Memory"
_PARENT_CHECK_S = 0.1


class Gpu(ReadOnlyGpu):
    """A device whose clocks can be locked. No other code changes a GPU."""

    def lock(self, domain: str, mhz: int) -> None:
        """`domain` is `Gpu` for the SM clock, or `Memory`, as in NVML's names."""
        self._nvml.call(f"nvmlDeviceSet{domain}LockedClocks", self._handle, mhz, mhz)

    def reset(self, domain: str) -> None:
        self._nvml.call(f"nvmlDeviceReset{domain}LockedClocks", self._handle)


class Locks:
    """The same clocks on several GPUs."""

    def __init__(self, gpus: Sequence[Gpu]) -> None:
        self._gpus = gpus
        self._held: list[tuple[Gpu, str]] = []
        self._guardian: subprocess.Popen[bytes] | None = None

    def _start_guardian(self) -> subprocess.Popen[bytes]:
        package = str(Path(__file__).parents[2])
        code = f"import sys; sys.path.insert(0, {package!r}); import {__name__} as m; m.guard()"
        # In a session of its own, a signal to the job's process group does not reach it.
        guardian = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", code],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
        )
        assert guardian.stdout
        with guardian.stdout as answer:
            if answer.read(1):
                return guardian
        _dismiss(guardian)
        raise NvmlError("the process that would restore the clocks did not start")

    def _tell(self, line: str) -> None:
        assert self._guardian
        assert self._guardian.stdin
        self._guardian.stdin.write(f"{line}\n".encode())

    def check(self) -> None:
        """Replace a guardian that has died."""
        if self._guardian and self._guardian.poll() is not None:
            _dismiss(self._guardian)
            self._guardian = self._start_guardian()
            for gpu, domain in self._held:
                self._tell(f"+ {domain} {gpu.device}")

    def set(self, domain: str, mhz: int | None) -> None:
        """Lock one kind of clock, or with `None` give it back to the driver."""
        self.check()
        if mhz is None:
            self._release([held for held in self._held if held[1] == domain])
            return
        self._guardian = self._guardian or self._start_guardian()
        for gpu in self._gpus:
            if (gpu, domain) in self._held:
                gpu.lock(domain, mhz)
                continue
            self._tell(f"+ {domain} {gpu.device}")
            try:
                gpu.lock(domain, mhz)
            except NvmlError:
                self._tell(f"- {domain} {gpu.device}")
                raise
            self._held.append((gpu, domain))

    def _release(self, locks: list[tuple[Gpu, str]]) -> None:
        failure = None
        for gpu, domain in locks:
            try:
                gpu.reset(domain)
            except NvmlError as error:
                failure = error
                continue
            self._held.remove((gpu, domain))
            with suppress(BrokenPipeError):
                self._tell(f"- {domain} {gpu.device}")
        if failure:
            raise failure

    def close(self) -> None:
        """Restore every clock. The guardian tries again any that fails, and reports it."""
        with suppress(NvmlError):
            self._release(list(self._held))
        if self._guardian:
            with suppress(BrokenPipeError):
                # A forked child may hold the pipe open, so closing it is not enough.
                self._tell("done")
            _dismiss(self._guardian)
            self._guardian = None


def _dismiss(guardian: subprocess.Popen[bytes]) -> None:
    assert guardian.stdin
    guardian.stdin.close()
    guardian.wait()


def guard() -> None:
    for name in ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2"):
        signal.signal(getattr(signal, name), signal.SIG_IGN)
    parent, nvml = os.getppid(), Nvml()
    os.write(1, b"!")
    told = b""
    while not told.endswith(b"done\n"):
        orphaned = os.getppid() != parent
        if select.select([0], [], [], 0 if orphaned else _PARENT_CHECK_S)[0]:
            if not (more := os.read(0, 4096)):
                break
            told += more
        elif orphaned:
            break
    lines = [line.split(" ", 2) for line in told.decode().splitlines() if line != "done"]
    for (domain, device), sign in {
        (domain, device): sign for sign, domain, device in lines
    }.items():
        try:
            if sign == "+":
                Gpu(nvml, device).reset(domain)
        except NvmlError as error:
            advice = f"run `nvidia-smi -i {device} {'-rgc' if domain == SM else '-rmc'}`"
            print(f"gpuscope: a clock is still locked ({error}): {advice}", file=sys.stderr)
