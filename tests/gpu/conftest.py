import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import gpuscope


@pytest.fixture(scope="session")
def recordings(tmp_path_factory):
    """The folder that record.py fills: the one in $GPUSCOPE_TEST_RECORDINGS, or a new one."""
    if given := os.environ.get("GPUSCOPE_TEST_RECORDINGS"):
        return Path(given)
    folder = tmp_path_factory.mktemp("recordings")
    subprocess.run([sys.executable, Path(__file__).parent / "record.py", folder], check=True)
    return folder


@pytest.fixture(scope="session")
def job(recordings):
    """A job's exit status, output and trace. `said` is the last line that it printed, as JSON."""

    def read(name, status=0):
        done = SimpleNamespace(**json.loads((recordings / f"{name}.json").read_text()))
        assert done.status == status, done.stderr
        done.path = recordings / f"{name}.bin"
        done.trace = gpuscope.load(done.path) if done.path.exists() else None
        last = done.stdout.splitlines()[-1:]
        done.said = json.loads(last[0]) if last and last[0].startswith("{") else None
        return done

    return read
