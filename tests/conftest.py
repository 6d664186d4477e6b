import os
import subprocess
from pathlib import Path

import pytest

from gpuscope.cli import main

ROOT = Path(__file__).parents[1]


def pytest_configure():
    # No test may be served by an earlier run, nor fill the user's own cache.
    os.environ["GPUSCOPE_NO_CACHE"] = "1"
    # Tables are cut to this width, which pytest's workers inherit from its first process.
    os.environ.pop("COLUMNS", None)


@pytest.fixture(scope="session")
def shared():
    """The folder of recordings and public files that may lie beside the checkout."""
    folder = ROOT.parent / "shared"
    if not (folder / "data").is_dir():
        pytest.skip("the shared data folder is not beside this checkout")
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
