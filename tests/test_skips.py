"""CI fails on a skip that conftest.py does not expect."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    ("source", "ci", "passes"),
    [
        ("def test(): pytest.skip('zsh is not installed')", "true", True),
        ("def test(): pytest.skip('some other reason')", "", True),
        ("def test(): pytest.skip('some other reason')", "true", False),
        ("pytest.importorskip('no_such_module')", "true", False),
    ],
)
def test_an_unexpected_skip_fails_in_ci(source, ci, passes, tmp_path):
    shutil.copy(Path(__file__).with_name("conftest.py"), tmp_path)
    (tmp_path / "test_it.py").write_text(f"import pytest\n{source}\n")
    done = subprocess.run(
        [sys.executable, "-m", "pytest", tmp_path],
        env=os.environ | {"CI": ci},
        capture_output=True,
        text=True,
    )
    assert (done.returncode == 0) == passes, done.stdout
    assert ("unexpected skip" in done.stdout) != passes
