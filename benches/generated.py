"""Traces from `benches/generator`, made once and kept, with their planted answers."""

import json
import subprocess
from dataclasses import dataclass
from pathlib import Path

import gpuscope

ROOT = Path(__file__).parents[1]


@dataclass(frozen=True)
class Generated:
    path: Path
    # One for each rank, in order.
    answers: list[dict[str, float]]

    @property
    def size_bytes(self) -> int:
        return sum(file.stat().st_size for file in self.path.iterdir())

    def parquet(self) -> Path:
        """The same rows as a folder of Parquet files, with polars' defaults."""
        folder = self.path.with_suffix(".parquet")
        if not folder.exists():
            gpuscope.load(self.path).export(folder, format="parquet")
        return folder


def trace(folder: Path, steps: int, ranks: int = 1, *, kernels_only: bool = False) -> Generated:
    """A step has 1,011 kernels. With launch calls, ranges and tensors it is 3,206 events."""
    path = folder / f"{steps}x{ranks}{'-kernels' * kernels_only}"
    answers = path.with_suffix(".json")
    if not answers.exists():
        print(f"generating {path}", flush=True)
        command = ["cargo", "run", "--quiet", "--release", "-p", "gpuscope-generator", "--"]
        command += [str(path.absolute()), str(steps), str(ranks), *["kernels-only"] * kernels_only]
        answers.write_bytes(subprocess.check_output(command, cwd=ROOT))
    rows = map(json.loads, answers.read_text().splitlines())
    return Generated(path, sorted(rows, key=lambda row: row["rank"]))
