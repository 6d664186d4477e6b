import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import gpuscope


def recorded_by(script, tmp_path_factory):
    """The folder that a script fills: the one in $GPUSCOPE_TEST_RECORDINGS, or a new one."""
    if given := os.environ.get("GPUSCOPE_TEST_RECORDINGS"):
        return Path(given)
    folder = tmp_path_factory.mktemp("recordings")
    subprocess.run([sys.executable, Path(__file__).parent / script, folder], check=True)
    return folder


def read(folder, name, status=0):
    """A job's exit status, output and trace. `said` is the last line that it printed, as JSON."""
    done = SimpleNamespace(**json.loads((folder / f"{name}.json").read_text()))
    assert done.status == status, done.stderr
    done.path = folder / f"{name}.bin"
    done.trace = gpuscope.load(done.path) if done.path.exists() else None
    last = done.stdout.splitlines()[-1:]
    done.said = json.loads(last[0]) if last and last[0].startswith("{") else None
    return done


@pytest.fixture(scope="session")
def recordings(tmp_path_factory):
    return recorded_by("record.py", tmp_path_factory)


@pytest.fixture(scope="session")
def job(recordings):
    return lambda name, status=0: read(recordings, name, status)


@pytest.fixture(scope="session")
def access_job(tmp_path_factory):
    folder = recorded_by("record_accesses.py", tmp_path_factory)
    return lambda name: read(folder, f"accesses_{name}")


@pytest.fixture(scope="session")
def operator_job(tmp_path_factory):
    folder = recorded_by("record_operators.py", tmp_path_factory)
    return lambda name: read(folder, name)


@pytest.fixture(scope="session")
def host_job(tmp_path_factory):
    folder = recorded_by("record_host.py", tmp_path_factory)
    return lambda name: read(folder, f"host_{name}")


@pytest.fixture(scope="session")
def energy_job(tmp_path_factory):
    folder = recorded_by("record_energy.py", tmp_path_factory)
    return lambda name: read(folder, f"energy_{name}")


@pytest.fixture(scope="session")
def rank_recordings(tmp_path_factory):
    return recorded_by("record_ranks.py", tmp_path_factory)


@pytest.fixture(scope="session")
def rank_job(rank_recordings):
    return lambda name: read(rank_recordings, f"ranks_{name}")


@pytest.fixture(scope="session")
def continuous_job(tmp_path_factory):
    folder = recorded_by("record_continuous.py", tmp_path_factory)
    return lambda name: read(folder, f"continuous_{name}")
