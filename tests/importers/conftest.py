import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

FIXTURES = Path(__file__).with_name("fixtures")


@pytest.fixture
def sample():
    """The text of one of our own small files."""
    return lambda name: (FIXTURES / name).read_text()


@pytest.fixture
def write(tmp_path):
    """Writes text or bytes to a file, whose default name tells nothing of its format."""

    def write(content, name="input"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture
def database(tmp_path, sample):
    """Makes our export of Nsight Systems, changed by some more SQL."""

    def make(changes="", name="export"):
        with closing(sqlite3.connect(tmp_path / name)) as connection:
            connection.executescript(f"PRAGMA synchronous = OFF; {sample('nsys.sql')} {changes}")
        return tmp_path / name

    return make


@pytest.fixture
def warnings_of():
    """The count of each code that is more than information."""

    def count(trace):
        rows = trace.known_diagnostics().select("severity", "code", "count").rows()
        return {code: count for severity, code, count in rows if severity != "info"}

    return count
