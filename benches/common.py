"""Times work in a child process, so that its peak memory is its own."""

import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

Command = Sequence[str | os.PathLike[str]]

# A child's ru_maxrss starts at its parent's size. So a bare interpreter is the parent,
# and not the benchmark, which may have built large inputs.
_MEASURE = """
import os, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawnp(sys.argv[2], sys.argv[2:], os.environ), 0)
print(time.perf_counter() - start, usage.ru_maxrss, file=open(sys.argv[1], "w"))
sys.exit(os.waitstatus_to_exitcode(status))
"""


@dataclass(frozen=True)
class Run:
    seconds: float
    peak_mb: float
    stdout: str


def require_release_build() -> None:
    from gpuscope import _core

    if _core.DEBUG_BUILD:
        sys.exit("this is a debug build of gpuscope: its timings would mean nothing")


def python(code: str, *arguments: object) -> Command:
    return [sys.executable, "-c", code, *map(str, arguments)]


def gpuscope(*arguments: object) -> Command:
    return [sys.executable, "-m", "gpuscope", *map(str, arguments)]


def run(command: Command, env: Mapping[str, str] | None = None) -> Run:
    """The wall time and peak resident memory of one command, with gpuscope's cache off."""
    with tempfile.NamedTemporaryFile("r") as figures:
        done = subprocess.run(
            [sys.executable, "-S", "-c", _MEASURE, figures.name, *command],
            env={**os.environ, "GPUSCOPE_NO_CACHE": "1", **(env or {})},
            capture_output=True,
            text=True,
        )
        if done.returncode:
            sys.exit(f"{command[0]} failed:\n{done.stderr}")
        seconds, peak = map(float, figures.read().split())
    return Run(seconds, peak * (1 if sys.platform == "darwin" else 1024) / 1e6, done.stdout)


def compare(commands: Mapping[str, Command], repeats: int = 3) -> dict[str, Run]:
    """Run the commands in turn, several times. Gives each one's median time and highest peak."""
    runs: dict[str, list[Run]] = {name: [] for name in commands}
    for _ in range(repeats):
        for name, command in commands.items():
            runs[name].append(run(command))
    results = {}
    for name, each in runs.items():
        seconds = [one.seconds for one in each]
        peak = max(one.peak_mb for one in each)
        results[name] = Run(statistics.median(seconds), peak, each[-1].stdout)
        spread = f"{min(seconds):.2f} to {max(seconds):.2f}"
        print(f"{name:<36} {results[name].seconds:8.2f} s ({spread}) {peak:8.0f} MB", flush=True)
    return results
