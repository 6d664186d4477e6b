"""Runs the jobs of test_counters.py on a GPU, and leaves their traces and output in a folder.

    python tests/gpu/record_counters.py FOLDER [NAME ...]

It needs nvcc, ncu, PyTorch, permission to read counters, and the GPU to itself. A NAME selects the
jobs whose names contain it.
"""

import subprocess
import sys
from pathlib import Path

from record import JOBS, WORKLOADS, run

STENCILS = {
    "copies": ["--size", "4096", "--steps", "30"],
    "few-blocks": ["--steps", "100"],
    "rereads": ["--steps", "1000"],
    "host-memory": ["--size", "4096", "--steps", "100"],
    "tiled": ["--steps", "1000"],
    "pipeline": ["--steps", "20"],
}
COMPARED = ["few-blocks", "rereads", "host-memory", "pipeline"]
METRICS = [
    "gpu__time_duration.sum",
    "smsp__inst_executed.sum",
    "sm__warps_active.avg.pct_of_peak_sustained_active",
    *(f"dram__bytes_{way}.sum" for way in ("read", "write")),
    *(
        f"lts__t_sectors_srcunit_tex{where}_op_{way}.sum"
        for where in ("", "_aperture_sysmem")
        for way in ("read", "write")
    ),
    *(
        f"smsp__sass_thread_inst_executed_op_{precision}{operation}_pred_on.sum"
        for precision in "dfh"
        for operation in ("add", "mul", "fma")
    ),
]


def plan(folder):
    """Jobs by name. They run one at a time, as a GPU has one set of counters."""

    def recorded(name, *job, flags=("--counters",)):
        record = [sys.executable, "-m", "gpuscope", "record", "-fo", folder / f"{name}.bin"]
        return {name: [*record, *flags, "--", *job]}

    def profiled(name, *job, cache="none"):
        ncu = ["ncu", "--clock-control=none", f"--cache-control={cache}", "--csv", "--page=raw"]
        ncu += ["--print-units=base", f"--metrics={','.join(METRICS)}", "--launch-skip=1"]
        return {name: [*ncu, "--launch-count=3", f"--log-file={folder / name}.csv", *job]}

    stencil, hazards = folder / "bin/stencil", folder / "bin/counters_hazards"
    train = [sys.executable, JOBS / "counters_train.py"]
    jobs = {"counters_doctor": [sys.executable, "-m", "gpuscope", "doctor"]}
    jobs |= recorded("occupancy", folder / "bin/occupancy", flags=())
    for version, flags in STENCILS.items():
        jobs |= recorded(f"stencil_{version}", stencil, version, *flags)
    for version in ("tiled", "pipeline"):
        jobs |= recorded(f"uncounted_{version}", stencil, version, *STENCILS[version], flags=())
    for version in COMPARED:
        jobs |= profiled(f"ncu_{version}", stencil, version, *STENCILS[version], "--steps", "4")
    jobs |= {"hazards_plain": [hazards]} | recorded("hazards_counted", hazards)
    for awaited in ("host", "kernel"):
        jobs |= recorded(f"awaits_{awaited}", hazards, awaited)
    deterministic = ["env", "CUBLAS_WORKSPACE_CONFIG=:4096:8"]
    jobs |= {"torch_plain": [*deterministic, *train]}
    jobs |= {"torch_products": [*train, folder / "torch_products.bin"]}
    return jobs | recorded("torch_counted", *deterministic, *train)


def build(folder):
    (folder / "bin").mkdir(parents=True, exist_ok=True)
    sources = [WORKLOADS / "stencil.cu", JOBS / "counters_hazards.cu", JOBS / "occupancy.cu"]
    compilers = [
        subprocess.Popen(["nvcc", "-O2", "-arch=native", source, "-o", program])
        for source in sources
        if not (program := folder / "bin" / source.stem).exists()
    ]
    if any(compiler.wait() for compiler in compilers):
        sys.exit("nvcc failed")


def main(folder, *names):
    folder = Path(folder).absolute()
    build(folder)
    for name, command in plan(folder).items():
        if not names or any(part in name for part in names):
            run(folder, name, command, "")


if __name__ == "__main__":
    main(*sys.argv[1:])
