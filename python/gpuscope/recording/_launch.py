"""Recording another program: what `gpuscope record` does."""

import ctypes
import os
import shlex
import shutil
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from gpuscope import hooks
from gpuscope.errors import UsageError
from gpuscope.recording import _accesses, _library, _marks
from gpuscope.recording._job import Supervisor
from gpuscope.recording._paths import Target, parallel_rank


@dataclass(frozen=True)
class Options:
    force: bool = False
    tensors: bool = True
    operators: bool = False
    sensors_only: bool = False
    delay_s: float = 0.0
    duration_s: float | None = None
    separate_energy_s: float | None = None
    counters: bool = False
    accesses: _accesses.Accesses = field(default_factory=_accesses.Accesses)


def launch(command: Sequence[str], output: str, options: Options) -> int:
    """Run and record a command. Returns its exit status, or minus the signal that ended it."""
    target = Target(output)
    _library.path()
    if shutil.which(command[0]) is None:
        cause = "it is not executable" if os.path.exists(command[0]) else "no such command"
        raise UsageError(f"{command[0]}: {cause}")
    trouble = _prepare(target, options)
    with Supervisor() as supervisor:
        if trouble:
            _library.warn(f"{trouble}. The job runs unrecorded.")
            marks = {_marks.VARIABLE: os.devnull} if options.sensors_only else {}
            return supervisor.run(command, {**os.environ, **marks})
        earlier = set(target.files())
        started_ns = time.time_ns()
        settings = _settings(target, options, started_ns)
        if options.sensors_only:
            status = _run_with_sensors(supervisor, command, settings)
        else:
            status = supervisor.run(command, _environment(command, settings, options))
        delayed = time.time_ns() - started_ns < options.delay_s * 1e9
        sizes = [file.stat().st_size for file in target.files() if file not in earlier]
        _say_what_was_written(
            target, sizes, delayed, "energy" if options.sensors_only else "report"
        )
    return status


def _prepare(target: Target, options: Options) -> str | None:
    """Make way for the trace, or say why there can be none."""
    if not options.sensors_only and (tool := _library.other_tool()):
        return f"another profiler is injected ({tool}), and CUPTI serves only one"
    try:
        target.prepare(force=options.force, how_to_force="pass --force")
    except OSError as error:
        return f"cannot write {target.given}: {error.strerror}"
    return None


def _settings(target: Target, options: Options, now_ns: int) -> dict[str, str]:
    settings = {"GPUSCOPE_OUTPUT": target.pattern}
    start_ns = now_ns + round(options.delay_s * 1e9)
    if options.delay_s:
        settings["GPUSCOPE_START_NS"] = str(start_ns)
    if options.duration_s is not None:
        settings["GPUSCOPE_END_NS"] = str(start_ns + round(options.duration_s * 1e9))
    if options.separate_energy_s is not None:
        settings["GPUSCOPE_SEPARATE_ENERGY"] = str(options.separate_energy_s)
    if options.counters:
        settings["GPUSCOPE_COUNTERS"] = "1"
    return settings | options.accesses.settings()


def _environment(
    command: Sequence[str], settings: dict[str, str], options: Options
) -> dict[str, str]:
    collector = str(_library.path())
    # An outer `gpuscope record` has settings of its own.
    stale = (
        "GPUSCOPE_START_NS",
        "GPUSCOPE_END_NS",
        "GPUSCOPE_SEPARATE_ENERGY",
        "GPUSCOPE_COUNTERS",
        *_accesses.VARIABLES,
    )
    env = {name: value for name, value in os.environ.items() if name not in stale} | settings
    env["GPUSCOPE_PACKAGES"] = _library.packages(command[0])
    env["CUDA_INJECTION64_PATH"] = env["NVTX_INJECTION64_PATH"] = collector
    return hooks.environment(env, collector, tensors=options.tensors, operators=options.operators)


def _run_with_sensors(
    supervisor: Supervisor, command: Sequence[str], settings: dict[str, str]
) -> int:
    """Read the sensors from this process, so that the job may be anything at all."""

    def note_time(key: bytes) -> None:
        _library.load().gpuscope_fact(key, b"%d" % time.time_ns())

    settings = {**settings, "GPUSCOPE_COMMAND": shlex.join(command)}
    if trouble := _library.start(settings, sensors_only=True):
        _library.warn(f"{trouble}. The job runs unrecorded.")
    try:
        _library.load().gpuscope_fact(b"mode", b"sensors-only")
        with _marks.listening() as pipe:
            note_time(b"job_start_ns")
            status = supervisor.run(command, {**os.environ, _marks.VARIABLE: pipe})
            note_time(b"job_end_ns")
    finally:
        _library.stop()
    return status


def _say_what_was_written(target: Target, sizes: list[int], delayed: bool, then: str) -> None:
    member = parallel_rank()
    if any(sizes):
        if member is None or member[0] == "0":
            path = shlex.quote(target.glob())
            count = f", {len(sizes)} processes" if len(sizes) > 1 else ""
            size = f" ({max(sum(sizes) / 1e6, 0.01):,.2f} MB{count})" if member is None else ""
            _library.warn(f"wrote {path}{size}. Next: gpuscope {then} {path}")
    elif sizes or os.path.exists(target.pattern):
        # The collector has said why the file is empty, or the output is a pipe or a device.
        return
    elif not _has_driver():
        _library.warn("no trace was written: this machine has no NVIDIA driver.")
    elif delayed:
        _library.warn("no trace was written: the job ended before --delay did.")
    else:
        _library.warn(
            "no trace was written: the job never used CUDA, or did so out of reach "
            "(on another host, in a container, or under another profiler)."
        )


def _has_driver() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True
