"""Recording a block of a running program."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Literal

from gpuscope import hooks
from gpuscope.errors import UsageError
from gpuscope.recording import _library, _ranges
from gpuscope.recording._options import Options
from gpuscope.recording._paths import Run, Target

# The process that is inside a block. A forked child inherits the variable but not the block.
_recording_pid: int | None = None


@contextmanager
def record(
    path: str | os.PathLike[str],
    *,
    force: bool = False,
    tensors: bool = True,
    host: bool = True,
    operators: bool = False,
    sample_operators: bool = True,
    counters: bool = False,
    accesses: Literal["args"] | None = None,
    continuous: bool = False,
    keep: int | None = None,
) -> Iterator[None]:
    """Record what this process does on its GPUs during a `with` block.

    The block's end waits up to 30 seconds for the kernels that it launched. If recording is not
    possible, a warning goes to stderr and the block runs all the same.

    Args:
        path: The trace to write. `%h`, `%p` and `%r` become the host, process id and rank.
        force: Replace a trace that is there already.
        tensors: Follow the blocks in PyTorch's and CuPy's pools, with their stacks.
        operators: Add a range for each PyTorch operator and module, in every step.
        sample_operators: Without `operators`, add them in a few steps and in graph captures.
        host: Sample the stacks of the threads that feed the GPU.
        counters: Read hardware counters at a few launches of each kernel.
        accesses: `"args"` records the objects that each kernel is given. The deeper levels must
            start with CUDA, so they need `gpuscope record --accesses`.
        continuous: Always keep step times, memory and power, and trace only a few steps now and
            then.
        keep: With `continuous`, the most bytes of disk for the whole job.
    """
    if accesses not in (None, "args"):
        raise UsageError(
            f'accesses must be "args" or None, not {accesses!r}: for objects or addresses, run '
            "the job under `gpuscope record --accesses`"
        )
    options = Options(
        tensors=tensors,
        host=host,
        operators=operators,
        counters=counters,
        accesses=accesses,
        continuous=continuous,
        keep=keep if keep is None else int(keep),
    )
    if _recording_pid == os.getpid():
        raise UsageError("gpuscope.record() is running already, and cannot be nested")
    target = Target(path)
    with ExitStack() as stack:
        if _library.is_launched():
            _library.warn(
                f"this job runs under `gpuscope record`, so {target.given} is not written"
            )
            stack.enter_context(_ranges.range(target.given))
        elif trouble := _start(stack, target, options, force):
            _library.warn(f"{target.given} is not written: {trouble}")
        else:
            stack.callback(_stop)
            stack.callback(hooks.uninstall)
            hooks.install(
                _library.path(),
                tensors=tensors,
                operators=operators,
                sample_operators=sample_operators,
            )
        yield


def _start(stack: ExitStack, target: Target, options: Options, force: bool) -> str | None:
    global _recording_pid
    if tool := _library.other_tool() or _running_profiler():
        return f"another profiler is running ({tool}), and CUPTI serves only one"
    collector = _library.path()
    run = Run.here()
    try:
        _, settings = target.claim(stack, run, force=force, how_to_force="pass force=True")
    except OSError as error:
        return error.strerror
    # Each library reads this once, at its first range, so it stays set for later blocks.
    os.environ.setdefault("NVTX_INJECTION64_PATH", str(collector))
    # Without a launcher, nothing tells which other processes are part of the same job.
    settings |= {"packages": _library.packages(), "run_id": run.id if run.is_shared else None}
    trouble = _library.start(options.settings() | settings)
    if trouble is None:
        _recording_pid = os.getpid()
    return trouble


def _stop() -> None:
    global _recording_pid
    _recording_pid = None
    _library.stop()


def _running_profiler() -> str | None:
    torch_is_profiling = getattr(sys.modules.get("torch.autograd"), "_profiler_enabled", bool)
    jax_state = getattr(sys.modules.get("jax._src.profiler"), "_profile_state", None)
    if torch_is_profiling():
        return "torch.profiler"
    return "jax.profiler" if getattr(jax_state, "profile_session", None) else None
