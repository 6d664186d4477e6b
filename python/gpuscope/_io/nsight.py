"""Has NVIDIA's own tools turn their reports, which have no published layout, into exports."""

import importlib.util
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from gpuscope.errors import ReadError


def export_report(staged: Path, name: Path) -> Path:
    """Export a report into the folder that it was staged in. `name` is what the user called it."""
    return _export_nsys(staged, name) if staged.suffix == ".nsys-rep" else _export_ncu(staged, name)


def _export_nsys(staged: Path, name: Path) -> Path:
    def command(report: Path) -> list[str]:
        output = report.with_suffix(".sqlite")
        return ["nsys", "export", "--type", "sqlite", "--output", str(output), str(report)]

    if not shutil.which("nsys"):
        raise ReadError(
            f"cannot read {name}: only nsys reads its reports, and it is not on PATH. "
            f"Run this where it is installed, and open the result: {shlex.join(command(name))}"
        )
    return _run("nsys export", command(staged), staged.with_suffix(".sqlite"), name)


def _export_ncu(staged: Path, name: Path) -> Path:
    if importlib.util.find_spec("ncu_report") is None:
        csv = shlex.quote(str(name.with_suffix(".csv")))
        raise ReadError(
            f"cannot read {name}: an Nsight Compute report needs `pip install ncu-report` "
            "(gpuscope's extra `ncu`). Or export it, and open the result: "
            f"ncu --import {shlex.quote(str(name))} --csv --page raw > {csv}"
        )
    output = staged.with_suffix(".csv")
    # In a process of its own, since a damaged report can crash NVIDIA's library.
    command = [sys.executable, "-m", "gpuscope._io.ncu_to_csv", str(staged), str(output)]
    return _run("ncu-report", command, output, name)


def _run(tool: str, command: list[str], output: Path, name: Path) -> Path:
    done = subprocess.run(
        command,
        cwd=output.parent,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        check=False,
    )
    if done.returncode or not output.is_file():
        said = (done.stderr.strip() or done.stdout.strip()).splitlines()
        cause = said[-1][:400] if said else f"exit status {done.returncode}"
        raise ReadError(
            f"cannot read {name}: {tool} failed ({cause}). "
            "The report may be damaged, or from a newer version of the tool"
        )
    return output
