"""Under a low `ulimit`, a command fits itself in, or exits with 2 and names the limit."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from gpuscope.cli import _ulimits

EXAMPLE = Path(__file__).parents[1] / "examples/before.bin"


def under(limit, *arguments, first=""):
    program = f"import sys\nfrom gpuscope.cli import main\n{first}\nsys.exit(main())"
    command = ["bash", "-c", f'ulimit {limit}; exec "$@"', "-", sys.executable, "-c", program]
    # Commands that ran in this process have set these.
    env = {k: v for k, v in os.environ.items() if not k.startswith(("POLARS_", "_RJEM_"))}
    return subprocess.run([*command, *arguments], env=env, capture_output=True, text=True)


@pytest.mark.parametrize("limit", ["-v 600000", "-d 500000", "-n 20"])
def test_it_fits(limit):
    done = under(limit, "report", EXAMPLE, "--threads=8")
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("limit", ["-v 100000", "-v 300000", "-n 8"])
def test_it_names_the_limit(limit):
    done = under(limit, "report", EXAMPLE)
    flag, value = limit.split()
    assert done.returncode == 2
    assert done.stderr == f"gpuscope: `ulimit {flag}` ({value}) is too low for this: raise it\n"


@pytest.mark.parametrize("failure", ["bytearray(1 << 32)", "os.abort()"])
def test_memory_that_runs_out_midway(failure):
    first = f"import os, gpuscope\ngpuscope.load = lambda *_, **__: {failure}"
    done = under("-v 900000", "report", EXAMPLE, first=first)
    assert (done.returncode, done.stderr.startswith("gpuscope: `ulimit -v`")) == (2, True)


def test_more_files_than_may_be_open(tmp_path):
    for rank in range(40):
        (tmp_path / f"rank{rank}.bin").write_bytes(EXAMPLE.read_bytes() + bytes(rank))
    done = under("-n 30", "info", tmp_path)
    assert (done.returncode, "`ulimit -n` (30)" in done.stderr) == (2, True), done.stderr


def test_workers_follow_the_threads_that_can_start(monkeypatch):
    """`ulimit -u` does not bind root, so the count is given."""
    monkeypatch.setattr(_ulimits, "_startable_threads", lambda: 20)
    assert _ulimits.fit.__wrapped__() == 2
    monkeypatch.setattr(_ulimits, "_startable_threads", lambda: 5)
    with pytest.raises(ValueError, match="too low"):
        _ulimits.fit.__wrapped__()
