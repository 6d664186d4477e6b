"""Checks the FLOPs and the attribution of operators, and times loading with shapes.

    python benches/operators.py matmuls MANIFEST.json
    python benches/operators.py flops TRACE COUNTS.json
    python benches/operators.py attribution DEFAULT.bin OPERATORS.bin
    python benches/operators.py loading TRACE.json.gz

COUNTS are FlopCounterMode's for one step. OPERATORS is the same job under `record --operators`.
"""

import argparse
import difflib
import gzip
import json
import re
import tempfile
from pathlib import Path

import common
import polars as pl
from import_kineto import repeat

import gpuscope
from gpuscope._analysis.operators import launches

INPUTS = re.compile(
    r',?\s*"(?:Input \w+|Concrete Inputs)": \[(?:[^\[\]]|\[(?:[^\[\]]|\[[^\]]*\])*\])*\]'
)
ANALYSE = """
import sys, gpuscope
trace = gpuscope.load(sys.argv[1])
if trace.step_summary()["flops"].is_not_null().any():
    trace.operator_summary(), trace.module_summary()
"""


def matmuls(manifest: Path) -> None:
    for entry in json.loads(manifest.read_text()):
        if gemms := entry.get("truth", {}).get("gemms"):
            found = launches(gpuscope.load(manifest.parent / entry["file"])._handle)
            exact, errors = 0, []
            for gemm in gemms:
                rows = found.filter(**{key: gemm[key] for key in ("name", "m", "n", "k", "batch")})
                exact += rows["flops"].sum() == gemm["flops_per_call"] * gemm["count"]
                errors.append(abs(rows["gpu_ns"].sum() / gemm["gpu_ns"] - 1))
            print(f"{entry['file']}: {exact} of {len(gemms)} exact, times within {max(errors):.4%}")


def flops(path: Path, counts: Path) -> None:
    trace, theirs = gpuscope.load(path), json.loads(counts.read_text())
    found = launches(trace._handle).filter("steady", "complete")
    attention = found.filter("dense", category="attention")["flops"].sum()
    attention /= found["step_count"].sum()
    counted = sum(value for name, value in theirs.items() if "attention" in name)
    # FlopCounterMode also counts the half of causal attention that is masked.
    masked = attention if counted > 1.5 * attention else 0
    done = trace.step_summary()["flops"].item()
    expected = sum(theirs.values()) - masked
    print(f"{path.name}: {done:.6g} against {expected:.6g}, {done / expected - 1:+.4%}")


def attribution(default: Path, described: Path) -> None:
    """Pairs each sequence of a step's kernels with the most similar one of the other recording."""

    def sequences(path: Path) -> list[pl.DataFrame]:
        found = launches(gpuscope.load(path)._handle).filter("steady", "is_kernel")
        return found.sort("position").partition_by("rank", "device", "variant")

    def paired(ours: pl.DataFrame, theirs: pl.DataFrame) -> pl.DataFrame:
        names = (each["kernel"].to_list() for each in (ours, theirs))
        blocks = difflib.SequenceMatcher(None, *names, autojunk=False).get_matching_blocks()
        pairs = [(a + at, b + at) for a, b, size in blocks for at in range(size)]
        rows = ours[[a for a, _ in pairs]]
        truth = theirs[[b for _, b in pairs]]
        same = {name: rows[name].eq_missing(truth[name]) for name in ("name", "module", "shapes")}
        return rows.select("gpu_ns", **same)

    def time(rows: pl.DataFrame, *conditions: pl.Expr | str) -> int:
        return int(rows.filter(True, *conditions)["gpu_ns"].sum())

    ours, theirs = sequences(default), sequences(described)
    found = pl.concat(
        max((paired(one, other) for other in theirs), key=lambda r: (r.height, r["shapes"].sum()))
        for one in ours
    )
    total = sum(map(time, ours))
    print(f"{default.name}: of the kernels' time,")
    print(f"  {time(found) / total:8.2%} is in kernels that both recordings have")
    print(f"  {time(found, 'name') / total:8.2%} has the right operator")
    print(f"  {time(found, 'name', 'module') / total:8.2%} has the right module too")
    print(f"  {time(found, 'name', 'module', 'shapes') / total:8.2%} has the right shapes too")
    # Both runs have one seed, so calls beyond the other's count were given the wrong shapes.
    calls = (
        gpuscope.load(path).operator_summary().drop_nulls("shapes").group_by("name", "shapes")
        for path in (default, described)
    )
    given, true = (each.agg(pl.sum("count", "gpu_ns")) for each in calls)
    excess = (1 - pl.col("count_right").fill_null(0) / pl.col("count")).clip(0) * pl.col("gpu_ns")
    wrong = given.join(true, ["name", "shapes"], "left").select(excess.sum() / pl.sum("gpu_ns"))
    print(f"  {wrong.item():8.2%} of the time with shapes is in calls that the other lacks")


def loading(source: Path) -> None:
    common.require_release_build()
    with tempfile.TemporaryDirectory() as scratch:
        shaped, bare = Path(scratch, "shaped/t.json"), Path(scratch, "bare/t.json")
        stripped = Path(scratch, "stripped.json")
        stripped.write_text(INPUTS.sub("", gzip.decompress(source.read_bytes()).decode()))
        copies = repeat(source, shaped, 300e6)
        assert repeat(stripped, bare, (copies - 0.5) * stripped.stat().st_size) == copies
        sizes = [path.stat().st_size / 1e6 for path in (shaped, bare)]
        print("{:.0f} MB with shapes, and {:.0f} MB without".format(*sizes))
        commands = {"with shapes": shaped, "without": bare}
        runs = common.compare({k: common.python(ANALYSE, v) for k, v in commands.items()}, 5)
    print(f"ratio: {runs['with shapes'].seconds / runs['without'].seconds:.2f}")


if __name__ == "__main__":
    checks = {check.__name__: check for check in (matmuls, flops, attribution, loading)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=checks)
    parser.add_argument("paths", type=Path, nargs="+")
    arguments = parser.parse_args()
    checks[arguments.check](*arguments.paths)
