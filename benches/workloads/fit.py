"""Seven models at small sizes, recorded, and what they really need at large ones.

    python benches/workloads/fit.py FOLDER [MODEL ...]

FOLDER/MODEL-SIZE.bin are the recordings. FOLDER/MODEL.json has the peaks at 8 times the last of
those sizes, with and without checkpointing, and whether each size that was tried ran under a cap.
The models share the GPU. Nothing is timed, so other jobs may run beside them.
"""

import argparse
import contextlib
import copy
import gc
import gzip
import json
import math
import pickle
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path

STARTED = time.monotonic()
CAP_BYTES, SAFE_BYTES = 5632 << 20, 6400 << 20
SIZES = {
    "gpt2": (2, 3, 4),
    "llama": (2, 3, 4),
    "bert": (2, 3, 4),
    "t5": (2, 3, 4),
    "resnet": (4, 6, 8),
    "convnext": (2, 4, 5),
    # Here the size is the length of a sequence, and attention's memory grows with its square.
    "length": (32, 64, 96),
    "efficientnet": (2, 4, 6),
}
TIMM = {"resnet": "resnet50", "convnext": "convnext_tiny", "efficientnet": "efficientnet_b0"}


def build(name: str):
    if name in TIMM:
        import timm

        return timm.create_model(TIMM[name])
    import transformers as hf

    if name in ("gpt2", "length"):
        eager = {"attn_implementation": "eager", "vocab_size": 8192, "n_positions": 4096}
        return hf.GPT2LMHeadModel(
            hf.GPT2Config(n_layer=4, use_cache=False, **(eager if name == "length" else {}))
        )
    if name == "llama":
        sizes = {"hidden_size": 512, "intermediate_size": 1408, "num_hidden_layers": 8}
        heads = {"num_attention_heads": 8, "num_key_value_heads": 2}
        return hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, **heads, use_cache=False))
    if name == "bert":
        return hf.BertForMaskedLM(hf.BertConfig(num_hidden_layers=6))
    config = hf.T5Config(num_layers=4, decoder_start_token_id=0, use_cache=False)
    return hf.T5ForConditionalGeneration(config)


