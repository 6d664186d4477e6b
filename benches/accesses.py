"""How much each level of `record --accesses` slows a step, beside compute-sanitizer's memcheck.

It needs a GPU, nvcc, PyTorch and torchvision. All variants start and warm up together, and then
take turns at blocks of steps. So start-up, which includes patching the kernels, is not counted.
"""

import argparse
import contextlib
import signal
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from overhead import WORKLOADS, Command, Copy, family, recorded

VARIANTS = ["args", "objects", "addresses", "memcheck"]


def stencil(folder: Path) -> Command:
    source, program = WORKLOADS / "stencil_steps.cu", folder / "stencil"
    subprocess.run(["nvcc", "-O2", "-arch=native", source, "-o", program], check=True)
    return [str(program)]


def training(job: str) -> Command:
    return [sys.executable, str(WORKLOADS / "train.py"), job]


def under(variant: str, folder: Path, job: Command) -> Command:
    if variant == "memcheck":
        return ["compute-sanitizer", "--tool", "memcheck", *job]
    return recorded(folder, job, "--accesses", variant)


def measure(commands: dict[str, Command], block_s: float, rounds: int) -> dict[str, list[float]]:
    """The seconds of a step, in each round."""
    pipe = subprocess.PIPE
    running = {
        name: Copy(subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True))
        for name, command in commands.items()
    }
    try:
        with ThreadPoolExecutor(len(running)) as pool:
            list(pool.map(lambda copy: copy.work(1), running.values()))
        steps = {name: max(round(block_s / copy.work(1)), 1) for name, copy in running.items()}
        for _ in range(rounds):
            for name, copy in running.items():
                copy.seconds.append(copy.work(steps[name]))
    finally:
        for copy in running.values():
            copy.pids = family(copy.process.pid)
            copy.send(signal.SIGKILL)
            copy.process.wait()
    return {name: copy.seconds for name, copy in running.items()}


def report(title: str, seconds: dict[str, list[float]]) -> None:
    print(f"\n{title}, a step")
    for name, each in seconds.items():
        ratios = [ours / plain for ours, plain in zip(each, seconds["plain"], strict=True)]
        spread = f"{statistics.median(ratios):8.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"  {name:<12}{1e3 * statistics.median(each):10.2f} ms{spread}", flush=True)


def main() -> None:
    jobs = ["stencil", "resnet", "gpt2", "launch_bound"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=jobs, default=jobs[:2])
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=VARIANTS)
    parser.add_argument("--block", type=float, default=1.0, help="seconds of work in a turn")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    with contextlib.suppress(OSError):
        subprocess.run(["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"])
    for name in args.only:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as made:
            folder = Path(made)
            job = stencil(folder) if name == "stencil" else training(name)
            commands = {"plain": job} | {each: under(each, folder, job) for each in args.variants}
            report(name, measure(commands, args.block, args.rounds))


if __name__ == "__main__":
    main()
