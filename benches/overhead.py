"""How much recording slows a job, beside other profilers. It needs a GPU, PyTorch and nvcc.

Plain runs alone vary by over 10%, and the host's speed drifts within a second. So several copies of
each variant stay alive, and take turns of a few steps in a shuffled order, while the others are
stopped. Each copy is compared with its own copy of the baseline, and the interval is Student's over
the copies. A launch-bound job leaves the GPU nearly idle, so all its copies run at a time.

`--continuous` is timed after its first three windows. Work that goes by the clock, such as a flush
or a window of operators, is denser here than in a job that is never stopped.
"""

import argparse
import contextlib
import itertools
import math
import os
import random
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

WORKLOADS = Path(__file__).parent / "workloads"
# The 97.5th percentile of Student's t, by degrees of freedom. The last serves for any more.
STUDENT = [math.nan, 12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26]
# These cost so much more that a few copies show it.
PEERS = ["torch.profiler", "Nsight Systems"]

# By then `--continuous` has had its first windows.
STEADY_STEPS = 80

Command = list[str]


def family(pid: int) -> list[int]:
    """A process and its descendants, since Nsight Systems moves the job to another group."""
    parents = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            parents[int(stat.parent.name)] = int(stat.read_text().rpartition(")")[2].split()[1])
    found = [pid]
    for member in found:
        found += [child for child, parent in parents.items() if parent == member]
    return found


@dataclass
class Copy:
    """One running workload."""

    process: subprocess.Popen[str]
    pids: list[int] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)

    def work(self, amount: int) -> float:
        assert self.process.stdin
        assert self.process.stdout
        print(amount, file=self.process.stdin, flush=True)
        for line in self.process.stdout:
            with contextlib.suppress(ValueError, IndexError):
                return float(line.split()[0])
        raise SystemExit(f"{self.process.args!r} ended early")

    def send(self, number: int) -> None:
        for pid in self.pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    def take_turn(self, amount: int) -> float:
        self.send(signal.SIGCONT)
        seconds = self.work(amount)
        self.send(signal.SIGSTOP)
        return seconds


def measure(
    variants: dict[str, Command],
    *,
    block: int,
    copies: int,
    seconds: float,
    lanes: int = 1,
    rounds_resident: int = 0,
) -> dict[str, list[Copy]]:
    """With `rounds_resident`, each set of copies holds its GPU memory for only so many rounds."""

    def start(command: Command) -> Copy:
        pipe = subprocess.PIPE
        return Copy(subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True))

    def warm_up(copy: Copy) -> None:
        copy.work(STEADY_STEPS if "--continuous" in str(copy.process.args) else 4 * block)
        if rounds_resident:
            copy.work(0)
        copy.pids = family(copy.process.pid)
        copy.send(signal.SIGSTOP)

    def take_turns(lane: int, deadline: float) -> None:
        shuffle = random.Random(lane).shuffle
        for index in itertools.cycle(range(lane, copies, lanes)):
            turn = [group[index] for group in running.values() if index < len(group)]
            if time.monotonic() > deadline and turn[0].seconds:
                return
            if rounds_resident:
                # Untimed, as it allocates the memory again.
                for copy in turn:
                    copy.take_turn(block)
            for _ in range(rounds_resident or 1):
                shuffle(turn)
                for copy in turn:
                    copy.seconds.append(copy.take_turn(block))
            if rounds_resident:
                for copy in turn:
                    copy.take_turn(0)

    lanes = min(lanes, copies)
    running = {
        name: [start(command) for _ in range(min(copies, 4) if name in PEERS else copies)]
        for name, command in variants.items()
    }
    everyone = [copy for group in running.values() for copy in group]
    try:
        with ThreadPoolExecutor(lanes + 1) as pool:
            list(pool.map(warm_up, everyone))
        with ThreadPoolExecutor(lanes) as pool:
            list(pool.map(take_turns, range(lanes), [time.monotonic() + seconds] * lanes))
    finally:
        for copy in everyone:
            copy.pids = family(copy.process.pid)
            copy.send(signal.SIGKILL)
        for copy in everyone:
            copy.process.wait()
    return running


def ratio(ours: list[Copy], theirs: list[Copy]) -> str:
    logs = [
        statistics.mean(math.log(a / b) for a, b in zip(mine.seconds, other.seconds, strict=True))
        for mine, other in zip(ours, theirs, strict=False)
    ]
    middle, student = statistics.mean(logs), STUDENT[min(len(logs), len(STUDENT)) - 1]
    margin = student * statistics.stdev(logs) / math.sqrt(len(logs))
    best, low, high = (math.expm1(value) for value in (middle, middle - margin, middle + margin))
    return f"{best:+.2%} ({low:+.2%} to {high:+.2%})"


