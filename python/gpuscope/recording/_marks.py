"""Labels that a job sends to `record --sensors-only`: lines written to a named pipe."""

import os
import re
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from gpuscope.recording import _library

VARIABLE = "GPUSCOPE_MARKS"

# A pipe keeps a write of up to 4,096 bytes whole, whoever else is writing.
_LINE_BYTES = 4000
_SPAN = re.compile(rb"\x1e(\d{1,19}) (\d{1,19}) (.*)")
_END = b"\x04\n"


def send_span(label: bytes, start_ns: int, end_ns: int) -> None:
    line = b"\x1e%d %d %s" % (start_ns, end_ns, label.replace(b"\n", b" "))
    with suppress(OSError):
        # Opening fails at once if the launcher has gone, and only the write may wait.
        pipe = os.open(os.environ[VARIABLE], os.O_WRONLY | os.O_NONBLOCK)
        try:
            os.set_blocking(pipe, True)
            os.write(pipe, line[: _LINE_BYTES - 1] + b"\n")
        finally:
            os.close(pipe)


@contextmanager
def listening() -> Iterator[str]:
    """Make the pipe, and add each line that arrives to the recording."""
    with tempfile.TemporaryDirectory(prefix="gpuscope-") as folder:
        path = os.path.join(folder, "marks")
        os.mkfifo(path, 0o600)
        # As a writer too, we see no end of file between one `echo` and the next.
        pipe = os.open(path, os.O_RDWR)
        reader = threading.Thread(target=_read, args=[pipe], daemon=True)
        reader.start()
        try:
            yield path
        finally:
            os.write(pipe, b"\n" + _END)
            reader.join()
            os.close(pipe)


def _read(pipe: int) -> None:
    with open(pipe, "rb", closefd=False) as lines:
        while (line := lines.readline(_LINE_BYTES)) != _END:
            label, now_ns = line.strip(b"\r\n"), time.time_ns()
            if span := _SPAN.fullmatch(label):
                _library.load().gpuscope_span(span[3], int(span[1]), int(span[2]))
            elif label:
                _library.load().gpuscope_span(label, now_ns, now_ns)