def train(name: str, model, size: int, device: str, steps: int, checkpoint: bool = False) -> None:
    import torch

    model = copy.deepcopy(model).to(device).train()
    if checkpoint and name in TIMM:
        model.set_grad_checkpointing()
    elif checkpoint:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    for _ in range(steps):
        with torch.autocast(device, torch.bfloat16):
            if name in TIMM:
                images = torch.randn(size, 3, 224, 224, device=device)
                labels = torch.randint(1000, (size,), device=device)
                loss = torch.nn.functional.cross_entropy(model(images), labels)
            else:
                shape = (4, size) if name == "length" else (size, 128)
                tokens = torch.randint(1, 8192, shape, device=device)
                loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def measure(name: str, folder: Path, truth: dict) -> Iterator[None]:
    """It yields after each run. The most important come first, in case the time runs out."""
    import torch

    import gpuscope

    model, cuda = build(name), torch.cuda
    total_bytes = cuda.get_device_properties(0).total_memory

    def run(size: int, steps: int = 4, cap: float | None = None, **how: bool) -> dict:
        gc.collect()
        torch._C._cuda_clearCublasWorkspaces()
        cuda.empty_cache()
        cuda.reset_peak_memory_stats()
        cuda.reset_accumulated_memory_stats()
        cuda.set_per_process_memory_fraction(cap / total_bytes if cap else 1.0)
        result = {"left_bytes": cuda.memory_reserved(), "error": None}
        try:
            if steps:
                train(name, model, size, "cuda", steps, **how)
        except torch.OutOfMemoryError as error:
            result["error"] = str(error)[:400]
        cuda.synchronize()
        return result | {
            "allocated_bytes": cuda.max_memory_allocated(),
            "reserved_bytes": cuda.max_memory_reserved(),
            "retries": cuda.memory_stats()["num_alloc_retries"],
        }

    def record(label: object, size: int, cap: float | None = None, **how: bool) -> None:
        run(0, 0, cap)
        path = folder / f"{name}-{label}.bin"
        with contextlib.suppress(torch.OutOfMemoryError), gpuscope.record(path, force=True):
            train(name, model, size, "cuda", 3, **how)

    def runs(size: int) -> bool:
        truth["capped"][size] = run(size, cap=CAP_BYTES)
        return truth["capped"][size]["error"] is None

    sizes, large = SIZES[name], 8 * SIZES[name][-1]
    truth |= {"sizes": sizes, "size": large, "cap_bytes": CAP_BYTES, "capped": {}}
    for size in (sizes[0], sizes[-1]):
        record(size, size)
    # This cap only protects the GPU's other users. With no retries, it changed nothing.
    truth["plain"] = run(large, cap=SAFE_BYTES)
    truth["checkpointed"] = run(large, cap=SAFE_BYTES, checkpoint=True)
    yield
    yield record(sizes[1], sizes[1])
    fits, fails = sizes[-1], int(1.4 * large * CAP_BYTES / truth["plain"]["allocated_bytes"])
    while runs(fails):
        fits, fails = fails, 2 * fails
    while fails - fits > 1 + fits // 100:
        middle = (fits + fails) // 2
        fits, fails = (middle, fails) if runs(middle) else (fits, middle)
        yield
    yield record("out-of-memory", fits + fits // 4, CAP_BYTES)
    if truth["plain"]["reserved_bytes"] < CAP_BYTES:
        yield record("large", large)
        yield record("checkpointed", large, checkpoint=True)
    for size in (sizes[0], sizes[-1]) if name == "llama" else ():
        run(0, 0)
        cuda.memory._record_memory_history(stacks="python")
        train(name, model, size, "cuda", 2)
        snapshot = pickle.dumps(cuda.memory._snapshot())
        cuda.memory._record_memory_history(None, clear_history=True)
        yield (folder / f"{name}-{size}.pickle.gz").write_bytes(gzip.compress(snapshot, 6))
    # Fragmentation can make a size fail below one that runs.
    for size in [*range(fits - 1, int(0.85 * fits), -1)[:24], fails + 1, fails + 2]:
        if size not in truth["capped"]:
            yield runs(size)


def attempt(work: Callable[..., object], *arguments: object) -> bool:
    try:
        work(*arguments)
    except StopIteration:
        return False
    except Exception:
        traceback.print_exc()
        return False
    return True


def work(folder: Path, names: list[str], seconds: float) -> None:
    if "sizes" in names:
        from gpuscope.recording._sizes import record_sizes

        command = [sys.executable, __file__, ".", "gpt2", "--train", "{}"]
        attempt(record_sizes, command, (2, 4), folder / "sizes", 3)
    truths = {name: {} for name in names if name in SIZES}
    jobs = {name: measure(name, folder, truth) for name, truth in truths.items()}
    while jobs and time.monotonic() - STARTED < seconds:
        for name, job in list(jobs.items()):
            if not attempt(next, job):
                print(f"{name} ended after {time.monotonic() - STARTED:.0f} s", flush=True)
                del jobs[name]
            (folder / f"{name}.json").write_text(json.dumps(truths[name], indent=1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("models", nargs="*", metavar="MODEL", help="in one process")
    parser.add_argument("--seconds", type=float, default=math.inf, help="start no run after this")
    parser.add_argument("--train", type=int, metavar="SIZE", help="only train, and print the peaks")
    parser.add_argument("--steps", type=int, default=1000, help="for --train")
    parser.add_argument("--cap", type=int, metavar="MIB", help="for --train")
    args = parser.parse_args()
    if args.train:
        import torch

        if args.cap:
            total_bytes = torch.cuda.get_device_properties(0).total_memory
            torch.cuda.set_per_process_memory_fraction((args.cap << 20) / total_bytes)
        train(args.models[0], build(args.models[0]), args.train, "cuda", args.steps)
        print(torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved())
        return
    args.folder.mkdir(parents=True, exist_ok=True)
    if args.models:
        work(args.folder, args.models, args.seconds)
        return
    command = [sys.executable, __file__, f"--seconds={args.seconds}", args.folder]
    children = [subprocess.Popen([*command, name]) for name in [*SIZES, "sizes"]]
    sys.exit(max(abs(child.wait()) for child in children))


if __name__ == "__main__":
    main()
