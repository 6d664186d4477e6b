"""Hostile text, odd terminals, and files that a trace should not make us read."""

import os
import pty
import select
import subprocess
import sys

import polars as pl
import pytest
from textual import events

import gpuscope
from gpuscope.tui import export, source

HOSTILE = "a[/b] [red]x\x1b[31m\u202e漢字\n=1"
SHOWN = r"a[/b] [red]x\x1b[31m\u202e漢字\n=1"
TOUR = ["1", "2", "enter", "3", "t", "t", "t", "t", "4", "t", "t", "t", "t", "5", "t", "t", "6"]


@pytest.fixture(scope="module")
def hostile(tables):
    named = {"kernels": "name", "ranges": "name", "stacks": "function"}
    changed = {t: tables[t].with_columns(pl.lit(HOSTILE).alias(c)) for t, c in named.items()}
    notes = {"severity": ["warning"], "code": ["x"], "count": [1], "message": [HOSTILE]}
    return gpuscope.from_frames(**{**tables, **changed}, diagnostics=notes)


async def test_names_are_text_on_every_screen(explore, hostile):
    async with explore(hostile, size=(160, 45)) as user:
        showing = set()
        for key in [*TOUR, "3", "t", "i"]:
            await user.press(key)
            assert not set(user.screen) & {"\x1b", "\u202e"}
            assert {strip.cell_length for strip in user.strips} == {160}
            if SHOWN in user.screen:
                showing.add(user.app.page.TITLE)
        assert showing == {"Overview", "Timeline", "Kernels", "Memory", "Energy"}


async def test_a_tiny_terminal_is_no_trouble(explore, hostile):
    async with explore(hostile, size=(14, 7)) as user:
        await user.press(*TOUR, "4", "question_mark", "escape")
        await user.pilot.resize_terminal(80, 24)
        await user.press("T", "T", "T", "T")
        assert "700 MiB" in user.screen


async def test_a_click_that_comes_after_its_dialog_closed_does_nothing(explore, trace):
    async with explore(trace) as user:
        await user.press("question_mark")
        sheet = user.app.screen
        await user.press("escape")
        sheet.on_click(events.Click(sheet, 0, 0, 0, 0, 1, False, False, False))
        assert len(user.app.screen_stack) == 1


def in_a_terminal(path, until, **env):
    """All that `gpuscope tui` writes up to a text, after which it is told to quit."""
    ours, theirs = pty.openpty()
    inherited = {k: v for k, v in os.environ.items() if k not in ("COLORTERM", "NO_COLOR")}
    env = {**inherited, "TERM": "xterm-256color", "COLUMNS": "80", "LINES": "24", **env}
    command = [sys.executable, "-m", "gpuscope", "tui", path]
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=env) as process:
        os.close(theirs)
        output, asked = b"", False
        try:
            while select.select([ours], [], [], 60)[0] and (more := os.read(ours, 1 << 16)):
                output += more
                if until.encode() in output and not asked:
                    asked = os.write(ours, b"q")
            process.wait(1)
        except OSError:
            process.wait(60)
        finally:
            os.close(ours)
            process.kill()
    return process.returncode, output.decode()


@pytest.mark.parametrize(("env", "colored"), [({}, True), ({"NO_COLOR": "1"}, False)])
def test_a_real_terminal_gets_256_colours_or_none(trace, tmp_path, env, colored):
    trace.save(tmp_path / "trace.bin")
    status, output = in_a_terminal(tmp_path / "trace.bin", "800 MiB", **env)
    assert status == 0
    assert ("38;5;" in output) == colored
    assert "38;2;" not in output


def test_an_unreadable_file_ends_with_its_cause(tmp_path):
    (tmp_path / "empty.bin").touch()
    status, output = in_a_terminal(tmp_path / "empty.bin", "never shown")
    assert status == 2
    assert "gpuscope: cannot read" in output
    assert "Traceback" not in output


def test_with_no_terminal_it_says_so(cli, trace, tmp_path):
    trace.save(tmp_path / "trace.bin")
    done = cli("tui", tmp_path / "trace.bin")
    assert done.returncode == 2
    assert "needs a terminal" in done.stderr


def test_source_is_found_under_another_root_and_shown_as_text(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/net.py").write_text("x = 1\r\n\x0c\n\ty = '\x1b[2J'\n")
    found = source.excerpt("/cluster/job/model/net.py", 3, [tmp_path], "default")
    assert found.lines[3 - found.first_line].plain == r"    y = '\x1b[2J'"


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (os.mkfifo, "is not here"),
        (os.mkdir, "is not here"),
        (lambda path: path.symlink_to("/dev/zero"), "is not here"),
        (lambda path: path.write_bytes(b"\x7fELF\0"), "is not text"),
        (lambda path: path.write_bytes(b"\n" * (source.MOST_BYTES + 1)), "too large"),
        (lambda path: path.write_text("one line"), "has no line 2"),
    ],
)
def test_only_small_regular_text_files_are_read(tmp_path, make, cause):
    make(tmp_path / "train.py")
    with pytest.raises(gpuscope.ReadError, match=cause):
        source.excerpt(str(tmp_path / "train.py"), 2, [], "default")


def test_an_export_replaces_nothing_and_holds_no_formula(tmp_path):
    frame = pl.DataFrame({"name": ["=cmd()"]})
    path = export.save(frame, str(tmp_path / "out.csv"))
    assert path.read_text() == "name\n'=cmd()\n"
    for name in ("out.csv", "absent/out.csv", "out.txt"):
        with pytest.raises(gpuscope.GpuscopeError, match="cannot write"):
            export.save(frame, str(tmp_path / name))
    assert list(tmp_path.iterdir()) == [path]
