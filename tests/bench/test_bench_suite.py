"""Users' suites in TOML."""

from pathlib import Path

import pytest

from gpuscope import ReadError
from gpuscope.bench._jobs import BUILT_IN, Command
from gpuscope.bench._suite import read_suite

JOB = '[jobs.solve]\ncommand = ["./solve", "--size", 4096]\n'


def read(text, encoding="utf-8"):
    Path("suite.toml").write_bytes(text.encode(encoding))
    return read_suite(Path("suite.toml"))


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r")]
)
def test_settings_at_the_top_are_defaults(tmp_path, encoding, newline):
    text = f'builtin = ["fma"]\nrepeats = 9\nwarmup = 4\n{JOB}warmup = 0\nfolder = "é"'
    assert read(text.replace("\n", newline), encoding) == [
        BUILT_IN["fma"],
        Command("solve", ["./solve", "--size", "4096"], tmp_path / "é", {}, 0, 9),
    ]


def test_all_the_built_in_jobs():
    assert read("builtin = true") == list(BUILT_IN.values())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "it has no jobs"),
        (JOB + "repeat = 3", "jobs.solve.repeat is not a setting: did you mean repeats?"),
        (JOB + 'repeats = "3"', "jobs.solve.repeats must be a whole number from 1 to 100,000"),
        (JOB + "repeats = true", "jobs.solve.repeats must be"),
        (JOB + "warmup = -1", "jobs.solve.warmup must be"),
        (JOB + "timeout_s = inf", "jobs.solve.timeout_s must be"),
        (JOB + "env = {A = [1]}", "jobs.solve.env.A must be"),
        (JOB + 'env = {"A=B" = 1}', "jobs.solve.env.A=B must be"),
        (JOB + "folder = solve", "line 3, column 10): 'folder = solve'"),
        (JOB + JOB, "line 3"),
        ("[jobs.solve]", "jobs.solve.command is missing"),
        ("[jobs.solve]\ncommand = []", "jobs.solve.command must be"),
        ('[jobs.solve]\ncommand = "a\\u0000"', "jobs.solve.command must be"),
        ('[jobs]\ncommand = "true"', "jobs.command must be a table"),
        ('[[jobs]]\ncommand = "true"', "starts with [jobs.NAME]"),
        ('[job.solve]\ncommand = "true"', "job is not a setting: did you mean jobs?"),
        ('[jobs.fma]\ncommand = "true"', "jobs.fma has the name of a built-in job"),
        ('builtin = ["maskrcnn"]', "builtin has no job 'maskrcnn': did you mean mask_rcnn?"),
        ('builtin = "fma"', "builtin must be"),
        ("repeats = 0\n" + JOB, ": repeats must be"),
        ("a = " + "[" * 5000, "it is not TOML"),
    ],
    ids=lambda value: value[-24:],
)
def test_a_mistake_is_named(text, message):
    with pytest.raises(ReadError, match=r"cannot read suite\.toml") as caught:
        read(text)
    assert message in str(caught.value)


def test_another_encoding_is_not_guessed():
    with pytest.raises(ReadError, match="line 3 is not text in UTF-8"):
        read(JOB + 'folder = "é"', "latin-1")
