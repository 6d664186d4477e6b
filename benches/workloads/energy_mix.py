"""Records three sets of ordinary operators: in a loop, in a graph, in a changing mix, and alone.

    python benches/workloads/energy_mix.py FOLDER       # on a GPU that nothing else uses
    python benches/energy_accuracy.py FOLDER            # anywhere

It takes about four minutes. Each phase is a process of its own, with a default recording, but for
`paced`, which is the loop under `--separate-energy`. The runs alone give the truth.
"""

import argparse
import json
import random
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path

import torch
import torch.nn.functional as F

Operators = dict[str, Callable[[], object]]
SECONDS = {"steady": 8, "graph": 8, "varied": 18, "paced": 10, "solo": 1}
REST_S = 0.25

bf16 = partial(torch.randn, dtype=torch.bfloat16)
fp16 = partial(torch.randn, dtype=torch.float16)
fp32 = partial(torch.randn, dtype=torch.float32)
fp64 = partial(torch.randn, dtype=torch.float64)


def channels_last(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.contiguous(memory_format=torch.channels_last)


def in_tf32(run: Callable[[], object]) -> object:
    torch.set_float32_matmul_precision("high")
    result = run()
    torch.set_float32_matmul_precision("highest")
    return result


def transformer() -> Operators:
    """Large inputs outgrow the L2 cache, so that a call alone is like one in a mix."""
    x, y, wide = bf16(16384, 4096), bf16(16384, 4096), fp32(16384, 4096)
    heads = [bf16(8, 16, 2048, 128) for _ in range(3)]
    rows, state = torch.randint(16384, (16384,)), fp32(16384, 4096)
    return {
        "linear": partial(F.linear, x[:4096], bf16(4096, 4096), bf16(4096)),
        "mm_unaligned": partial(torch.mm, bf16(4096, 768), bf16(768, 5001)),
        "mm_thin": partial(torch.mm, bf16(16, 8192), bf16(8192, 28672)),
        "mm_fp32": partial(torch.mm, fp32(2048, 2048), fp32(2048, 1536)),
        "bmm": partial(torch.bmm, fp16(128, 1024, 64), fp16(128, 64, 1024)),
        "attention": partial(F.scaled_dot_product_attention, *heads, is_causal=True),
        "layer_norm": partial(F.layer_norm, x, [4096], bf16(4096), bf16(4096)),
        "softmax": partial(torch.softmax, wide, 1),
        "gelu": partial(F.gelu, x),
        "silu": partial(F.silu, wide),
        "add": partial(torch.add, x, y),
        "scale": partial(torch.mul, wide, fp32(4096)),
        "cast": partial(wide.to, torch.bfloat16),
        "transpose": x.t().contiguous,
        "dropout": partial(F.dropout, y, 0.1),
        "embedding": partial(F.embedding, rows, wide),
        "cat": partial(torch.cat, [x, y], 1),
        "sum": partial(torch.sum, wide, 0),
        "argmax": partial(torch.argmax, wide, 1),
        "lerp": partial(torch.lerp, wide, state, 0.1),
        "zero": fp32(16384, 8192).zero_,
        "cumsum": partial(torch.cumsum, wide[:4096], 1),
    }


def vision_and_science() -> Operators:
    image, planar = channels_last(fp16(64, 256, 56, 56)), fp32(64, 256, 56, 56)
    flat, other, exact = fp32(48 << 20), fp32(48 << 20), fp64(24 << 20)
    filters = [channels_last(fp16(*shape)) for shape in [(256, 256, 3, 3), (128, 256, 1, 1)]]
    return {
        "conv_3x3": partial(F.conv2d, image, filters[0], padding=1),
        "conv_1x1": partial(F.conv2d, image, filters[1]),
        "conv_depthwise": partial(F.conv2d, planar[:32], fp32(256, 1, 3, 3), padding=1, groups=256),
        "mm_tf32": partial(in_tf32, partial(torch.mm, fp32(4096, 2048), fp32(2048, 4096))),
        "mm_fp64": partial(torch.mm, fp64(2048, 1536), fp64(1536, 2048)),
        "mv": partial(torch.mv, fp32(16384, 8192), fp32(8192)),
        "batch_norm": partial(F.batch_norm, planar, None, None, fp32(256), fp32(256), True),
        "group_norm": partial(F.group_norm, planar, 32),
        "log_softmax": partial(torch.log_softmax, fp16(2048, 32000), 1),
        "max_pool": partial(F.max_pool2d, image, 3, 2, 1),
        "upsample": partial(F.interpolate, planar[:8], scale_factor=2, mode="bilinear"),
        "relu": partial(torch.relu, planar),
        "sigmoid": partial(torch.sigmoid, image),
        "where": partial(torch.where, flat > 0, flat, other),
        "compare": partial(torch.gt, flat, other),
        "addcdiv": partial(torch.addcdiv, flat, other, flat.abs() + 1),
        "exp_fp64": partial(torch.exp, exact),
        "normal": fp32(48 << 20).normal_,
        "var": partial(torch.var, flat.view(-1, 1024), 1),
        "norm": partial(torch.linalg.vector_norm, planar),
        "flip": partial(torch.flip, planar, [3]),
        "fft": partial(torch.fft.fft, torch.randn(8192, 4096, dtype=torch.complex64)),
    }


def backward_and_others() -> Operators:
    """The prior was settled without these."""
    aten, x, y = torch.ops.aten, fp16(8192, 8192), fp16(8192, 8192)
    wide, other, volume = fp32(8192, 6144), fp32(8192, 6144), fp32(32, 128, 96, 96)
    heads = [fp16(16, 12, 1024, 64) for _ in range(3)]
    image, kernel = channels_last(bf16(128, 128, 56, 56)), channels_last(bf16(256, 128, 3, 3))
    return {
        "addmm": partial(torch.addmm, fp16(3072), fp16(16384, 1024), fp16(1024, 3072)),
        "mm_deep": partial(torch.mm, bf16(1024, 32768), bf16(32768, 1024)),
        "bmm_fp32": partial(torch.bmm, fp32(32, 512, 512), fp32(32, 512, 512)),
        "attention_full": partial(F.scaled_dot_product_attention, *heads),
        "conv_strided": partial(F.conv2d, image, kernel, stride=2, padding=1),
        "rms_norm": partial(F.rms_norm, x, [8192], fp16(8192)),
        "gelu_backward": partial(aten.gelu_backward, x, y),
        "relu_backward": partial(aten.threshold_backward, wide, other, 0),
        "softmax_backward": partial(aten._softmax_backward_data, wide, other, 1, torch.float32),
        "tanh": partial(torch.tanh, wide),
        "sqrt": partial(torch.sqrt, wide.abs()),
        "divide": partial(torch.div, x, y),
        "addcmul": partial(torch.addcmul, wide, other, fp32(8192, 6144)),
        "clamp": partial(torch.clamp, y, -1, 1),
        "masked_fill": partial(torch.masked_fill, wide, other > 0, -1e4),
        "widen": partial(x.to, torch.float32),
        "clone": volume.clone,
        "mean": partial(torch.mean, volume, [2, 3]),
        "amax": partial(torch.amax, x, 0),
        "avg_pool": partial(F.avg_pool2d, volume, 2),
        "triu": partial(torch.triu, other),
        "uniform": fp32(48 << 20).uniform_,
    }


SETS = {"a": transformer, "b": vision_and_science, "c": backward_and_others}


def seconds_each(run: Callable[[], object]) -> float:
    run()
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(3):
        run()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / 3


def repeat(step: Callable[[], object], seconds: float) -> int:
    """As a training loop that reads its loss does, it waits for the GPU after each step."""
    end, count = time.monotonic() + seconds, 0
    while time.monotonic() < end:
        step()
        torch.cuda.synchronize()
        count += 1
    return count


def run_phase(runs: Operators, phase: str, seconds: float) -> Counter[str]:
    """Returns the calls of each operator. All run within a range named after the phase."""
    calls: Counter[str] = Counter()
    durations = {name: seconds_each(run) for name, run in runs.items()}
    rng = random.Random(0)

    def every() -> None:
        for run in runs.values():
            run()

    def call(names: list[str]) -> None:
        for name in names:
            runs[name]()
        calls.update(names)
        torch.cuda.synchronize()

    def half_duty(name: str) -> None:
        """The pauses keep it under the power limit, and are uneven so as not to alias."""
        call([name] * (count := 1 + int(rng.uniform(1e-3, 3e-3) / durations[name])))
        time.sleep(count * durations[name])

    def burst() -> None:
        shares = [rng.gammavariate(0.15, 1) + 1e-6 for _ in runs]
        odds = [share / each for share, each in zip(shares, durations.values(), strict=True)]
        count = int(rng.uniform(0.03, 0.2) * sum(odds) / sum(shares))
        call(rng.choices(list(runs), odds, k=count))
        time.sleep(rng.uniform(0.01, 0.15) * (rng.random() < 0.2))

    steps = {phase: burst if phase == "varied" else every}
    if phase == "solo":
        steps = {f"solo:{name}": partial(half_duty, name) for name in runs}
    elif phase == "graph":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            every()
        steps = {phase: graph.replay}
    time.sleep(REST_S)
    for name, step in steps.items():
        time.sleep(REST_S)
        with torch.cuda.nvtx.range(name):
            count = repeat(step, seconds)
    time.sleep(2 * REST_S)
    return calls or Counter(dict.fromkeys(runs, count))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--phases", nargs="+", choices=SECONDS, default=list(SECONDS))
    parser.add_argument("--scale", type=float, default=1, help="of each phase's length")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    children = {}
    for name, phase in product(args.sets, args.phases):
        path, seconds = args.folder / f"{name}-{phase}.bin", args.scale * SECONDS[phase]
        if args.inside:
            input()
            with torch.device("cuda"):
                runs = SETS[name]()
            path.with_suffix(".json").write_text(json.dumps(run_phase(runs, phase, seconds)))
            continue
        record = [sys.executable, "-m", "gpuscope", "record", "-f", "-o", path]
        record += ["--separate-energy", f"{seconds:g}"] * (phase == "paced")
        job = [__file__, args.folder, "--sets", name, "--phases", phase, f"--scale={args.scale}"]
        command = [*record, "--", sys.executable, *job, "--inside"]
        children[path.stem] = subprocess.Popen(command, stdin=subprocess.PIPE)
    # They import PyTorch side by side, and take the GPU in turn.
    for name, child in children.items():
        child.communicate(b"\n")
        if child.returncode:
            print(f"{name} ended with status {child.returncode}", file=sys.stderr)


if __name__ == "__main__":
    main()
