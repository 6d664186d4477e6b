"""Asking a continuous recording for a window: what `gpuscope capture` does.

Each process has a hidden file beside its trace. The collector's `mailbox.rs` has the messages.
"""

import glob
import math
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from gpuscope._common.sanitize import say
from gpuscope.errors import UsageError, WriteError

LONGEST_S = 3600
_LINE_BYTES = 80
_POLL_S = 0.02
# Every process has read its file by then.
_LEAD_S = 0.5
_PATIENCE_S = 10


def _traces(pattern: str) -> list[Path]:
    given = [pattern] if os.path.exists(pattern) else sorted(glob.glob(os.path.expanduser(pattern)))
    if not given:
        raise UsageError(f"{pattern}: no such file. A trace appears once its job uses a GPU")
    paths = [Path(path).resolve() if os.path.islink(path) else Path(path) for path in given]
    files = [
        file for path in paths for file in (sorted(path.iterdir()) if path.is_dir() else [path])
    ]
    return files + [part for file in files for part in sorted(Path(f"{file}.parts").glob("*.bin"))]


def _mailboxes(patterns: Sequence[str]) -> list[Path]:
    traces = [trace for pattern in patterns for trace in _traces(pattern)]
    found = {trace.with_name(f".{trace.name}.capture"): trace for trace in traces}
    if not (boxes := [box for box in found if box.is_file()]):
        raise UsageError(f"no job is writing {patterns[0]} with `gpuscope record --continuous`")
    for box in boxes:
        if not (os.access(found[box], os.W_OK) and os.access(box, os.W_OK)):
            raise WriteError(f"only those who may write {found[box]} can ask for a capture")
    return boxes


def _send(box: Path, line: str) -> None:
    with open(os.open(box, os.O_WRONLY | os.O_NOFOLLOW), "w") as file:
        file.write(line.ljust(_LINE_BYTES))


def _reply(box: Path) -> list[str]:
    """A process removes its file as it ends."""
    with suppress(FileNotFoundError), box.open(errors="replace") as file:
        return file.read(_LINE_BYTES).split() or [""]
    return ["ended"]


def _wait(boxes: list[Path], words: set[str], patience_s: float, most: int = 0) -> list[Path]:
    """Those that have not said one of the words, once they are at most `most` or time is up."""
    deadline = time.monotonic() + patience_s
    while len(boxes := [box for box in boxes if _reply(box)[0] not in words]) > most:
        if time.monotonic() > deadline:
            break
        time.sleep(_POLL_S)
    return boxes


def capture(patterns: Sequence[str], duration_s: float) -> None:
    """Returns when the window is in the trace."""
    if not 0 < duration_s <= LONGEST_S:
        raise UsageError("--duration takes a time of more than zero and at most 1h")
    boxes = _mailboxes(patterns)
    for box in boxes:
        _send(box, "where")
    _wait(boxes, {"at", "off", "ended"}, _PATIENCE_S, len(boxes) - 1)
    replied = time.monotonic()
    # A process that was killed has left its file behind, and never answers.
    _wait(boxes, {"at", "off", "ended"}, _LEAD_S)
    replies = {box: _reply(box) for box in boxes}
    places = {
        box: (int(reply[2]), int(reply[1]))
        for box, reply in replies.items()
        if reply[0] == "at" and len(reply) == 3 and "".join(reply[1:]).isdecimal()
    }
    if not places:
        is_off = ["off"] in replies.values()
        why = "can trace no more: `gpuscope info` says why" if is_off else "does not answer"
        raise UsageError(f"the job that writes {patterns[0]} {why}")
    lead_ns = 1e9 * (_LEAD_S + time.monotonic() - replied)
    pace_ns, step = max(places.values(), key=lambda place: (place[0] > 0, place[1]))
    first = step + math.ceil(lead_ns / pace_ns) if pace_ns else 0
    count = math.ceil(duration_s * 1e9 / pace_ns) if pace_ns else 0
    for box, (own_pace_ns, _) in places.items():
        _send(box, f"open {first} {count * bool(own_pace_ns)} {round(duration_s * 1e9)}")
    late = _wait([*places], {"on", "done", "off", "ended"}, _PATIENCE_S)
    what = f"{count:,} steps from about step {first + 1:,}" if count else f"{duration_s:g} s"
    processes = f" in {len(places) - len(late):,} of {len(boxes):,} processes" * (len(boxes) > 1)
    if len(late) == len(places):
        raise UsageError(f"the job that writes {patterns[0]} has not begun to trace")
    say(f"tracing {what}{processes}")
    if _wait([*places], {"done", "off", "ended"}, 3 * duration_s + 2 * _PATIENCE_S):
        say("some of the window's work has not ended, so the job may hang")
