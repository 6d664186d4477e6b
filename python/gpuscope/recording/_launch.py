"""Recording another program: what `gpuscope record` does."""

import ctypes
import os
import shlex
import shutil
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress

from gpuscope import hooks
from gpuscope._common.nvml import Nvml
from gpuscope.errors import GpuscopeError, UsageError
from gpuscope.recording import _library, _marks, _options
from gpuscope.recording._job import Supervisor
from gpuscope.recording._paths import Run, Target


def launch(command: Sequence[str], output: str, options: _options.Options, *, force: bool) -> int:
    """Run and record a command. Returns its exit status, or minus the signal that ended it."""
    target, run, collector = Target(output), Run.here(), str(_library.path())
    if shutil.which(command[0]) is None:
        cause = "it is not executable" if os.path.exists(command[0]) else "no such command"
        raise UsageError(f"{command[0]}: {cause}")
    with Supervisor() as supervisor, ExitStack() as stack:

        def unrecorded(why: str) -> int:
            _library.warn(f"{why}. The job runs unrecorded.")
            marks = {_marks.VARIABLE: os.devnull} if options.sensors_only else {}
            return supervisor.run(command, {**os.environ, **marks})

        if not options.sensors_only and (tool := _library.other_tool()):
            return unrecorded(f"another profiler is injected ({tool}), and CUPTI serves only one")
        try:
            target, settings = target.claim(stack, run, force=force, how_to_force="pass --force")
        except OSError as error:
            return unrecorded(f"cannot write {target.given}: {error.strerror}")
        earlier = {file: status.st_mtime_ns for file, status in target.files().items()}
        settings |= options.settings() | {"run_id": run.id}
        if options.sensors_only:
            settings |= {"command": shlex.join(command), "devices": _visible_devices()}
        start_ns = time.time_ns() + round(options.delay * 1e9)
        if options.delay:
            settings["start_ns"] = start_ns
        if options.duration is not None:
            settings["end_ns"] = start_ns + round(options.duration * 1e9)
        if options.sensors_only:
            status = _run_with_sensors(supervisor, command, settings)
        else:
            env = _options.environment(settings | {"packages": _library.packages(command[0])})
            env["CUDA_INJECTION64_PATH"] = env["NVTX_INJECTION64_PATH"] = collector
            status = supervisor.run(command, hooks.environment(env, collector))
        files = target.files().items()
        sizes = [now.st_size for file, now in files if now.st_mtime_ns != earlier.get(file)]
        if any(sizes):
            _say_written(target, run, sizes, "energy" if options.sensors_only else "report")
        # Otherwise the collector has said why the file is empty, or the output is a pipe.
        elif not sizes and not target.is_stream():
            kept = (
                f" {target.given} is from an earlier run." if earlier and not run.is_shared else ""
            )
            _library.warn(
                f"no trace was written: {_why_no_trace(start_ns, options.duration)}.{kept}"
            )
    return status


def _visible_devices() -> str | None:
    with suppress(GpuscopeError):
        return ",".join(Nvml().visible())
    return None


def _run_with_sensors(
    supervisor: Supervisor, command: Sequence[str], settings: dict[str, object]
) -> int:
    """Read the sensors from this process, so that the job may be anything at all."""
    if trouble := _library.start(settings):
        _library.warn(f"{trouble}. The job runs unrecorded.")
    fact = _library.load().gpuscope_fact
    try:
        with _marks.listening() as pipe:
            start_ns = time.time_ns()

            def on_start() -> None:
                fact(b"mode", b"sensors-only")
                fact(b"job_start_ns", b"%d" % start_ns)

            status = supervisor.run(command, {**os.environ, _marks.VARIABLE: pipe}, on_start)
            fact(b"job_end_ns", b"%d" % time.time_ns())
    finally:
        _library.stop()
    return status


def _say_written(target: Target, run: Run, sizes: list[int], then: str) -> None:
    if run.rank in (None, "0"):
        path = shlex.quote(target.glob())
        count = f", {len(sizes)} processes" if len(sizes) > 1 else ""
        size = "" if run.is_shared else f" ({max(sum(sizes) / 1e6, 0.01):,.2f} MB{count})"
        _library.warn(f"wrote {path}{size}. Next: gpuscope {then} {path}")


def _why_no_trace(start_ns: int, duration: float | None) -> str:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return "this machine has no NVIDIA driver"
    if time.time_ns() < start_ns:
        return "the job ended before --delay did"
    when = "" if duration is None else " before --duration ran out"
    return (
        f"the job never used CUDA{when}, or did so out of reach "
        "(on another host, in a container, or under another profiler)"
    )
