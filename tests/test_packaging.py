"""The project as a user gets it: installed outside the checkout, from a wheel or a git URL."""

import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import standins

pytestmark = [pytest.mark.packaging, pytest.mark.timeout(1200)]

ROOT = Path(__file__).parents[1]
TOOLS = Path(sys.executable).parent
LOADER = """
#include <dlfcn.h>
#include <stdio.h>
int main(int argc, char **argv) {
    void *library = dlopen(argv[argc - 1], RTLD_NOW);
    if (library && dlsym(library, "InitializeInjection")) return 0;
    puts(dlerror());
    return 1;
}
"""


def run(*command, cwd=ROOT, env=None):
    # Sharing the checkout's target folder spares building the dependencies again.
    base = {**os.environ, "CARGO_TARGET_DIR": str(ROOT / "target"), "PYTHONPATH": ""}
    done = subprocess.run(command, cwd=cwd, env=base | (env or {}), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Optimising would take minutes, and has no part in which glibc it is linked against."""
    folder = tmp_path_factory.mktemp("dist")
    run("scripts/wheel", folder, env={"GPUSCOPE_PROFILE": "quick"})
    (path,) = folder.glob("*-abi3-manylinux_2_28_*.whl")
    return path


@pytest.mark.parametrize("name", ["_core.abi3.so", "libgpuscope_collector.so"])
def test_a_library_needs_no_more_than_glibc_2_28(name, wheel, tmp_path):
    """maturin checks only the extension, and not for symbols that have no version."""
    with zipfile.ZipFile(wheel) as archive:
        library = archive.extract(f"gpuscope/{name}", tmp_path)
    listing = run("readelf", "--wide", "--dynamic", "--dyn-syms", library)
    needed = set(re.findall(r"Shared library: \[([a-z_]+)", listing))
    assert needed <= {"ld", "libc", "libdl", "libm", "libpthread", "librt", "libutil"}
    symbols = re.findall(r"GLOBAL +DEFAULT +UND (\w+)(?:@GLIBC_2\.(\d+))?", listing)
    assert 0 < max(int(minor or 0) for _, minor in symbols) <= 28
    loose = [symbol for symbol, minor in symbols if not minor]
    assert [s for s in loose if name != "_core.abi3.so" or not s.startswith(("Py", "_Py"))] == []
    assert name == "_core.abi3.so" or "NODELETE" in listing


def test_the_wheel_holds_every_source_file_and_a_collector_that_c_can_load(wheel, tmp_path):
    tracked = run("git", "ls-files", "python/gpuscope", "tui").split()
    wanted = {name.replace("python/", "", 1) for name in tracked if name.startswith("python/")}
    wanted |= {f"gpuscope/{name}" for name in tracked if name.startswith("tui/")}
    with zipfile.ZipFile(wheel) as archive:
        assert wanted - set(archive.namelist()) == {"gpuscope/tui"}
        collector = archive.extract("gpuscope/libgpuscope_collector.so", tmp_path)
    (tmp_path / "load.c").write_text(LOADER)
    run("cc", "load.c", "-ldl", "-o", "load", cwd=tmp_path)
    assert run(tmp_path / "load", collector) == ""


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_records_and_analyses(source, wheel, tmp_path):
    requirement = (
        wheel
        if source == "wheel"
        else f"git+{ROOT.as_uri()}@{run('git', 'rev-parse', 'HEAD').strip()}"
    )
    run(TOOLS / "uv", "venv", "--python", sys.executable, "env", cwd=tmp_path)
    # Cargo finds these settings above the clone, which uv makes in its cache.
    (tmp_path / ".cargo").mkdir()
    shutil.copy(ROOT / "tests/quick-build.toml", tmp_path / ".cargo/config.toml")
    install = [TOOLS / "uv", "pip", "install", "--cache-dir", "cache", "--python", "env"]
    run(*install, requirement, cwd=tmp_path)
    command = tmp_path / "env/bin/gpuscope"
    job = "import gpu; gpu.start(); gpu.launch('gemm', 3)"
    record = [command, "record", "-o", "t.bin", "--", tmp_path / "env/bin/python", "-c", job]
    run(*record, cwd=tmp_path, env=standins.environment(PYTHONPATH=standins.folder()))
    report = json.loads(run(command, "report", "t.bin", "--format", "json", cwd=tmp_path))
    assert [(row["name"], row["count"]) for row in report["kernels"]] == [("gemm", 3)]
    run(tmp_path / "env/bin/python", "-c", "import gpuscope.tui.app", cwd=tmp_path)
