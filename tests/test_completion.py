"""Completion, by pressing Tab in each shell that is installed."""

import fcntl
import os
import pty
import select
import shutil
import subprocess
import termios

import pytest

SHELLS = {
    "bash": (["--norc", "-i"], "source _gpuscope"),
    "zsh": (["-f", "-i"], "fpath+=($PWD); autoload compinit; compinit -u -D"),
    "fish": (["--no-config", "-i"], "source _gpuscope"),
}
# Each line is typed with a Tab in the place of `|`.
LINES = {
    "mem| some| --form| mark|": "memory some-trace.bin --format markdown",
    "record -o some| -- cat some|": "record -o some-trace.bin -- cat some-trace.bin",
}


def own_the_terminal():
    os.setsid()
    fcntl.ioctl(0, termios.TIOCSCTTY, 0)


@pytest.mark.parametrize("shell", SHELLS)
def test_tab_completes_commands_paths_flags_and_choices(cli, tmp_path, shell):
    if not shutil.which(shell):
        pytest.skip(f"{shell} is not installed")
    (tmp_path / "_gpuscope").write_text(cli("completion", shell).stdout)
    (tmp_path / "some-trace.bin").touch()
    (tmp_path / "gpuscope").write_text('#!/bin/sh\necho "$*" >> typed\n')
    (tmp_path / "gpuscope").chmod(0o755)
    options, setup = SHELLS[shell]
    lines = [setup, *(f"gpuscope {line}".replace("|", "\t") for line in LINES), "exit", ""]
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "HOME": tmp_path, "TERM": "dumb"}

    keyboard, terminal = pty.openpty()
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], terminal)
    process = subprocess.Popen(
        [shell, *options], cwd=tmp_path, env=environment, preexec_fn=own_the_terminal, **streams
    )
    try:
        os.write(keyboard, "\n".join(lines).encode())
        for _ in range(10_000):
            if process.poll() is not None:
                break
            if select.select([keyboard], [], [], 0.01)[0]:
                os.read(keyboard, 1 << 16)
    finally:
        process.kill()
        process.wait()
        os.close(keyboard)
        os.close(terminal)
    assert (tmp_path / "typed").read_text().splitlines() == list(LINES.values())
