"""Runs a suite, a case at a time."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from gpuscope._common.nvml import Gpu, Nvml, NvmlError
from gpuscope._common.text_files import suggestion
from gpuscope.bench._jobs import BUILT_IN, BuiltIn, Command
from gpuscope.bench._machine import describe
from gpuscope.bench._meter import Meter
from gpuscope.bench._processes import Worker, run_command
from gpuscope.bench._result import Measurement, Result
from gpuscope.bench._suite import read_suite
from gpuscope.bench._timing import Failure, Timing, repeat
from gpuscope.errors import UsageError

_LONGEST_S = 3600


def chosen_jobs(
    suite: str | os.PathLike[str] | None, only: Sequence[str] | None
) -> list[BuiltIn | Command]:
    listed = BUILT_IN.values() if suite is None else read_suite(Path(suite))
    jobs: dict[str, BuiltIn | Command] = {job.name: job for job in listed}
    names = [only] if isinstance(only, str) else only or list(jobs)
    for name in names:
        if name not in jobs:
            raise UsageError(f"the suite has no job {name!r}: {suggestion(name, jobs)}")
    return [jobs[name] for name in dict.fromkeys(names)]


def run(
    suite: str | os.PathLike[str] | None = None,
    *,
    only: Sequence[str] | None = None,
    devices: Sequence[int | str] | None = None,
    seconds: float = 1.0,
    label: str | None = None,
    host: str | None = None,
    on_progress: Callable[[Result], object] | None = None,
) -> Result:
    """Run the built-in jobs, or those of a TOML file, or `only` some of them.

    `devices` are GPUs as `nvidia-smi -L` lists them. Built-in jobs use the first, and measure
    each case for `seconds`. `label` names the machine in tables, and `host` replaces the host's
    name. `on_progress` gets the result so far: once at the start, and then after each case.
    A case that fails is in the result with its cause, and the others still run.
    """
    if not 0 < seconds <= _LONGEST_S:
        raise UsageError(f"seconds must be above 0 and up to {_LONGEST_S}, not {seconds:g}")
    jobs = chosen_jobs(suite, only)
    try:
        nvml = Nvml()
        gpus = [Gpu(nvml, device) for device in nvml.choose(devices)]
    except NvmlError:
        # Commands can be timed anywhere.
        if devices or not any(isinstance(job, Command) for job in jobs):
            raise
        nvml, gpus = None, []
    env = dict(os.environ)
    # CUDA and NVML may number the GPUs differently.
    if uuids := [uuid for gpu in gpus if (uuid := gpu.uuid())]:
        env["CUDA_VISIBLE_DEVICES"] = ",".join(uuids)

    result = Result(describe(nvml, gpus, label, host))
    report = on_progress or (lambda _: None)
    report(result)
    with closing(Worker(env)) as worker:
        for job in jobs:
            if isinstance(job, Command):
                # It gets the GPU's memory to itself.
                worker.close()
                measurements = iter([_command(job, env, gpus)])
            else:
                measurements = _built_in(job, worker, gpus[:1], seconds)
            for measurement in measurements:
                result = replace(result, measurements=(*result.measurements, measurement))
                report(result)
    return result


def _built_in(
    job: BuiltIn, worker: Worker, gpus: list[Gpu], seconds: float
) -> Iterator[Measurement]:
    if absent := [package for package in job.needs if not find_spec(package)]:
        message = f"it needs {' and '.join(absent)}, from gpuscope's `bench` extra"
        yield Measurement(job.name, status="skipped", message=message)
        return
    for case in job.cases:
        measure = partial(worker.measure, job, case, seconds)
        yield _metered(Measurement(job.name, case), measure, gpus)


def _command(job: Command, env: Mapping[str, str], gpus: list[Gpu]) -> Measurement:
    def measure() -> Timing:
        for _ in range(job.warmup):
            run_command(job, env)
        return repeat(partial(run_command, job, env), job.repeats)

    return _metered(Measurement(job.name, command=job.line), measure, gpus)


def _metered(blank: Measurement, measure: Callable[[], Timing], gpus: list[Gpu]) -> Measurement:
    """Power is that of all the GPUs, and memory that of the fullest."""
    try:
        with ExitStack() as stack:
            meters = [stack.enter_context(Meter(gpu)) for gpu in gpus]
            timing = measure()
    except Failure as failure:
        return replace(blank, status="failed", message=str(failure))
    figures: dict[str, Any] = timing.figures
    added = [size for meter in meters if (size := meter.added_bytes()) is not None]
    figures.setdefault("peak_bytes", max(added, default=None))
    powers = [watts for meter in meters if (watts := meter.watts(timing.start_s, timing.end_s))]
    if meters and len(powers) == len(meters):
        figures |= {"mean_power_w": sum(powers), "energy_j": sum(powers) * figures["mean_ns"] / 1e9}
    return replace(blank, **figures)
