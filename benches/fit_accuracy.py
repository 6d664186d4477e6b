"""`predict_memory`, against really running each model at 8 times the size and under a cap.

python benches/workloads/fit.py FOLDER   # on a GPU
python benches/fit_accuracy.py FOLDER [MODEL ...]
"""

import json
import sys
from functools import partial
from pathlib import Path

import gpuscope

CONVOLUTIONAL = ("resnet", "convnext", "efficientnet")
# The errors allowed in allocated and reserved bytes, and in allocated bytes with checkpointing.
TARGETS = {False: (0.015, 0.05, 0.15), True: (0.05, 0.1, 0.15)}
LEAST_SHARE = 0.9


def score(path: Path) -> bool:
    """Predicts from the first recording and the last, or from all three for a length."""
    name, truth = path.stem, json.loads(path.read_text())
    found = {size: path.with_name(f"{name}-{size}.bin") for size in truth["sizes"]}
    sizes = [size for size in found if found[size].exists()]
    if len(sizes) < 2:
        print(f"| {name} | too few were recorded |")
        return False
    sizes = sizes if name == "length" else [sizes[0], sizes[-1]]
    predict = partial(gpuscope.predict_memory, {size: found[size] for size in sizes})
    plain, checkpointed = (predict([truth["size"]], checkpoint=it) for it in (False, True))
    errors = [
        frame[f"peak_{level}_bytes"].item() / truth[run][f"{level}_bytes"] - 1
        for frame, run, level in [
            (plain, "plain", "allocated"),
            (plain, "plain", "reserved"),
            (checkpointed, "checkpointed", "allocated"),
        ]
    ]
    frame = predict(capacity_bytes=truth["cap_bytes"], outside_bytes=0)
    advised = frame.filter("largest")["size"].item()
    ran = {int(size): run["error"] is None for size, run in truth["capped"].items()}
    largest = max((size for size in ran if ran[size]), default=None)
    verdict = {True: "ran", False: "failed", None: "not run"}[ran.get(advised)]
    recorded = f"{', '.join(map(str, sizes))} to {truth['size']}"
    figures = " | ".join(f"{error:+.1%}" for error in errors)
    print(f"| {name} | {recorded} | {figures} | {advised}, {verdict} | {largest or '-'} |")
    if truth["plain"]["retries"] or truth["plain"]["error"]:
        print(f"{name} was short of memory, so its true peaks are too low", file=sys.stderr)
    targets = TARGETS[name in CONVOLUTIONAL]
    is_close = all(abs(error) <= most for error, most in zip(errors, targets, strict=True))
    return is_close and verdict == "ran" and advised >= LEAST_SHARE * largest


def main() -> None:
    if not sys.argv[1:]:
        sys.exit(__doc__)
    folder = Path(sys.argv[1])
    paths = [folder / f"{name}.json" for name in sys.argv[2:]] or sorted(folder.glob("*.json"))
    print("| Model | Sizes | Allocated | Reserved | Checkpointed | Advised | Largest that ran |")
    print("|---|---|--:|--:|--:|--:|--:|")
    if misses := [path.stem for path in paths if not score(path)]:
        sys.exit(f"off target: {', '.join(misses)}")


if __name__ == "__main__":
    main()