def report(title: str, results: dict[str, list[Copy]], peers: list[str]) -> None:
    baseline = next(iter(results.values()))
    print(f"\n{title}: {len(baseline)} copies, {len(baseline[0].seconds)} rounds")
    for name, group in results.items():
        micros = 1e6 * statistics.mean(value for copy in group for value in copy.seconds)
        change = "" if group is baseline else ratio(group, baseline)
        print(f"  {name:<28}{micros:12.2f} us  {change}", flush=True)
    for peer in filter(results.__contains__, peers):
        print(f"  gpuscope against {peer}: {ratio(results['gpuscope'], results[peer])}", flush=True)


def recorded(folder: Path, job: Command, *flags: str) -> Command:
    output = str(folder / "%p.bin")
    return [sys.executable, "-m", "gpuscope", "record", "-o", output, *flags, "--", *job]


def under_nsys(folder: Path, job: Command) -> dict[str, Command]:
    bundled = Path("/opt/nvidia").glob("nsight-compute/*/host/target-linux-x64/nsys")
    nsys = shutil.which("nsys") or next(bundled, None)
    flags = ["--trace=cuda,nvtx", "--sample=none", "--cpuctxsw=none", f"--output={folder}/%p"]
    return {"Nsight Systems": [str(nsys), "profile", *flags, *job]} if nsys else {}


def build_storm(folder: Path) -> Command:
    source, program = WORKLOADS / "launch_storm.cu", folder / "launch_storm"
    subprocess.run(["nvcc", "-O2", "-arch=native", source, "-o", program], check=True)
    return [str(program)]


def build_floor(folder: Path, source: Path) -> Command:
    """The prefix that injects a bare collector, built on the CUPTI that PyTorch brought."""
    found = (path for entry in sys.path for path in Path(entry).glob("nvidia/*/lib/libcupti.so.*"))
    cupti, library = next(found), folder / f"{source.stem}.so"
    flags = [f"-I{cupti.parents[1]}/include", f"-Xlinker={cupti},-rpath,{cupti.parent}"]
    command = ["nvcc", "-O2", "-shared", "-cudart=none", "-Xcompiler=-fPIC", *flags]
    subprocess.run([*command, source, "-o", library], check=True)
    return ["env", f"CUDA_INJECTION64_PATH={library}"]


def storm(folder: Path, args: argparse.Namespace) -> None:
    with ThreadPoolExecutor() as pool:
        floors = {path.stem: pool.submit(build_floor, folder, path) for path in args.floor}
        job = build_storm(folder)
    variants = {"plain": job, "gpuscope": recorded(folder, job)}
    variants |= {name: [*prefix.result(), *job] for name, prefix in floors.items()}
    results = measure(variants, block=30_000, copies=args.copies, seconds=args.seconds / 10)
    report("Launch storm, a launch", results, list(floors))


def launch_bound(folder: Path, args: argparse.Namespace) -> None:
    job = [sys.executable, str(WORKLOADS / "train.py"), "launch_bound", "--host-time"]
    variants = {
        "plain": job,
        "CUPTI alone": [*build_floor(folder, args.floor[0]), *job],
        "gpuscope": recorded(folder, job),
        "gpuscope --continuous": recorded(folder, job, "--continuous"),
        "the same, --no-tensors": recorded(folder, job, "--continuous", "--no-tensors"),
        "torch.profiler": [*job, "--profiler"],
        **under_nsys(folder, job),
    }
    results = measure(variants, block=5, copies=args.copies, seconds=args.seconds, lanes=8)
    report("Launch-bound PyTorch, a step", results, ["CUPTI alone", *PEERS])


def gpt2(folder: Path, args: argparse.Namespace) -> None:
    job = [sys.executable, str(WORKLOADS / "train.py"), "gpt2"]
    variants = {
        "plain": job,
        "gpuscope": recorded(folder, job),
        "gpuscope --continuous": recorded(folder, job, "--continuous"),
    }
    # A step takes 16 GB, and eight sets of copies need an H200.
    results = measure(
        variants, block=3, copies=args.copies, seconds=args.seconds, rounds_resident=10
    )
    report("GPT-2 training, a step", results, [])


def main() -> None:
    benches: dict[str, Callable[[Path, argparse.Namespace], None]]
    benches = {bench.__name__: bench for bench in (storm, launch_bound, gpt2)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=benches, default=list(benches))
    parser.add_argument("--copies", type=int, default=8)
    parser.add_argument("--seconds", type=float, default=180, help="of turns, for each PyTorch job")
    parser.add_argument(
        "--floor",
        type=Path,
        action="append",
        default=[WORKLOADS / "floor_collector.cpp"],
        help="the source of another bare collector to compare with",
    )
    args = parser.parse_args()
    subprocess.run(["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"])
    for name in args.only:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            benches[name](Path(folder), args)


if __name__ == "__main__":
    main()
