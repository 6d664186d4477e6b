import os
import re
import subprocess
from pathlib import Path

import pytest

from gpuscope.cli import main

ROOT = Path(__file__).parents[1]


# In CI, any other skip fails.
EXPECTED_SKIPS = [
    "the public data is not beside this checkout",
    # What .ci/run cannot install without root.
    "(Chromium|fish|zsh) is not installed",
    r"12\.0 has no cupti_range_profiler\.h",
    # What depends on the machine.
    "needs x86-64",
    "this machine has a driver",
    "the job took longer to start than the delay",
]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if os.environ.get("CI") and report.skipped and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2].removeprefix("Skipped: ")
        if not any(re.fullmatch(expected, reason) for expected in EXPECTED_SKIPS):
            report.outcome, report.longrepr = "failed", f"unexpected skip: {reason}"
    return report


# A whole module may skip while it is collected.
@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return (yield from pytest_runtest_makereport())


def pytest_configure():
    # No test may be served by an earlier run, nor fill the user's own cache.
    os.environ["GPUSCOPE_NO_CACHE"] = "1"
    # Tables are cut to this width, which pytest's workers inherit from its first process.
    os.environ.pop("COLUMNS", None)


@pytest.fixture(scope="session")
def shared():
    """The folder whose data/public holds other people's files, which cannot be committed."""
    folder = ROOT.parent / "shared"
    if not (folder / "data/public").is_dir():
        pytest.skip("the public data is not beside this checkout")
    return folder


@pytest.fixture
def cli(capsys):
    """Runs a command in this process, so that an exception that escapes it fails the test."""

    def run(*arguments):
        arguments = list(map(str, arguments))
        capsys.readouterr()
        try:
            status = main(arguments)
        except SystemExit as stop:
            status = stop.code
        return subprocess.CompletedProcess(arguments, status, *capsys.readouterr())

    return run
